PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
OUT ?= gpu-check

.PHONY: bytecode demo test test-slow test-unattended lint soak nights census bench test-newest-torch
.PHONY: gpu-check gpu-wheels

demo: $(VENV)/.installed
	$(BIN)/trainrelay run demo

# Under PYTHONDONTWRITEBYTECODE, each process of each test would compile the source again.
bytecode: $(VENV)/.installed-dev
	@$(BIN)/python -m compileall -q src flows tasks model_zoo

test: bytecode
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "not slow and not unattended" $(ARGS)

test-slow: bytecode
	$(BIN)/pytest -q -n 2 --dist loadgroup -m slow $(ARGS)

# Schedules, workers and the web pages. It needs Chromium on the PATH.
test-unattended: bytecode
	$(BIN)/pytest -q -n 2 --dist loadgroup -m unattended $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

soak: $(VENV)/.installed
	$(BIN)/python benchmarks/soak.py $(ARGS)

nights: $(VENV)/.installed
	$(BIN)/python -m benchmarks.nights $(ARGS)

census: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.census $(ARGS)

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.bench $(ARGS)

# It installs nothing and needs no network. On a bare machine, bring the folder of gpu-wheels.
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check run --out "$(OUT)"

gpu-wheels:
	$(GPU_PYTHON) -m benchmarks.gpu_check wheels

# The export tests in a second environment, with no version pinned.
test-newest-torch:
	$(PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/pip install --quiet uv
	$(VENV)-newest/bin/uv pip install --python $(VENV)-newest --compile-bytecode -U -e ".[dev]"
	$(VENV)-newest/bin/pytest -q -n 2 tests/export $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("trainrelay needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). With torch's CUDA libraries that is several GB."
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). With torch's CUDA libraries that is several GB."
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	@touch $@ $(VENV)/.installed
