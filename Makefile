# Each target does its own set-up, in .venv. Examples: make run ARGS="--model mini", make test ARGS="-k lora".
PYTHON ?= python3
# The release that the tests run on. Any from 2.11 on should do: make run TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: run test lint

run: .venv/has-app
	$(BIN)/python app.py $(ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The empty files record a finished installation, so that an interrupted one is taken up again.
.venv/has-app: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install "$(TORCH)" --editable .
	touch $@

.venv/has-dev: .venv/has-app
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
