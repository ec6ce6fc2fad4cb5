# wasmplugin-sidecar.yaml as a TrafficExtension, for Istio 1.30 or later. Apply only one of the two.
apiVersion: extensions.istio.io/v1alpha1
kind: TrafficExtension
metadata:
  name: tidegate-sidecar
spec:
  selector:
    matchLabels:
      app: my-app
  # Inbound only: without this the pod's own calls are limited too.
  match:
  - mode: SERVER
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
      name: inbound
      exempt_paths: [/healthz, /readyz, /grpc.health.v1.Health/Check]
      client:
        # Never the address: a sidecar takes it from X-Forwarded-For, which callers can forge.
        key:
        - jwt_claim: sub
        - peer_identity: true
        # For each client on each pod.
        rate: 100
        burst: 200
      response:
        # Lets callers retry on another pod and eject this one; see callers.yaml.
        capacity:
          status: 503
          headers: {x-envoy-ratelimited: ""}
