PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints-dev.txt
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
SCATTER := $(VENV)-scatter
# It installs an extra that compiles against torch. Debug symbols would only slow that down.
BUILD := CFLAGS=-g0 CXXFLAGS=-g0 $(SCATTER)/bin/pip install --no-build-isolation -c $(CONSTRAINTS) -e
CHEMPROP := $(VENV)-chemprop/bin/chemprop
TRITON := $(VENV)/triton
PARALLEL := --numprocesses 2 --dist worksteal

.PHONY: demo figure3 test test-quick test-triton test-scatter test-sampling test-package test-oldest gpu-check bench bench-defaults docs pictures lint install

# Idle OpenMP threads spin by default, which stalls small steps when another process holds a core.
demo test test-quick test-scatter test-sampling: export OMP_WAIT_POLICY ?= PASSIVE

demo: $(INSTALLED)
	$(BIN)/python examples/triangle_counting.py

figure3: $(INSTALLED)
	$(BIN)/python -m benchmarks.experiments.figure3 $(ARGS)

# A core for each process. The tests of threads ask for their own.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL)

test-quick: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) --quick

# Triton either interprets or compiles, for a whole process. Neither needs a GPU.
test-triton: RUN := PYTHONPATH=$(TRITON) OMP_NUM_THREADS=1 $(BIN)/python
test-triton: $(TRITON)/.installed
	$(RUN) -c "import pyg_univgnn; pyg_univgnn.set_backend('triton')"
	TRITON_INTERPRET=1 $(RUN) -m pytest $(PARALLEL) tests/kernels/test_triton_twins.py
	TRITON_INTERPRET=0 $(RUN) -m pytest $(PARALLEL) tests/kernels/test_triton_compile.py

test-scatter: $(SCATTER)/.scatter
	$(SCATTER)/bin/python -c "import torch_scatter"
	$(SCATTER)/bin/python -m pytest tests/ops/test_extremes.py

test-sampling: $(SCATTER)/.sampling
	$(SCATTER)/bin/python -c "import torch_geometric.typing as t; assert t.WITH_TORCH_SPARSE"
	OMP_NUM_THREADS=1 $(SCATTER)/bin/python -m pytest tests/test_sampling.py tests/nn/test_pyg_behaviours.py

test-package: $(INSTALLED)
	.ci/package $(BIN)/python

# Needs PYTHON=python3.10, or another that the oldest torch has wheels for.
test-oldest:
	$(MAKE) test VENV=$(VENV)-oldest CONSTRAINTS=.ci/constraints-oldest.txt

# It installs nothing, since a machine with a GPU may have its own torch and no package index.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-defaults: $(INSTALLED) $(CHEMPROP)
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.defaults --chemprop $(CHEMPROP) $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

# The times in one picture are those of a single thread.
pictures: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m docs.pictures.draw $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

# torch goes in first, so that no other package picks its version.
$(INSTALLED): setup.cfg $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c $(CONSTRAINTS) torch
	$(BIN)/pip install -c $(CONSTRAINTS) -e ".[dev]"
	touch $@

$(VENV)/.bench $(VENV)/.docs: $(VENV)/.%: $(INSTALLED)
	$(BIN)/pip install -c $(CONSTRAINTS) -e ".[$*]"
	touch $@

# Its own environment, since it pins many packages.
$(CHEMPROP):
	$(PYTHON) -m venv $(VENV)-chemprop
	$(@D)/pip install -c $(CONSTRAINTS) torch
	$(@D)/pip install -c $(CONSTRAINTS) chemprop

# A folder of its own, so that `make test` still runs without it.
$(TRITON)/.installed: $(INSTALLED)
	$(BIN)/pip install --upgrade --target $(TRITON) -c $(CONSTRAINTS) triton
	touch $@

# Its own environment, so that `make test` still runs without it. It builds against torch.
$(SCATTER)/.scatter: setup.cfg $(CONSTRAINTS)
	$(MAKE) install VENV=$(SCATTER)
	$(SCATTER)/bin/pip install --upgrade setuptools wheel -c $(CONSTRAINTS) torch
	$(BUILD) ".[scatter]"
	touch $@

# torch-sparse needs torch-scatter, so it joins that environment.
$(SCATTER)/.sampling: $(SCATTER)/.scatter
	$(BUILD) ".[sampling]"
	touch $@
