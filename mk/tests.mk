# The built module in a real Envoy. ARGS goes to the test binary: `make test-envoy ARGS=queue`.
OLDEST_ENVOY_VERSION := 1.36.4
SOAK_SECONDS ?= 1200
# Long tests of the limiter's own logic. They ask nothing of Envoy that the others do not.
SAME_ON_EVERY_ENVOY := auto mixed overload removal

.PHONY: lint-page command test-envoy saboteur soak test-upgrade test-upgrade-if-possible lint-saboteur

test: test-envoy

command: rust
	cargo build $(NATIVE) --bin tidegate

saboteur: rust
	cargo build --locked --profile module --target $(WASM_TARGET) -p tidegate-plugin --example saboteur
	cargo build $(NATIVE) --example clock

# These tests mostly wait, so more of them run at once than a small machine has cores.
test-envoy: module command envoy saboteur
	@scripts/tool openssl chromium
	$(call system-tests,envoy) --test-threads 3
ifeq ($(ENVOY),$(PINNED_ENVOY))
	@scripts/tool envoy-$(OLDEST_ENVOY_VERSION)
	ENVOY=$(CURDIR)/.tools/bin/envoy-$(OLDEST_ENVOY_VERSION) \
		$(call system-tests,envoy) --test-threads 4 $(SAME_ON_EVERY_ENVOY:%=--skip system::envoy::%::)
endif

test-upgrade: module envoy stores
	@scripts/build-released
	$(call system-tests,upgrade) --test-threads 4

# A source archive or a shallow clone can still run all the other tests.
test: test-upgrade-if-possible

test-upgrade-if-possible: module envoy stores
	@scripts/build-released; case $$? in \
		0) $(call system-tests,upgrade) --test-threads 4 ;; \
		3) echo "warning: SKIPPED the upgrade tests" >&2 ;; \
		*) exit 1 ;; \
	esac

soak: module envoy saboteur
	SOAK_SECONDS=$(SOAK_SECONDS) $(call system-tests,envoy) --ignored --test-threads 1 --nocapture

lint: lint-saboteur

lint-saboteur: rust
	cargo clippy --locked -p tidegate-plugin --example saboteur --target $(WASM_TARGET) -- -D warnings

lint: lint-page

lint-page:
	@scripts/tool deno
	cd src/runtime/status/page && deno fmt --quiet --check *.js *.ts && deno lint --quiet *.js *.ts && deno check --quiet *.js
