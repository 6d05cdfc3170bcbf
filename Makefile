BIN := .venv/bin

.PHONY: setup tools demo test test-slow test-all contract lint bench

setup:
	@scripts/setup.sh

demo: setup
	$(BIN)/adapter-server demo $(ARGS)

test: setup
	$(BIN)/pytest -m "not slow" $(ARGS)

tools: setup
	@scripts/tools.sh

test-slow: tools
	$(BIN)/pytest -m "slow and not wide" $(ARGS)

test-all: test test-slow
	$(BIN)/pytest -m wide $(ARGS)

contract: setup
	@$(BIN)/python -m tests.contract $(VLLM)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: tools
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements/bench.txt
	$(BIN)/python -m benchmarks $(ARGS)
