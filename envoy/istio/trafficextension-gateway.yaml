# wasmplugin-gateway.yaml as a TrafficExtension, for Istio 1.30 or later. Apply only one of the two.
apiVersion: extensions.istio.io/v1alpha1
kind: TrafficExtension
metadata:
  name: tidegate-gateway
spec:
  selector:
    matchLabels:
      istio: ingressgateway
  # After authentication and authorization, so that claims are verified.
  phase: STATS
  wasm:
    url: oci://REGISTRY/tidegate:0.2.0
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
        # For each client on each gateway pod.
        rate: 50
        burst: 100
        # Shared by every request that has no token.
        anonymous: {rate: 200}
      response:
        # Istio's CORS filter runs after every plugin, so it never sees a rejected request.
        quota: &readable_in_browsers
          headers:
            access-control-allow-origin: "*"
            access-control-expose-headers: retry-after, ratelimit, ratelimit-policy
        capacity: *readable_in_browsers
