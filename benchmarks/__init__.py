"""Benchmarks of rowdeal beside its peers. `harness.py` says how to run and write them."""
