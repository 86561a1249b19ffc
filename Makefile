PYTHON ?= python3
TORCH ?= torch==2.13.0
NEWEST_PYTHON ?= $(PYTHON)
ENVS ?= build/versions
TRITON ?= triton>=3.6,<3.9; sys_platform == 'linux'
BIN := .venv/bin

.PHONY: train test sweep lint installed versions lowest newest

train: .venv/installed
	$(BIN)/twinops train $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

sweep: .venv/installed-dev .venv/oldest-triton
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

installed:
	PYTHON=$(PYTHON) TORCH="$(TORCH)" sh tests/installed.sh

versions: lowest newest

lowest: $(ENVS)/uv/bin/uv
	UV=$< PYTHON=$(PYTHON) sh tests/versions.sh lowest-direct $(ENVS)/lowest $(ARGS)

newest: $(ENVS)/uv/bin/uv
	UV=$< PYTHON=$(NEWEST_PYTHON) sh tests/versions.sh highest $(ENVS)/newest $(ARGS)

$(ENVS)/uv/bin/uv:
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -e ".[text]"
	touch $@

# The tests compile the Gluon kernels with it too.
.venv/oldest-triton: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ "triton==3.6.*; sys_platform == 'linux'"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet "$(TORCH)" "$(TRITON)" -e ".[dev]"
	touch $@
