# One replica of a fleet: every copy shares its quotas and its ceiling through a Redis or Valkey Cluster.
# Set TIDEGATE_SECRET, the same for all, TIDEGATE_REDIS_PASSWORD (empty if there is none), and the
# addresses under `clusters`. Only the cluster `redis` differs from envoy.yaml. See docs/fleet.md.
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
    # Envoy learns which primary has each slot, and the module picks the slot of its keys.
    cluster_type:
      name: envoy.clusters.redis
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.clusters.redis.v3.RedisClusterConfig
        # Syncs fail for up to this long after the keys have moved to another node.
        cluster_refresh_rate: 1s
        cluster_refresh_timeout: 1s
    lb_policy: CLUSTER_PROVIDED
    # Without this, Envoy does not start while Redis is down.
    wait_for_warm_on_init: false
    # How Envoy logs in to ask for the slots. The module logs in for itself.
    typed_extension_protocol_options:
      envoy.filters.network.redis_proxy:
        "@type": type.googleapis.com/envoy.extensions.filters.network.redis_proxy.v3.RedisProtocolOptions
        auth_password: {environment_variable: TIDEGATE_REDIS_PASSWORD}
        # For an ACL user, add:
        # auth_username: {environment_variable: TIDEGATE_REDIS_USERNAME}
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
      # Any nodes of the cluster. Name several, or one name that resolves to several.
      - lb_endpoints:
        - endpoint:
            address:
              socket_address: {address: valkey, port_value: 6379}
