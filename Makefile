PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Packages are installed uncompiled. With no cache, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-jetpack setup kernels gpu-kit gpu-figures

demo: $(VENV)/.toolkit
	$(BIN)/rac-demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The runtime on what JetPack 6 has: Python 3.10, NumPy 1, CUDA 12's bindings and TensorRT 10.3's.
test-jetpack: setup
	tests/run_as_jetpack.sh $(BIN)/python

setup: $(VENV)/.development

kernels: setup
	$(BIN)/python runtime/compile_kernels.py

# docs/gpu.md describes both. OPTIONS=--help lists the kit's options.
gpu-kit: setup
	PYTHONPATH=benchmarks $(BIN)/python -m gpu_kit.build $(OPTIONS)

gpu-figures: setup
	PYTHONPATH=benchmarks $(BIN)/python -m gpu_kit.publish $(ARCHIVE)

$(VENV)/.toolkit: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[cpu]"
	touch $@

$(VENV)/.development: $(VENV)/.toolkit
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[cpu,dev]"
	touch $@
