# Policies for one route that keep the Gateway's JWT keys and Tidegate. Without `mergeType`, a route's
# policy replaces the Gateway's. The CORS and Lua settings stand for your own; see docs/envoy-gateway.md.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
metadata:
  name: my-app
  namespace: default
spec:
  targetRefs:
  - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: my-app}
  # Envoy Gateway 1.8 or later.
  mergeType: StrategicMerge
  cors:
    allowOrigins: ["https://app.example.com"]
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: my-app
  namespace: default
spec:
  targetRefs:
  - {group: gateway.networking.k8s.io, kind: HTTPRoute, name: my-app}
  # Envoy Gateway 1.9 or later.
  mergeType: StrategicMerge
  lua:
  - type: Inline
    inline: |
      function envoy_on_response(handle)
        handle:headers():add("x-served-by", "my-app")
      end
