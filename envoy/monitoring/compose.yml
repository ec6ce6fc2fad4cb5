# docker compose --profile monitoring up    adds the dashboard, on http://localhost:3000
services:
  # It joins Envoy's network namespace, so that admin stays on loopback.
  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    network_mode: service:envoy
    depends_on:
      envoy: {condition: service_started, restart: true}
    volumes:
    - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
    - ./alerts.yml:/etc/prometheus/alerts.yml:ro

  # Anyone who reaches it may view; there is no login and no admin account.
  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tidegate.json
    volumes:
    - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/tidegate.yml:ro
    - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/tidegate.yml:ro
    - ./dashboard.json:/etc/grafana/dashboards/tidegate.json:ro
