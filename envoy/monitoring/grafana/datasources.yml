apiVersion: 1
datasources:
- name: Prometheus
  type: prometheus
  access: proxy
  # Prometheus shares Envoy's network namespace.
  url: http://envoy:9090
  isDefault: true
  jsonData: {timeInterval: 5s}
