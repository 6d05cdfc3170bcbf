BIN := .venv/bin

.PHONY: setup demo test test-slow test-all lint

setup:
	@scripts/setup.sh

demo: setup
	$(BIN)/adapter-server demo $(ARGS)

test: setup
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow $(ARGS)

test-all: test test-slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
