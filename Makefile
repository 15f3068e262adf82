# Each target makes the environment it needs in $(VENV), with $(PYTHON): 3.10 or later.
PYTHON ?= python3
VENV ?= .venv
# Jittor and OneFlow need NumPy 1, and OneFlow Python 3.10, so each has an environment of its own.
JITTOR_VENV ?= .venv-jittor
ONEFLOW_VENV ?= .venv-oneflow
# Unless one is named or on the PATH, micromamba fetches it from conda-forge.
PYTHON310 ?= $(shell python3.10 -c 'import sys; print(sys.executable)' 2>/dev/null)

BIN := $(VENV)/bin

.PHONY: help demo test test-gpu test-frameworks test-jittor test-oneflow test-tools test-install soak docs lint bench
.NOTPARALLEL:  # Two pips must not share an environment, nor benchmarks a machine.

help:
	@echo "make demo   build a small corpus, train a GPT on it and print a sample"
	@echo "make test   make lint, then the tests; ARGS goes to pytest"
	@echo "make test-gpu  the CUDA tests and the GPU benchmark, with what is installed; ARGS goes to pytest"
	@echo "make test-frameworks  test Jittor and OneFlow, each in an environment of its own"
	@echo "make test-tools  fetch what some tests skip without"
	@echo "make test-install  install a wheel and a git URL into new environments, and use them"
	@echo "make soak   kill builds and training runs, and fill their disk; ARGS goes to the script"
	@echo "make docs   write the reference pages from the source"
	@echo "make lint   check formatting, lint rules, types and import layers"
	@echo "make bench  time tokenmill beside its peers; ARGS names benchmarks (default: all)"

demo: $(VENV)/train.installed
	$(BIN)/tokenmill demo

# One torch thread per test process: there is a process per core, and surplus threads spin.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal $(ARGS)

# Installs and downloads nothing: it takes $(VENV) if that is there, and otherwise $(PYTHON) itself.
GPU_PYTHON = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 \
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

test-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"make test-gpu needs a CUDA device, and torch {torch.__version__} finds none.")'
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=2 TOKENMILL_TEST_DEVICE=cuda $(GPU_PYTHON) \
		-m pytest tests/devices --numprocesses logical --maxprocesses 14 --dist worksteal $(ARGS)
	$(GPU_PYTHON) benchmarks/gpu.py

test-frameworks: test-jittor test-oneflow

# Jittor compiles itself at its first import, and each operator at its first use: minutes, once.
# The two variables keep it from downloading MKL and CUDA.
test-jittor: $(JITTOR_VENV)/jittor.installed
	use_mkl=0 nvcc_path= $(JITTOR_VENV)/bin/python -c 'import jittor'
	use_mkl=0 nvcc_path= TOKENMILL_FRAMEWORK=jittor $(JITTOR_VENV)/bin/pytest tests/frameworks $(ARGS)

test-oneflow: $(ONEFLOW_VENV)/oneflow.installed
	TOKENMILL_FRAMEWORK=oneflow $(ONEFLOW_VENV)/bin/pytest tests/frameworks $(ARGS)

test-tools: $(VENV)/dev.installed
	$(BIN)/python tests/punkt_data.py
	$(BIN)/python tests/s3_server.py
	$(BIN)/python tests/browser.py

test-install:
	$(PYTHON) tests/install/check.py $(ARGS)

soak: $(VENV)/dev.installed
	$(BIN)/python tests/soak/soak.py $(ARGS)

docs: $(VENV)/dev.installed
	$(BIN)/python docs/generate.py

lint: $(VENV)/dev.installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/dev.installed $(VENV)/bench.installed
	$(BIN)/python -m compileall -q src  # As pip does for the peers, and for a plain install.
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("tokenmill needs Python 3.10 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

# The stem names an extra. constraints.txt pins torch, which would otherwise be the newest release.
$(patsubst %,$(VENV)/%.installed,train dev bench): $(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing tokenmill[$*] into $(VENV). The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@

INSTALL_FOR_TESTS = $(@D)/bin/python -m pip install --quiet --constraint constraints.txt \
	pytest pytest-timeout --editable

$(JITTOR_VENV)/jittor.installed: pyproject.toml constraints.txt | $(JITTOR_VENV)/bin/pip
	$(INSTALL_FOR_TESTS) ".[jittor]"
	@touch $@

$(JITTOR_VENV)/bin/pip:
	$(PYTHON) -m venv $(JITTOR_VENV)

# OneFlow looks for cuDNN and cuBLAS among its own libraries.
$(ONEFLOW_VENV)/oneflow.installed: pyproject.toml constraints.txt | $(ONEFLOW_VENV)/bin/pip
	$(INSTALL_FOR_TESTS) ".[oneflow]"
	cd $(@D)/lib/python3.10/site-packages/oneflow.libs && ln -sf ../nvidia/*/lib/*.so.* .
	@touch $@

$(ONEFLOW_VENV)/bin/pip:
ifneq ($(PYTHON310),)
	$(PYTHON310) -m venv $(ONEFLOW_VENV)
else
	@command -v micromamba >/dev/null || { echo "OneFlow needs Python 3.10. Install micromamba, or name one: make PYTHON310=/usr/bin/python3.10 ..."; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath $(ONEFLOW_VENV)) --override-channels --channel conda-forge python=3.10 pip
endif
