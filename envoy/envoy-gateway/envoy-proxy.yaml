# Optional: metric labels, and the status view on 127.0.0.1:15902. See docs/envoy-gateway.md.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: tidegate
  namespace: default
spec:
  provider:
    type: Kubernetes
    kubernetes:
      envoyDeployment:
        pod:
          volumes:
          - {name: tidegate-module, configMap: {name: tidegate-module}}
        container:
          volumeMounts:
          - {name: tidegate-module, mountPath: /etc/tidegate, readOnly: true}
  bootstrap:
    type: Merge
    value: |
      static_resources:
        listeners:
        - name: tidegate_status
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
                - name: envoy.filters.http.wasm
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                    config:
                      name: tidegate_status
                      failure_policy: FAIL_OPEN
                      vm_config:
                        # The id that Envoy Gateway gives the filter: the policy's namespace and name, and its place in `wasm`.
                        vm_id: envoyextensionpolicy/default/tidegate/wasm/0
                        runtime: envoy.wasm.runtime.v8
                        code:
                          local: {filename: /etc/tidegate/tidegate.wasm}
                        environment_variables:
                          host_env_keys: [TIDEGATE_SECRET, TIDEGATE_REDIS_USERNAME, TIDEGATE_REDIS_PASSWORD, TIDEGATE_ADMIN_TOKEN]
                      configuration:
                        "@type": type.googleapis.com/google.protobuf.StringValue
                        value: '{"role": "status"}'
                - name: envoy.filters.http.router
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
      stats_config:
        stats_tags:
        - {tag_name: limiter, regex: '^wasmcustom\.tidegate\.(limiter\.([^.]+)\.)'}
        - {tag_name: rule, regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.(rule\.([^.]+)\.)'}
        - {tag_name: decision, regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.rule\.[^.]+\.(decision\.([^.]+)\.)'}
        - {tag_name: reason, regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.rule\.[^.]+\.decision\.[^.]+\.(reason\.([^.]+)\.)'}
        - {tag_name: basis, regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.rule\.[^.]+\.(basis\.([^.]+)\.)'}
        - {tag_name: upstream, regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.(upstream\.(.+)\.)[^.]+$'}
        - {tag_name: fault, regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.(fault\.([^.]+)\.)'}
