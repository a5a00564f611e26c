PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test bench constraints

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.dev .venv/kserve/.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest

# `make bench ONLY="tiny mlp"` runs some of it.
bench: .venv/.dev
	$(BIN)/python -m bench $(ONLY)

constraints: .venv/.dev
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps graphpipe  # its own pins no longer import
	touch $@ .venv/.base

# KServe's client cannot share a process, or its pins, with Triton's.
.venv/kserve/.done: | $(BIN)/python
	$(PYTHON) -m venv .venv/kserve
	.venv/kserve/bin/pip install --quiet kserve==0.21.0
	touch $@
