# Verifies the tokens that `jwt_claim` reads. A Gateway has one SecurityPolicy: merge this into yours.
# A route with a SecurityPolicy of its own loses this one unless it merges, as in route-policies.yaml.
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
