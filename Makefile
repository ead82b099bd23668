# Every target sets up what it needs in .venv.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The build tools live in .venv, not in an isolated environment, so that rebuilds are incremental.
EDITABLE := --no-build-isolation --config-settings build-dir=build/dev --editable
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt
CXX_FILES := $(shell find csrc tests tools -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test test-extended check-wheel rehearse snapshot lint format

demo: $(VENV)/built
	$(BIN)/octavo generate "Why is the sky blue? Answer in two sentences."

test: $(VENV)/dev $(VENV)/built
	$(BIN)/python -m tests.emulator
	$(PYTEST)

test-extended: $(VENV)/dev $(VENV)/built
	$(BIN)/python -m tests.emulator
	$(BIN)/python -m tests.levels
	$(PYTEST) -m 'extended and not slow'

# A manylinux wheel where micromamba can fetch its compilers, and otherwise a plain one.
check-wheel: $(VENV)/dev
	rm -rf build/checked
ifneq ($(shell command -v micromamba),)
	tools/build-wheel cpu --out build/checked
else
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/checked .
	tools/release/check_wheel_size.py build/checked/*.whl
endif
	OCTAVO_WHEEL=$$(ls build/checked/*.whl) $(BIN)/python -m pytest tests/packaging/test_wheel.py

# The first run on a GPU, as the emulator gives it, from the wheel that check-wheel built.
rehearse: $(VENV)/dev
	$(BIN)/python tools/gpu-check --rehearse --deadline 1200 --prebuilt build/checked/*.whl

snapshot: $(VENV)/dev $(VENV)/built
	$(BIN)/python -m tests.packaging.surface

lint: $(VENV)/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/codespell

format: $(VENV)/dev
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	$(BIN)/clang-format -i $(CXX_FILES)

$(VENV)/tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip setuptools scikit-build-core pybind11 cmake ninja
	touch $@

$(VENV)/built: $(NATIVE) pyproject.toml constraints.txt | $(VENV)/tools
	$(PIP) $(EDITABLE) .
	touch $@

$(VENV)/dev: pyproject.toml constraints.txt | $(VENV)/tools
	$(PIP) $(EDITABLE) '.[dev]'
	touch $@ $(VENV)/built
