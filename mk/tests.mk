# The built module in a real Envoy. ARGS goes to the test binary: `make test-envoy ARGS=queue`.
OLDEST_ENVOY_VERSION := 1.36.4
SOAK_SECONDS ?= 1200
# These measure latency under load, so `make test` gives them the machine to themselves.
OVERLOADS := auto mixed overload
# Long tests of the limiter's own logic. They ask nothing of Envoy that the others do not.
SAME_ON_EVERY_ENVOY := $(OVERLOADS) removal
# Tests that mostly wait, and work that only computes.
WAITING = test-tools test-fleet test-envoy test-monitoring test-istio test-native test-upgrade-if-possible
COMPUTING = library test-sim released-if-possible test-wasm $(ALSO)

.PHONY: test-side-by-side test-overloads released-if-possible lint-page command test-envoy saboteur soak test-upgrade test-upgrade-if-possible lint-saboteur

test: test-overloads

# The computing takes the time that the waiting leaves. A pipeline runs both, and Ctrl-C stops both.
test-side-by-side: rust envoy
	@mkdir -p target; set -o pipefail; \
	nice -n 19 $(MAKE) --no-print-directory $(COMPUTING) >target/computing.log 2>&1 | \
		$(MAKE) --no-print-directory $(WAITING) LATER="$(OVERLOADS)"; \
	status=$$?; cat target/computing.log; exit $$status

test-overloads: module envoy
	cargo test $(NATIVE) --test system -- --test-threads 3 $(OVERLOADS:%=system::envoy::%::)

command: rust
	cargo build $(NATIVE) --bin tidegate

saboteur: rust
	cargo build --locked --profile module --target $(WASM_TARGET) -p tidegate-plugin --example saboteur
	cargo build $(NATIVE) --example clock

# These tests mostly wait, so more of them run at once than a small machine has cores.
test-envoy: module command envoy saboteur
	@scripts/tool openssl chromium
	$(call system-tests,envoy) --test-threads 3 $(LATER:%=--skip system::envoy::%::)
ifeq ($(ENVOY),$(PINNED_ENVOY))
	@scripts/tool envoy-$(OLDEST_ENVOY_VERSION)
	ENVOY=$(CURDIR)/.tools/bin/envoy-$(OLDEST_ENVOY_VERSION) \
		$(call system-tests,envoy) --test-threads 4 $(SAME_ON_EVERY_ENVOY:%=--skip system::envoy::%::)
endif

test-upgrade: module envoy stores
	@scripts/build-released
	$(call system-tests,upgrade) --test-threads 4

# A source archive or a shallow clone can still run all the other tests.
released-if-possible: rust
	@scripts/build-released || [ $$? = 3 ]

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
