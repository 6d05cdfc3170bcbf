BIN := .venv/bin

.PHONY: setup demo test test-slow test-all lint bench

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

bench: setup
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements/bench.txt
	$(BIN)/python -m benchmarks $(ARGS)
