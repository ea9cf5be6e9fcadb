# Each target does its own set-up, in .venv. Examples: make run ARGS="--model mini", make test ARGS="-k lora".
PYTHON ?= python3
# The release that the tests run on. Any from 2.11 on should do: make run TORCH=torch
# It has no wheel for Python 3.15, where pip skips this requirement and takes the newest.
TORCH ?= torch==2.13.0; python_version < '3.15'
# Processes that share out the test files. Small models gain more from these than from threads.
WORKERS ?= 2
BIN := .venv/bin
# Python compiles the modules that it imports, which are a small part of those installed.
INSTALL := $(BIN)/python -m pip install --no-compile

.PHONY: run test lint

run: .venv/has-app
	$(BIN)/python app.py $(ARGS)

test: .venv/has-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The empty files record a finished installation, so that an interrupted one is taken up again.
.venv/has-app: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)" --editable .
	touch $@

.venv/has-dev: .venv/has-app
	$(INSTALL) --editable ".[dev]"
	touch $@
