# Each target creates the environment that it needs. Only Python 3.11+ and make must be present.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# A second environment holds the oldest releases that rowdeal supports, and Xorbits, which needs
# them. They install only on Python 3.11.
OLDEST := $(shell $(PYTHON) -c "import sys; print('.venv-oldest' * (sys.version_info < (3, 12)))")
OLDEST_READY := $(OLDEST:%=%/.installed)
OLDEST_TESTS := tests/sources/test_xorbits.py tests/launch/test_xorbits.py \
	tests/sources/test_filter.py tests/sources/test_fingerprint.py tests/sources/test_frames.py \
	tests/sources/files/test_text.py tests/columns tests/test_pandas.py

.PHONY: setup test test-oldest quick lint demo bench pins

setup: $(READY) $(OLDEST_READY)

# Slow tests start processes and clusters of their own, so they run one at a time.
test: setup quick
	$(BIN)/pytest -m slow
	$(MAKE) test-oldest

quick: $(READY)
	$(BIN)/pytest -q -m "not slow" -n 2 --dist loadfile

# Two Numba releases would overwrite each other's compiled kernels, so this one has its own folder.
test-oldest: $(OLDEST_READY)
ifeq ($(OLDEST),)
	@echo "Skipping the tests of the oldest releases: they need PYTHON=python3.11."
else
	NUMBA_CACHE_DIR="$(CURDIR)/$(OLDEST)/numba" $(OLDEST)/bin/pytest -q $(OLDEST_TESTS)
endif

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

demo: $(READY)
	$(BIN)/python examples/flights.py

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# Record what .venv holds, after installing or upgrading a package in it.
pins:
	$(BIN)/python -m pip freeze --exclude-editable | sed -E -f requirements/portable.sed \
		> requirements/dev.txt

# The pins hold the packages of every extra, with TensorFlow's CPU build where there is one.
$(READY): requirements/dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements/dev.txt -e .
	touch $@

.venv-oldest/.installed: requirements/oldest.txt pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -r requirements/oldest.txt -e .
	touch $@
