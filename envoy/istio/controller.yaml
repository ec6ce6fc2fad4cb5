# The controller service and the metric labels. Both belong in Envoy's bootstrap, which an
# EnvoyFilter cannot change, so a patch from patches/ has Istio's agent merge this in.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidegate-bootstrap
data:
  custom_bootstrap.json: |
    {
      "bootstrap_extensions": [{
        "name": "envoy.bootstrap.wasm",
        "typed_config": {
          "@type": "type.googleapis.com/envoy.extensions.wasm.v3.WasmService",
          "singleton": true,
          "config": {
            "name": "tidegate_controller",
            "failure_policy": "FAIL_OPEN",
            "vm_config": {
              "runtime": "envoy.wasm.runtime.v8",
              "code": {"local": {"filename": "/etc/tidegate/tidegate.wasm"}},
              "environment_variables": {
                "key_values": {"TIDEGATE_ON_BAD_CONFIG": "serve"},
                "host_env_keys": ["TIDEGATE_SECRET", "TIDEGATE_REDIS_USERNAME", "TIDEGATE_REDIS_PASSWORD", "TIDEGATE_ADMIN_TOKEN"]
              }
            },
            "configuration": {
              "@type": "type.googleapis.com/google.protobuf.StringValue",
              "value": "{\"role\": \"controller\"}"
            }
          }
        }
      }],
      "stats_config": {
        "stats_tags": [
          {"tag_name": "limiter", "regex": "^wasmcustom\\.tidegate\\.(limiter\\.([^.]+)\\.)"},
          {"tag_name": "rule", "regex": "^wasmcustom\\.tidegate\\.limiter\\.[^.]+\\.(rule\\.([^.]+)\\.)"},
          {"tag_name": "decision", "regex": "^wasmcustom\\.tidegate\\.limiter\\.[^.]+\\.rule\\.[^.]+\\.(decision\\.([^.]+)\\.)"},
          {"tag_name": "reason", "regex": "^wasmcustom\\.tidegate\\.limiter\\.[^.]+\\.rule\\.[^.]+\\.decision\\.[^.]+\\.(reason\\.([^.]+)\\.)"},
          {"tag_name": "basis", "regex": "^wasmcustom\\.tidegate\\.limiter\\.[^.]+\\.rule\\.[^.]+\\.(basis\\.([^.]+)\\.)"},
          {"tag_name": "upstream", "regex": "^wasmcustom\\.tidegate\\.limiter\\.[^.]+\\.(upstream\\.(.+)\\.)[^.]+$"},
          {"tag_name": "fault", "regex": "^wasmcustom\\.tidegate\\.limiter\\.[^.]+\\.(fault\\.([^.]+)\\.)"}
        ]
      }
    }
