PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-bounds lint benchmark

demo: $(VENV)/has-library
	$(BIN)/bidshade demo

test: $(VENV)/has-dev
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

# Run the kernel tests with numba's array bounds checks enabled.
test-bounds: $(VENV)/has-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest --numprocesses auto --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS) \
		tests/core tests/shading tests/routing

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/has-peers
	$(BIN)/python benchmarks/shading.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-library: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[service,cluster,$*]'
	touch $@
