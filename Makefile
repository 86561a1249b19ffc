PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: train test sweep lint installed

train: .venv/installed
	$(BIN)/twinops train $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

sweep: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

installed:
	PYTHON=$(PYTHON) TORCH="$(TORCH)" sh tests/installed.sh

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[text]"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[dev]"
	touch $@
