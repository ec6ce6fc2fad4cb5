# Loads controller.yaml into a workload's sidecars, and turns on the stats that upstream_stats reads.
# kubectl patch deployment my-app --patch-file envoy/istio/patches/sidecar.yaml
spec:
  template:
    metadata:
      annotations:
        sidecar.istio.io/bootstrapOverride: tidegate-bootstrap
        sidecar.istio.io/userVolume: '{"tidegate-module": {"configMap": {"name": "tidegate-module"}}}'
        sidecar.istio.io/userVolumeMount: '{"tidegate-module": {"mountPath": "/etc/tidegate", "readOnly": true}}'
        proxy.istio.io/config: |
          proxyStatsMatcher:
            # The second serves ports that no Service names.
            inclusionPrefixes: [cluster.inbound, cluster.InboundPassthroughCluster]
