# docker compose up                     Envoy with Tidegate on localhost:10000, and the modelled upstream
# docker compose run --rm k6            load it with the noisy-neighbour script
# docker compose run --rm k6 spike.js   or with another from load/
#
# The other services join Envoy's network namespace, as sidecars would. That lets envoy/envoy.yaml
# run unchanged, with admin and the status view on loopback.
name: tidegate
include: [envoy/monitoring/compose.yml, envoy/fleet/compose.yml]

services:
  envoy:
    build: {context: ., target: envoy}
    ports: ["127.0.0.1:10000:10000"]
    volumes: ["./envoy/envoy.yaml:/etc/envoy/envoy.yaml:ro"]
    healthcheck:
      # Healthy once a request gets through to the upstream. The image has bash, but no curl.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/10000 && printf 'GET /healthz HTTP/1.1\\r\\nhost: localhost\\r\\n\\r\\n' >&3 && head -n1 <&3 | grep -q ' 200 '"]
      interval: 2s
      timeout: 5s
      retries: 30

  upstream:
    build: {context: ., target: upstream}
    network_mode: service:envoy
    depends_on:
      envoy: {condition: service_started, restart: true}

  k6:
    image: grafana/k6:1.2.3
    profiles: [load]
    network_mode: service:envoy
    depends_on:
      envoy: {condition: service_healthy}
      upstream: {condition: service_started}
    volumes: ["./load:/load:ro"]
    working_dir: /load
    entrypoint: [k6, run, --no-usage-report]
    command: [noisy-neighbour.js]
