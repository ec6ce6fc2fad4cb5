# The lab: see load/README.md. ARGS passes options on, as in `make scoreboard ARGS="--scenario spike"`.
LAB := target/release/lab
K6_SCRIPTS ?= $(addprefix load/,baseline.js noisy-neighbour.js spike.js degradation.js recovery.js)

.PHONY: lab noop postgresql chromium demo load scoreboard bench lint-load

lab: rust
	cargo build --locked --release -p tidegate-lab

noop: rust
	cargo build --locked --profile module --target $(WASM_TARGET) -p tidegate-noop --lib --example reader
	@mkdir -p dist
	cp target/$(WASM_TARGET)/module/tidegate_noop.wasm dist/noop.wasm
	cp target/$(WASM_TARGET)/module/examples/reader.wasm dist/reader.wasm

postgresql:
	@scripts/tool postgresql

scoreboard: postgresql
demo scoreboard: module envoy lab
	@$(LAB) $@ $(ARGS)

bench: module library envoy lab noop
	@$(LAB) bench $(ARGS)

load: module envoy lab
	@scripts/tool k6
	@$(LAB) k6 $(ARGS) $(K6_SCRIPTS)

# The lab's own tests start a real Envoy, some with the module, PostgreSQL and Chromium.
test-tools: envoy module postgresql chromium

chromium:
	@scripts/tool chromium

lint: lint-load

lint-load:
	@scripts/tool deno
	cd load && deno fmt --quiet --check *.js *.ts && deno lint --quiet *.js *.ts && deno check --quiet *.js
