# Each target sets up what it needs first, and says what it installs.
BIN := .venv/bin
export PATH := $(CURDIR)/.drivers/tools/bin:$(PATH)

.PHONY: run test lint docs benchmark mutants

run:
	@scripts/setup.sh run
	$(BIN)/conformance run $(ARGS)

test:
	@scripts/setup.sh test
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint:
	@scripts/setup.sh lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy --num-workers 2

docs:
	@scripts/setup.sh lint
	$(BIN)/python scripts/operator_table.py > docs/operators.md

benchmark:
	@scripts/setup.sh test
	$(BIN)/python -m benchmarks.speed $(ARGS)

mutants:
	@scripts/setup.sh test
	$(BIN)/python -m benchmarks.mutation $(ARGS)
