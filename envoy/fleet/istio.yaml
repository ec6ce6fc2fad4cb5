# One quota across an ingress gateway's pods, applied in its namespace. Set REGISTRY and Redis's
# address, and give the gateway's container the variables named below; see docs/fleet.md.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tidegate-redis
spec:
  workloadSelector:
    labels:
      istio: ingressgateway
  configPatches:
  # Istio's own cluster for Redis will not do: the module needs one that sends no HTTP.
  - applyTo: CLUSTER
    patch:
      operation: ADD
      value:
        name: tidegate_redis
        type: LOGICAL_DNS
        dns_lookup_family: V4_PREFERRED
        connect_timeout: 0.5s
        upstream_config:
          name: envoy.upstreams.http.tcp
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.tcp.v3.TcpConnectionPoolProto
        load_assignment:
          cluster_name: tidegate_redis
          endpoints:
          - lb_endpoints:
            - endpoint:
                address:
                  socket_address: {address: valkey.tidegate.svc.cluster.local, port_value: 6379}
---
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata:
  name: tidegate-gateway
spec:
  selector:
    matchLabels:
      istio: ingressgateway
  url: oci://REGISTRY/tidegate:0.2.0
  phase: STATS
  failStrategy: FAIL_OPEN
  vmConfig:
    # List the same variables in every Tidegate plugin: some Envoys give all of them those of the first.
    env:
    - {name: TIDEGATE_ON_BAD_CONFIG, value: serve}
    - {name: TIDEGATE_SECRET, valueFrom: HOST}
    - {name: TIDEGATE_REDIS_USERNAME, valueFrom: HOST}
    - {name: TIDEGATE_REDIS_PASSWORD, valueFrom: HOST}
    - {name: TIDEGATE_ADMIN_TOKEN, valueFrom: HOST}
  pluginConfig:
    name: gateway
    exempt_paths: [/healthz, /readyz, /grpc.health.v1.Health/Check]
    client:
      key:
      - jwt_claim: sub
      # For each client, over all the gateway's pods.
      rate: 50
      burst: 100
      anonymous: {rate: 200}
    fleet:
      cluster: tidegate_redis
      replicas: 3
