.DEFAULT_GOAL := build
export PATH := $(CURDIR)/.tools/rust/bin:$(CURDIR)/.tools/bin:$(PATH)
# make looks programs up on its own PATH unless a shell runs them.
SHELL := /bin/bash

ENVOY_VERSION ?= 1.40.2
PINNED_ENVOY := $(CURDIR)/.tools/bin/envoy-$(ENVOY_VERSION)
export ENVOY ?= $(PINNED_ENVOY)
WASM_TARGET := wasm32-unknown-unknown
# Naming the same packages each time keeps their features the same, so that each crate is built once.
NATIVE := --locked --workspace --exclude tidegate-plugin --exclude tidegate-fuzz --exclude tidegate-sim
SUITES := envoy fleet istio monitoring native upgrade
# Runs the tests in one folder of tests/. ARGS picks among them by name.
system-tests = cargo test $(NATIVE) --test system -- $(patsubst %,--skip system::%::,$(filter-out $(1),$(SUITES))) $(ARGS)

.PHONY: build module library rust envoy test test-core test-tools test-wasm lint

build: module library

rust:
	@scripts/tool rust

envoy:
ifeq ($(ENVOY),$(PINNED_ENVOY))
	@scripts/tool envoy-$(ENVOY_VERSION)
endif

module: rust
	@scripts/tool binaryen
	cargo build --locked --profile module --target $(WASM_TARGET) -p tidegate-plugin
	@$(MAKE) --no-print-directory dist/tidegate.wasm

# Envoy calls every exported callback on every request, so the unused ones are removed.
dist/tidegate.wasm: target/$(WASM_TARGET)/module/tidegate_plugin.wasm plugin/exports.json
	@mkdir -p dist
	wasm-metadce --quiet --graph-file plugin/exports.json $< -o $@.tmp >/dev/null
	wasm-opt -Os --flatten --rereloop -Os --merge-similar-functions -Os --strip-producers $@.tmp -o $@.tmp
	@mv $@.tmp $@

library: rust
	cargo build --locked --profile library -p tidegate-native
	@mkdir -p dist
	install target/library/libtidegate_native.so dist/libtidegate.so

# The files in mk/ add what must run on its own afterwards.
test: test-side-by-side

# The quick one: the core's logic on a simulated clock.
test-core: rust
	cargo test --locked -p tidegate --lib -- $(ARGS)

# The core again, with the command line and the lab.
test-tools: rust
	cargo test $(NATIVE) -- --skip system:: $(ARGS)

test-wasm: rust
	@scripts/tool node wasm-test-runner
	CARGO_TARGET_WASM32_UNKNOWN_UNKNOWN_RUNNER=wasm-bindgen-test-runner \
		cargo test --locked -p tidegate --lib --target $(WASM_TARGET)

lint: rust
	@scripts/tool shellcheck
	cargo fmt --all --check
	cargo clippy --locked --workspace --exclude tidegate-fuzz --all-targets -- -D warnings
	cargo clippy --locked -p tidegate-plugin --target $(WASM_TARGET) -- -D warnings
	shellcheck .ci/run $$(grep -rl '^#!/usr/bin/env bash' scripts)

include $(wildcard mk/*.mk)
