PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint check bench docs

demo: .venv/.runtime
	@$(BIN)/tracekit demo

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint test

docs: .venv/.runtime
	$(BIN)/python -m tools.write_docs

bench: .venv/.runtime
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.whatif
	$(BIN)/python -m benchmarks.ranks
	$(BIN)/python -m benchmarks.diff

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.runtime
