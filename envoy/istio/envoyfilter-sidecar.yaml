# Tidegate on each pod of one workload. Set the labels and REGISTRY; see docs/istio.md.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tidegate-sidecar
spec:
  workloadSelector:
    labels:
      app: my-app
  configPatches:
  # Istio's agent fetches the module only for a filter delivered this way.
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
        name: tidegate-sidecar
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: inbound
            failure_policy: FAIL_OPEN
            # No vm_id, like a WasmPlugin: all of Tidegate's roles then share their data.
            vm_config:
              runtime: envoy.wasm.runtime.v8
              code:
                remote:
                  http_uri: {uri: "oci://REGISTRY/tidegate:0.2.0", cluster: _, timeout: 30s}
              # List the same variables in every Tidegate plugin: some Envoys give all of them those of the first.
              environment_variables:
                key_values: {TIDEGATE_ON_BAD_CONFIG: serve}
                host_env_keys: [TIDEGATE_SECRET, TIDEGATE_REDIS_USERNAME, TIDEGATE_REDIS_PASSWORD, TIDEGATE_ADMIN_TOKEN]
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              # The quota is for each client on each pod. upstream_stats needs patches/sidecar.yaml.
              # The 503 lets callers retry on another pod and eject this one; see callers.yaml.
              value: |
                {
                  "exempt_paths": ["/healthz", "/readyz", "/grpc.health.v1.Health/Check"],
                  "client": {"key": [{"jwt_claim": "sub"}, {"peer_identity": true}], "rate": 100, "burst": 200},
                  "adapt": {"upstream_stats": {"admin_cluster": "prometheus_stats"}},
                  "response": {"capacity": {"status": 503, "headers": {"x-envoy-ratelimited": ""}}}
                }
  # Last before the router: after JWT authentication, CORS and Istio's own metrics.
  - applyTo: HTTP_FILTER
    match:
      context: SIDECAR_INBOUND
      listener:
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
            subFilter:
              name: envoy.filters.http.router
    patch:
      operation: INSERT_BEFORE
      value:
        name: tidegate-sidecar
        config_discovery:
          config_source: {ads: {}, initial_fetch_timeout: 0s}
          # Allows all traffic on a new pod that cannot load the module. Without it, Envoy answers 500.
          default_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
          type_urls:
          - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          # The agent sends an allow-all RBAC filter when it cannot fetch the module.
          - type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
