# Loads controller.yaml into a gateway. Gateways ignore the sidecar annotations, so this does by hand what they do.
# kubectl -n istio-system patch deployment istio-ingressgateway --patch-file envoy/istio/patches/gateway.yaml
spec:
  template:
    spec:
      containers:
      - name: istio-proxy
        env:
        - name: ISTIO_BOOTSTRAP_OVERRIDE
          value: /etc/istio/custom-bootstrap/custom_bootstrap.json
        volumeMounts:
        - {name: tidegate-bootstrap, mountPath: /etc/istio/custom-bootstrap, readOnly: true}
        - {name: tidegate-module, mountPath: /etc/tidegate, readOnly: true}
      volumes:
      - {name: tidegate-bootstrap, configMap: {name: tidegate-bootstrap}}
      - {name: tidegate-module, configMap: {name: tidegate-module}}
