PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/pip
PRODUCT := .venv/.product
TOOLS := .venv/.installed
# Two single-threaded processes have a higher throughput than one process with two threads.
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
# The tests start hundreds of processes, which would each recompile their imports without bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart test test-slow lint docs

install: $(TOOLS)

$(PRODUCT): pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --editable .
	touch $@

$(TOOLS): pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) install --quiet --editable '.[dev]'
	touch $(PRODUCT) $@

quickstart: $(PRODUCT)
	$(BIN)/detsweep run quickstart

test: $(TOOLS)
	$(IN_PARALLEL)

test-slow: $(TOOLS)
	$(IN_PARALLEL) -m 'slow and not idle'
	$(BIN)/pytest -m idle $$(grep -rl --include="*.py" mark.idle tests)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(TOOLS)
	$(BIN)/python -m tools.generate_reference
	$(BIN)/zensical build --clean --strict
