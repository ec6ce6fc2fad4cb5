# One replica of a fleet: every copy shares its quotas and its ceiling through Valkey or Redis.
# Set TIDEGATE_SECRET, the same for all, and the two addresses under `clusters`. See docs/fleet.md.
#
#   0.0.0.0:10000    traffic
#   127.0.0.1:9901   Envoy's admin interface

admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}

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
          use_remote_address: true
          normalize_path: true
          merge_slashes: true
          route_config:
            virtual_hosts:
            - name: all
              domains: ["*"]
              routes:
              - match: {prefix: /}
                route: {cluster: upstream}
          http_filters:
          - name: envoy.filters.http.wasm
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              config:
                name: api
                failure_policy: FAIL_OPEN
                vm_config:
                  vm_id: tidegate
                  runtime: envoy.wasm.runtime.v8
                  code:
                    local:
                      filename: dist/tidegate.wasm
                  environment_variables:
                    host_env_keys: [TIDEGATE_SECRET, TIDEGATE_REDIS_USERNAME, TIDEGATE_REDIS_PASSWORD, TIDEGATE_ADMIN_TOKEN]
                configuration:
                  "@type": type.googleapis.com/google.protobuf.StringValue
                  # Callers can invent x-client-id. Key on something you verify, such as a JWT claim.
                  value: |
                    {
                      "exempt_paths": ["/healthz"],
                      "client": {"key": [{"header": "x-client-id"}], "rate": 50, "burst": 100},
                      "ceiling": {"scope": "fleet", "rate": 500, "burst": 800, "min": 100, "max": 800},
                      "fleet": {"cluster": "redis", "replicas": 3}
                    }
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
  - name: upstream
    type: STRICT_DNS
    load_assignment:
      cluster_name: upstream
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: fleet-upstream, port_value: 8080}

  - name: redis
    # Logical DNS keeps the last address while the name does not resolve.
    type: LOGICAL_DNS
    dns_lookup_family: V4_PREFERRED
    connect_timeout: 0.5s
    # Sends the body of the module's call, which is RESP, with no HTTP around it.
    upstream_config:
      name: envoy.upstreams.http.tcp
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.tcp.v3.TcpConnectionPoolProto
    load_assignment:
      cluster_name: redis
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: valkey, port_value: 6379}
