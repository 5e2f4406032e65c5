PYTHON ?= python3
BIN := .venv/bin

# Packages are installed without bytecode, which is quicker, so Python must be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo docs types style test simulations quick clients format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e ".[local,serve,postgres,anthropic,ray,hub,dev]"
	touch $@

demo: install
	$(BIN)/smallfirst demo

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

types: install
	$(BIN)/mypy

style: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

test: install
	$(MAKE) -j2 types style docs
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "not simulation"

simulations: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m simulation

quick: install
	$(BIN)/ruff check .
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m "not slow"

clients: install .clients/installed
	$(BIN)/pytest -q tests/clients/frameworks.py

.clients/installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .clients
	.clients/bin/python -m pip install --quiet -r $<
	touch $@

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
