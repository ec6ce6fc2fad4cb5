# Envoy with Tidegate in front of one upstream. From the repository's root, after `make build`:
#
#   envoy -c envoy/envoy.yaml
#
#   0.0.0.0:10000    traffic, sent on to 127.0.0.1:8080
#   127.0.0.1:9902   Tidegate's status view
#   127.0.0.1:9901   Envoy's admin interface, with metrics at /stats/prometheus

admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}

# The controller moves the ceiling. It takes its settings from the filter.
bootstrap_extensions:
- name: envoy.bootstrap.wasm
  typed_config:
    "@type": type.googleapis.com/envoy.extensions.wasm.v3.WasmService
    singleton: true
    config:
      name: tidegate_controller
      failure_policy: FAIL_OPEN
      # One vm_id for every role: that is how they share data.
      vm_config: &tidegate_vm
        vm_id: tidegate
        runtime: envoy.wasm.runtime.v8
        code:
          local:
            filename: dist/tidegate.wasm
        environment_variables:
          host_env_keys: [TIDEGATE_SECRET, TIDEGATE_REDIS_USERNAME, TIDEGATE_REDIS_PASSWORD, TIDEGATE_ADMIN_TOKEN]
      configuration:
        "@type": type.googleapis.com/google.protobuf.StringValue
        value: '{"role": "controller"}'

static_resources:
  listeners:
  - name: main
    address:
      socket_address: {address: 0.0.0.0, port_value: 10000}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: main
          # The client is the connection's peer. Behind a load balancer, set xff_num_trusted_hops.
          use_remote_address: true
          # Tidegate and the upstream should agree on which path was asked for.
          normalize_path: true
          merge_slashes: true
          access_log:
          # The details say why a request was rejected. Queries and keys can be secrets, and are left out.
          - name: envoy.access_loggers.stdout
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                text_format_source:
                  inline_string: "%START_TIME% %REQ(:METHOD)% %PATH(NQ)% %RESPONSE_CODE% %RESPONSE_CODE_DETAILS% %DURATION%ms\n"
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes:
              - match: {prefix: /}
                route: {cluster: upstream}
              typed_per_filter_config:
                envoy.filters.http.cors:
                  "@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy
                  # Replace this with the origins of your own pages.
                  allow_origin_string_match:
                  - safe_regex: {regex: 'https?://(localhost|127\.0\.0\.1)(:\d+)?'}
                  allow_methods: GET, POST, PUT, PATCH, DELETE
                  allow_headers: x-client-id, content-type
                  expose_headers: retry-after, ratelimit, ratelimit-policy
          http_filters:
          # Ahead of Tidegate, so that preflights are answered first and a browser may read a 429.
          - name: envoy.filters.http.cors
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.cors.v3.Cors
          - name: envoy.filters.http.wasm
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: api
                failure_policy: FAIL_OPEN
                vm_config: *tidegate_vm
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  # Callers can invent x-client-id. Key on something you verify, such as a JWT claim.
                  value: |
                    {
                      "exempt_paths": ["/healthz"],
                      "client": {"key": [{"header": "x-client-id"}], "rate": 50, "burst": 100},
                      "ceiling": {"rate": 500, "burst": 800, "min": 100, "max": 800},
                      "adapt": {
                        "latency_p95": "300ms",
                        "error_rate": 0.01,
                        "upstream_stats": {"admin_cluster": "envoy_admin"}
                      }
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  # Reading the status view needs no token: keep it on loopback.
  - name: status
    address:
      socket_address: {address: 127.0.0.1, port_value: 9902}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: status
          route_config: {}
          http_filters:
          - name: envoy.filters.http.wasm
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: tidegate_status
                failure_policy: FAIL_OPEN
                vm_config: *tidegate_vm
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  value: '{"role": "status"}'
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
  - name: upstream
    load_assignment:
      cluster_name: upstream
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: 127.0.0.1, port_value: 8080}

  # The controller reads the upstream's stats through this.
  - name: envoy_admin
    load_assignment:
      cluster_name: envoy_admin
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: 127.0.0.1, port_value: 9901}

# Turns the parts of Tidegate's metric names into labels.
stats_config:
  stats_tags:
  - tag_name: limiter
    regex: '^wasmcustom\.tidegate\.(limiter\.([^.]+)\.)'
  - tag_name: rule
    regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.(rule\.([^.]+)\.)'
  - tag_name: decision
    regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.rule\.[^.]+\.(decision\.([^.]+)\.)'
  - tag_name: reason
    regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.rule\.[^.]+\.decision\.[^.]+\.(reason\.([^.]+)\.)'
  - tag_name: basis
    regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.rule\.[^.]+\.(basis\.([^.]+)\.)'
  - tag_name: upstream
    regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.(upstream\.(.+)\.)[^.]+$'
  - tag_name: fault
    regex: '^wasmcustom\.tidegate\.limiter\.[^.]+\.(fault\.([^.]+)\.)'
