.PHONY: cli reference

build: cli

cli: rust
	cargo build --locked --release -p tidegate-cli
	@mkdir -p dist
	install target/release/tidegate dist/tidegate

# Rewrites the JSON Schema and the field tables after a change to src/config/.
reference: rust
	WRITE_REFERENCE=1 cargo test --locked -p tidegate-cli reference
