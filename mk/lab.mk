# The lab's own tests start a real Envoy.
test-core: envoy
