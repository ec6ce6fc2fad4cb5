# The images of docker-compose.yml. micromamba supplies the same Rust and binaryen as `make build` uses.
FROM buildpack-deps:bookworm AS source
COPY --from=mambaorg/micromamba:2.3.2 /bin/micromamba /usr/local/bin/
WORKDIR /src
COPY scripts/tool scripts/
RUN scripts/tool rust binaryen
COPY . .

FROM source AS build-module
RUN make module

FROM source AS build-lab
RUN make lab

FROM debian:bookworm-slim AS upstream
COPY --from=build-lab /src/target/release/lab /usr/local/bin/
USER nobody
CMD ["lab", "upstream"]

FROM envoyproxy/envoy:v1.40.2 AS envoy
# envoy.yaml names the module by a relative path.
WORKDIR /etc/envoy
COPY --from=build-module /src/dist/tidegate.wasm dist/
COPY envoy/envoy.yaml .
CMD ["envoy", "-c", "/etc/envoy/envoy.yaml", "--concurrency", "2"]
