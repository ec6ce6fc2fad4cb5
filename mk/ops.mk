FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))
FUZZ_SECONDS ?= 30

.PHONY: test-monitoring lint-fuzz fuzz

test-monitoring: module envoy
	@scripts/tool prometheus promtool
	promtool test rules tests/monitoring/alerts.test.yml
	$(call system-tests,monitoring)

lint: lint-fuzz

lint-fuzz: rust
	cargo clippy --locked -p tidegate-fuzz --no-default-features -- -D warnings

# The module has no unsafe code that these reach, so they need no sanitizer and no nightly Rust.
fuzz: rust
	@scripts/tool cargo-fuzz
	for target in $(FUZZ_TARGETS); do \
		mkdir -p fuzz/corpus/$$target && \
		cargo fuzz run --sanitizer none $$target fuzz/corpus/$$target $$(ls -d fuzz/seeds/$$target 2>/dev/null) \
			-- -max_total_time=$(FUZZ_SECONDS) -timeout=10 -len_control=0 -verbosity=0 -print_final_stats=1 || exit; \
	done
