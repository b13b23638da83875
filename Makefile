PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SCATTER := $(VENV)-scatter

.PHONY: demo test test-scatter bench lint install

# Idle OpenMP threads spin by default, which stalls small steps when another process holds a core.
demo test test-scatter: export OMP_WAIT_POLICY ?= PASSIVE

demo: $(INSTALLED)
	$(BIN)/python examples/triangle_counting.py

test: $(INSTALLED)
	$(BIN)/python -m pytest

test-scatter: $(SCATTER)/.scatter
	$(SCATTER)/bin/python -c "import torch_scatter"
	$(SCATTER)/bin/python -m pytest tests/test_extremes.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

# torch goes in first, so that no other package picks its version.
$(INSTALLED): setup.cfg constraints-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints-dev.txt torch
	$(BIN)/pip install -c constraints-dev.txt -e ".[dev]"
	touch $@

$(VENV)/.bench: $(INSTALLED)
	$(BIN)/pip install -c constraints-dev.txt -e ".[bench]"
	touch $@

# Its own environment, so that `make test` still runs without it. It builds against torch.
$(SCATTER)/.scatter: setup.cfg constraints-dev.txt
	$(MAKE) install VENV=$(SCATTER)
	$(SCATTER)/bin/pip install --upgrade setuptools wheel -c constraints-dev.txt torch
	$(SCATTER)/bin/pip install --no-build-isolation -c constraints-dev.txt -e ".[scatter]"
	touch $@
