# Verifies the tokens that `jwt_claim` reads. Give it the same selector or targetRefs as Tidegate.
apiVersion: security.istio.io/v1
kind: RequestAuthentication
metadata:
  name: tidegate
spec:
  selector:
    matchLabels:
      app: my-app
  jwtRules:
  - issuer: https://issuer.example.com
    jwksUri: https://issuer.example.com/.well-known/jwks.json
    # Istio removes the token otherwise, and the next hop could not verify it.
    forwardOriginalToken: true
