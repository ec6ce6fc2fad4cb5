.PHONY: sim

# For example: make sim ARGS="--worlds 300 --no-numbers". ARGS=--help lists the rest.
sim: rust
	cargo run --locked --release -p tidegate-sim -- $(ARGS)
