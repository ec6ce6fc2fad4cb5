# The command line, packages and Kubernetes manifests: see docs/install.md.
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: cli reference package publish validate-manifests test-istio sick-pod lint-workflows

build: cli

cli: rust
	cargo build --locked --release -p tidegate-cli
	@mkdir -p dist
	install target/release/tidegate dist/tidegate

# Rewrites the JSON Schema and the field tables after a change to src/config/.
reference: rust
	WRITE_REFERENCE=1 cargo test --locked -p tidegate-cli reference

package: module library
	@scripts/tool crane
	@scripts/package $(VERSION)

publish: package
	$(if $(REGISTRY),,$(error name a registry, as in: make publish REGISTRY=registry.example.com/team))
	crane push dist/tidegate-image.tar $(REGISTRY)/tidegate:$(VERSION)
	crane push dist/tidegate-native-image.tar $(REGISTRY)/tidegate-native:$(VERSION)

validate-manifests: module
	@scripts/tool etcd kube-apiserver kubectl
	@scripts/validate-manifests $(CRDS)

lint: lint-workflows

lint-workflows:
	@scripts/tool actionlint shellcheck
	actionlint .github/workflows/*.yml

test-istio: package envoy
	cargo build $(NATIVE) --bin tidegate
	$(call system-tests,istio) --test-threads 3

# Compares the ways that a shedding sidecar and its callers can behave. Takes about five minutes.
sick-pod: module envoy
	cargo run --locked -p tidegate-tests --bin sick-pod
