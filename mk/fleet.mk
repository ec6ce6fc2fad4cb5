# The fleet: see docs/fleet.md.
.PHONY: stores test-fleet fleet-bench fleet-partition lint-fleet

stores:
	@scripts/tool valkey redis-server

test-fleet: module command envoy stores
	$(call system-tests,fleet) --test-threads 5

# For example: make fleet-bench ARGS="cpu". ARGS=--help lists the rest.
fleet-bench: module envoy stores
	cargo run --locked --release -p tidegate-tests --bin fleet-bench -- $(ARGS)

# Needs Docker and curl, and ports 10001 to 10003.
fleet-partition:
	@scripts/tool docker-compose
	tests/fleet/partition --build

lint: lint-fleet

lint-fleet:
	@scripts/tool stylua lua-language-server shellcheck
	shellcheck tests/fleet/partition
	stylua --check --indent-type Spaces --indent-width 2 --quote-style AutoPreferSingle src/fleet
	lua-language-server --check src/fleet --checklevel Hint --logpath target/lua
