PYTHON ?= python3
BIN := .venv/bin

# Packages are installed without bytecode, which is quicker, so Python must be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test quick format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[local,serve,ray,hub,dev]"
	touch $@

demo: install
	$(BIN)/smallfirst demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

quick: install
	$(BIN)/ruff check .
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m "not slow"

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
