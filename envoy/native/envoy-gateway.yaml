# Tidegate's native build on every route of the Gateway `eg`. Set REGISTRY; see docs/native.md.
# Name this EnvoyProxy in the Gateway's infrastructure.parametersRef.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata:
  name: tidegate
  namespace: default
spec:
  provider:
    type: Kubernetes
    kubernetes:
      envoyDeployment:
        pod:
          volumes:
          # An image volume needs Kubernetes 1.35. Before that, add the library to Envoy's own image.
          - {name: tidegate, image: {reference: "REGISTRY/tidegate-native:0.2.0"}}
        container:
          volumeMounts:
          - {name: tidegate, mountPath: /etc/tidegate, readOnly: true}
          # Add TIDEGATE_SECRET, TIDEGATE_ADMIN_TOKEN and Redis's login here, from a Secret.
          env:
          # Without this a mistake in the policy leaves each new pod with no listener.
          - {name: TIDEGATE_ON_BAD_CONFIG, value: serve}
  dynamicModules:
  - name: tidegate
    source: {type: Local, local: {path: /etc/tidegate/libtidegate.so}}
  bootstrap:
    type: Merge
    value: |
      layered_runtime:
        layers:
        # Gives the metrics the names that the dashboard and the alerts use.
        - name: tidegate
          static_layer:
            envoy.reloadable_features.dynamic_modules_strip_custom_stat_prefix: true
      static_resources:
        listeners:
        - name: tidegate_status
          # Reading the view needs no token: keep it on loopback, and use kubectl port-forward.
          address:
            socket_address: {address: 127.0.0.1, port_value: 15902}
          filter_chains:
          - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: tidegate_status
                route_config: {}
                http_filters:
                - name: envoy.filters.http.dynamic_modules
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
                    dynamic_module_config:
                      module: {local: {filename: /etc/tidegate/libtidegate.so}}
                    filter_name: tidegate
                    filter_config:
                      "@type": type.googleapis.com/google.protobuf.StringValue
                      value: '{"role": "status"}'
                - name: envoy.filters.http.router
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
---
# Copies the verified `sub` to a header. A Gateway has one SecurityPolicy: merge this into yours.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
metadata:
  name: tidegate-jwt
  namespace: default
spec:
  targetRefs:
  - {group: gateway.networking.k8s.io, kind: Gateway, name: eg}
  jwt:
    optional: true
    providers:
    - name: my-issuer
      issuer: https://issuer.example.com
      remoteJWKS:
        uri: https://issuer.example.com/.well-known/jwks.json
      claimToHeaders:
      - {claim: sub, header: x-jwt-sub}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: tidegate
  namespace: default
spec:
  targetRefs:
  - {group: gateway.networking.k8s.io, kind: Gateway, name: eg}
  dynamicModule:
  - name: tidegate
    filterName: tidegate
    config:
      name: gateway
      exempt_paths: [/healthz, /readyz, /grpc.health.v1.Health/Check]
      client:
        key:
        - {header: x-jwt-sub, show: true}
        # For each client on each proxy pod.
        rate: 50
        burst: 100
        # Shared by every request that has no token.
        anonymous: {rate: 200}
