# How callers treat a pod whose Tidegate is shedding. Merge it into the service's own rules, if it has any.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: my-app
spec:
  host: my-app
  trafficPolicy:
    loadBalancer:
      # Outlier detection would otherwise make Istio keep each caller to its own zone.
      # Remove this if you route by locality on purpose, or set the Service's trafficDistribution.
      localityLbSetting: {enabled: false}
    outlierDetection:
      consecutive5xxErrors: 5
      baseEjectionTime: 10s
      # Envoy ejects a pod only if that stays within this share, so less does nothing for two pods.
      maxEjectionPercent: 50
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata:
  name: my-app
spec:
  hosts: [my-app]
  http:
  # A 503 may also come from the app, after it has acted, so only methods that can be repeated retry it.
  - match:
    - method: {regex: GET|HEAD|OPTIONS|PUT|DELETE}
    route:
    - destination: {host: my-app}
    retries:
      attempts: 2
      retryOn: connect-failure,refused-stream,unavailable,cancelled,503
  # Istio's default retries, which cover a gRPC call that was shed.
  - route:
    - destination: {host: my-app}
