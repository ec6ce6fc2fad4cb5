# Costs that only the response tells: see docs/costs.md.
PYTHON_BIN := .tools/llm-clients/bin

.PHONY: llm-clients lint-python test-llama cost-accuracy

llm-clients:
	@scripts/tool llm-clients

test-envoy: llm-clients

lint: lint-python

lint-python: llm-clients
	$(PYTHON_BIN)/ruff format --quiet --no-cache --check tests/llm
	$(PYTHON_BIN)/ruff check --quiet --no-cache tests/llm
	$(PYTHON_BIN)/mypy --cache-dir target/mypy tests/llm

# Five minutes of streams through one Envoy, through three, and charged only afterwards.
cost-accuracy: module envoy stores
	cargo run --locked -p tidegate-tests --bin cost-accuracy
