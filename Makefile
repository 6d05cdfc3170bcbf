BIN := .venv/bin
# The tests that start no engine. They run beside the others, unless ARGS picks some.
UNITS := tests/unit tests/contract tests/cluster/test_chart.py tests/cluster/test_alerts.py \
	$(addprefix tests/fleet/test_,move_store.py postgres.py shared_store.py shared_upgrades.py) \
	$(addprefix tests/fleet/test_shared_,rollouts.py upkeep.py)
ENGINES := $(addprefix --ignore ,$(UNITS))
SIDE_BY_SIDE := --no-print-directory --jobs 2 --output-sync=target
# The tests start about a hundred processes, and each would compile the same sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup tools demo test test-engines test-units test-slow test-slow-engines test-slow-units \
	test-all contract lint bench sweep

setup:
	@scripts/setup.sh

demo: setup
	$(BIN)/adapter-server demo $(ARGS)

test: setup
ifdef ARGS
	$(BIN)/pytest -m "not slow" $(ARGS)
else
	@$(MAKE) $(SIDE_BY_SIDE) test-engines test-units
endif

test-engines:
	$(BIN)/pytest -m "not slow" $(ENGINES)

test-units:
	nice $(BIN)/pytest -m "not slow" $(UNITS)

tools: setup
	@scripts/tools.sh

test-slow: tools
ifdef ARGS
	$(BIN)/pytest -m "slow and not wide" $(ARGS)
else
	@$(MAKE) $(SIDE_BY_SIDE) test-slow-engines test-slow-units
endif

test-slow-engines:
	$(BIN)/pytest -m "slow and not wide" $(ENGINES)

test-slow-units:
	nice $(BIN)/pytest -m "slow and not wide" $(UNITS)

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
