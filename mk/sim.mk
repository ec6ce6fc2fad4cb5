.PHONY: sim test-sim

# For example: make sim ARGS="--worlds 300 --top 20". ARGS=--help lists the rest.
sim: rust
	cargo run --locked --release -p tidegate-sim -- $(ARGS)

# Optimised, because these tests simulate millions of requests.
test-sim: rust
	cargo test --locked --release -p tidegate-sim
