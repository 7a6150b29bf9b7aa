PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench faults architectures fuzz-parsers installs

demo: .venv/.core
	$(BIN)/nncov demo

# Many tests start a process, and each would compile the source anew where Python may not write bytecode.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 4 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ONLY)

faults: .venv/.dev
	$(BIN)/python -m stress.faults $(ONLY)

architectures: .venv/.dev
	$(BIN)/python -m stress.architectures $(ONLY)

fuzz-parsers: .venv/.stress
	$(BIN)/python -m stress.parsers $(ONLY)

installs: .venv/.stress
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m stress.installs $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.core

.venv/.bench: .venv/.dev
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@

.venv/.stress: .venv/.dev
	$(BIN)/python -m pip install --quiet --editable ".[stress]"
	touch $@
