# Tidegate on every route of the Gateway `eg`. Set REGISTRY; see docs/envoy-gateway.md.
# A route with an EnvoyExtensionPolicy of its own loses this one unless it merges, as in route-policies.yaml.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: tidegate
  namespace: default
spec:
  targetRefs:
  - {group: gateway.networking.k8s.io, kind: Gateway, name: eg}
  wasm:
  - name: gateway
    code:
      type: Image
      image:
        url: REGISTRY/tidegate:0.2.0
    failOpen: true
    # List the same variables in every Tidegate plugin: some Envoys give all of them those of the first.
    env:
      hostKeys: [TIDEGATE_SECRET, TIDEGATE_REDIS_USERNAME, TIDEGATE_REDIS_PASSWORD, TIDEGATE_ADMIN_TOKEN]
    config:
      exempt_paths: [/healthz, /readyz, /grpc.health.v1.Health/Check]
      client:
        key:
        # Envoy Gateway files verified claims under the provider's name.
        - {jwt_claim: sub, metadata_key: my-issuer}
        # For each client on each proxy pod.
        rate: 50
        burst: 100
        # Shared by every request that has no token.
        anonymous: {rate: 200}
