.PHONY: sim

# For example: make sim ARGS="--worlds 300 --top 20". ARGS=--help lists the rest.
sim: rust
	cargo run --locked --release -p tidegate-sim -- $(ARGS)
