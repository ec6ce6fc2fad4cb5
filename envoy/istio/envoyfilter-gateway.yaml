# Tidegate on an ingress gateway, applied in its namespace. Set REGISTRY; see docs/istio.md.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tidegate-gateway
spec:
  workloadSelector:
    labels:
      istio: ingressgateway
  configPatches:
  # Istio's agent fetches the module only for a filter delivered this way.
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
        name: tidegate-gateway
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: gateway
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
              # The quota is for each client on each gateway pod. Requests with no token share `anonymous`.
              value: |
                {
                  "exempt_paths": ["/healthz", "/readyz", "/grpc.health.v1.Health/Check"],
                  "client": {"key": [{"jwt_claim": "sub"}], "rate": 50, "burst": 100, "anonymous": {"rate": 200}}
                }
  # Last before the router: after JWT authentication, CORS and Istio's own metrics.
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        filterChain:
          filter:
            name: envoy.filters.network.http_connection_manager
            subFilter:
              name: envoy.filters.http.router
    patch:
      operation: INSERT_BEFORE
      value:
        name: tidegate-gateway
        config_discovery:
          config_source: {ads: {}, initial_fetch_timeout: 0s}
          # Allows all traffic on a new pod that cannot load the module. Without it, Envoy answers 500.
          default_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
          type_urls:
          - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          # The agent sends an allow-all RBAC filter when it cannot fetch the module.
          - type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
