# Tidegate on an ambient waypoint. Set the waypoint's name and REGISTRY; see docs/istio.md.
apiVersion: extensions.istio.io/v1alpha1
kind: WasmPlugin
metadata:
  name: tidegate-waypoint
spec:
  targetRefs:
  - group: gateway.networking.k8s.io
    kind: Gateway
    name: waypoint
  url: oci://REGISTRY/tidegate:0.1.0
  # After authentication and authorization, so that claims are verified.
  phase: STATS
  failStrategy: FAIL_OPEN
  pluginConfig:
    name: waypoint
    exempt_paths: [/healthz, /readyz, /grpc.health.v1.Health/Check]
    client:
      # A waypoint ends mTLS before its HTTP filters run, so peer_identity finds nothing here.
      key:
      - jwt_claim: sub
      # For each client on each waypoint pod.
      rate: 100
      burst: 200
      # Shared by every request that has no token.
      anonymous: {rate: 1000}
