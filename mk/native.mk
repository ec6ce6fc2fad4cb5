# The native build in a real Envoy. TIDEGATE_BUILD=native turns any target's Envoys over to it.
# What only a VM can show: traps, the saboteur, verified claims, and a metric that Envoy dropped.
WASM_ONLY := envoy::lease:: a_trapped_worker a_reloaded_worker damaged_and_newer only_verified_claims claims_that_are_lists \
	overrides_win_over a_stats_matcher
# Each leans on another part of the adapter.
NATIVE_SAMPLE := envoy::exactness:: envoy::protocols:: envoy::outcomes:: envoy::costs:: lds_updates_keep

.PHONY: panicking test-native test-native-all

panicking: rust
	cargo build $(NATIVE) --example panicking

test-native: package command envoy panicking
	@scripts/tool envoy-$(OLDEST_ENVOY_VERSION)
	OLD_ENVOY=$(CURDIR)/.tools/bin/envoy-$(OLDEST_ENVOY_VERSION) TIDEGATE_BUILD=native \
		cargo test $(NATIVE) --test system -- --test-threads 4 system::native:: $(NATIVE_SAMPLE)

test-native-all: test-native saboteur stores llm-clients
	@scripts/tool openssl chromium
	TIDEGATE_BUILD=native $(call system-tests,envoy fleet) --test-threads 3 $(WASM_ONLY:%=--skip %)

soak: library
