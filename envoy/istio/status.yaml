# The status view on 127.0.0.1:15902 of a sidecar or gateway. Set the labels and REGISTRY.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tidegate-status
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
        name: tidegate-status
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: tidegate_status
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
              value: '{"role": "status"}'
  - applyTo: LISTENER
    patch:
      operation: ADD
      value:
        name: tidegate_status
        # Reading the view needs no token: keep it on loopback, and use kubectl port-forward.
        address:
          socket_address: {address: 127.0.0.1, port_value: 15902}
        filter_chains:
        - filters:
          - name: envoy.filters.network.http_connection_manager
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              stat_prefix: tidegate_status
              route_config: {}
              http_filters:
              - name: tidegate-status
                config_discovery:
                  config_source: {ads: {}, initial_fetch_timeout: 0s}
                  type_urls:
                  - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                  # The agent sends an allow-all RBAC filter when it cannot fetch the module.
                  - type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
              - name: envoy.filters.http.router
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
