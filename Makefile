# Every target sets up what it needs in .venv.

PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

PIP := python -m pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint format build

demo: build
	octavo generate "Why is the sky blue? Answer in two sentences."

test: build
	python -m pytest

lint: $(VENV)/installed
	ruff check
	ruff format --check
	mypy
	PYTHONPATH=python lint-imports --no-cache
	clang-format --dry-run --Werror $(CXX_FILES)
	codespell

format: $(VENV)/installed
	ruff check --fix-only --quiet
	ruff format --quiet
	clang-format -i $(CXX_FILES)

build: $(VENV)/built

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# The build tools live in .venv, not in an isolated environment, so that rebuilds are incremental.
EDITABLE := --no-build-isolation --config-settings build-dir=build/dev --editable

$(VENV)/installed: pyproject.toml constraints.txt | $(VENV)/bin/python
	$(PIP) --upgrade pip scikit-build-core pybind11 cmake ninja
	$(PIP) $(EDITABLE) '.[dev]'
	touch $@ $(VENV)/built

$(VENV)/built: $(NATIVE) | $(VENV)/installed
	$(PIP) --no-deps $(EDITABLE) .
	touch $@
