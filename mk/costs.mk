# Costs that only the response tells: see docs/costs.md.
PYTHON_BIN := .tools/llm-clients/bin

.PHONY: llm-clients lint-python test-llama cost-accuracy

llm-clients:
	@scripts/tool llm-clients

test-envoy: llm-clients

lint: lint-python

lint-python: llm-clients
	@scripts/tool python-linters gguf
	$(PYTHON_BIN)/ruff format --quiet --no-cache --check tests/llm
	$(PYTHON_BIN)/ruff check --quiet --no-cache tests/llm
	$(PYTHON_BIN)/mypy --cache-dir target/mypy tests/llm

.tools/smollm2.gguf:
	@scripts/tool gguf
	$(PYTHON_BIN)/python tests/llm/to_gguf.py $@

# The official clients against a real llama.cpp server. It downloads a model of 270 MB.
test-llama: module envoy llm-clients .tools/smollm2.gguf
	@scripts/tool llama
	LLAMA_MODEL=$(CURDIR)/.tools/smollm2.gguf \
		cargo test $(NATIVE) --test system -- envoy::llm::the_official_clients --nocapture

# Five minutes of streams through one Envoy, through three, and charged only afterwards.
cost-accuracy: module envoy stores
	cargo run --locked -p tidegate-tests --bin cost-accuracy
