# Each target makes the environment it needs in $(VENV), with $(PYTHON): 3.10 or later.
PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin

.PHONY: help demo test test-tools lint bench
.NOTPARALLEL:  # Two pips must not share an environment, nor benchmarks a machine.

help:
	@echo "make demo   build a small corpus, train a GPT on it and print a sample"
	@echo "make test   make lint, then the tests; ARGS goes to pytest"
	@echo "make test-tools  fetch from conda-forge what some tests skip without"
	@echo "make lint   check formatting, lint rules, types and import layers"
	@echo "make bench  time tokenmill beside its peers; ARGS names benchmarks (default: all)"

demo: $(VENV)/train.installed
	$(BIN)/tokenmill demo

# One torch thread per test process: there is a process per core, and surplus threads spin.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal $(ARGS)

test-tools: $(VENV)/dev.installed
	$(BIN)/python tests/punkt_data.py

lint: $(VENV)/dev.installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev.installed
	$(BIN)/python -m compileall -q src  # As pip does for the peers, and for a plain install.
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("tokenmill needs Python 3.10 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

# The stem names an extra. constraints.txt pins torch, which would otherwise be the newest release.
$(VENV)/train.installed $(VENV)/dev.installed: $(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tokenmill[$*] into $(VENV). The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@
