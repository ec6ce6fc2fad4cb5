# Three replicas on localhost:10001 to 10003, with one quota and one ceiling between them:
#
#   docker compose --profile fleet up fleet-1 fleet-2 fleet-3
#
# Valkey has a network of its own, so that one replica can be cut off from it alone.

x-replica: &replica
  build: {context: ../.., target: envoy}
  profiles: [fleet]
  depends_on: [valkey, fleet-upstream]
  networks: [default, store]
  volumes: ["./envoy.yaml:/etc/envoy/envoy.yaml:ro"]
  environment:
    TIDEGATE_SECRET: ${TIDEGATE_SECRET:-for-this-demo-only}

services:
  fleet-1: {<<: *replica, ports: ["127.0.0.1:10001:10000"]}
  fleet-2: {<<: *replica, ports: ["127.0.0.1:10002:10000"]}
  fleet-3: {<<: *replica, ports: ["127.0.0.1:10003:10000"]}

  fleet-upstream:
    build: {context: ../.., target: upstream}
    profiles: [fleet]
    command: [lab, upstream, --listen, "0.0.0.0:8080"]

  valkey:
    image: valkey/valkey:9.1.0
    profiles: [fleet]
    networks: [store]
    command: [valkey-server, --save, "", --maxmemory, 256mb, --protected-mode, "no"]

networks:
  store: {internal: true}
