BIN := .venv/bin
UNITS := tests/unit tests/contract

.PHONY: setup tools demo test test-engines test-units test-slow test-all contract lint bench sweep

setup:
	@scripts/setup.sh

demo: setup
	$(BIN)/adapter-server demo $(ARGS)

# The tests without an engine run beside the others, unless ARGS picks some.
test: setup
ifdef ARGS
	$(BIN)/pytest -m "not slow" $(ARGS)
else
	@$(MAKE) --no-print-directory --jobs 2 --output-sync=target test-engines test-units
endif

test-engines:
	$(BIN)/pytest -m "not slow" $(addprefix --ignore ,$(UNITS))

test-units:
	nice $(BIN)/pytest -m "not slow" $(UNITS)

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

sweep: setup
	$(BIN)/python -m sweep $(ARGS)

bench: tools
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements/bench.txt
	$(BIN)/python -m benchmarks $(ARGS)
