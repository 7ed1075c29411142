PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-gpu test-cluster bench lint install

demo: $(INSTALLED)
	$(BIN)/outrigger demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu

test-cluster: $(INSTALLED)
	$(BIN)/pytest -m cluster

# For example: make bench ARGS="loader --photos DIR"
bench: $(VENV)/.bench-installed
	$(BIN)/python benchmarks/bench.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/.bench-installed: $(INSTALLED)
	$(BIN)/pip install --quiet --editable ".[bench]"
	touch $@
