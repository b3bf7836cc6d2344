"""Dealing: an epoch's plan, the position in it, and the batches made ahead of the loop."""
