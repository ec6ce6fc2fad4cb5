use super::{http_filter, merge, typed};
use crate::repository_path;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};

/// A proxy-wasm plugin that fails open. Its name and `vm_id` start as `tidegate`.
#[derive(Clone)]
pub struct Plugin(Value);

impl Plugin {
    /// `$TIDEGATE_WASM`, or else the module that `make module` builds.
    pub fn module_path() -> PathBuf {
        std::env::var_os("TIDEGATE_WASM")
            .map_or_else(|| repository_path("dist/tidegate.wasm"), PathBuf::from)
    }

    pub fn tidegate(config: Value) -> Self {
        Self::from_text(&config.to_string())
    }

    /// Tidegate with exactly this text as its config, valid or not.
    pub fn from_text(config: &str) -> Self {
        Self(json!({
            "name": "tidegate",
            "failure_policy": "FAIL_OPEN",
            "configuration": typed("google.protobuf.StringValue", json!({"value": config})),
            "vm_config": {"vm_id": "tidegate", "runtime": "envoy.wasm.runtime.v8"},
        }))
        .module(&Self::module_path())
    }

    pub fn controller() -> Self {
        Self::tidegate(json!({"role": "controller"})).name("tidegate_controller")
    }

    pub fn name(self, name: &str) -> Self {
        self.with(json!({"name": name}))
    }

    pub fn vm_id(self, vm_id: &str) -> Self {
        self.with(json!({"vm_config": {"vm_id": vm_id}}))
    }

    pub fn module(self, path: &Path) -> Self {
        self.with(json!({"vm_config": {"code": {"local": {"filename": path}}}}))
    }

    /// Sets an environment variable inside the VM.
    pub fn env(self, name: &str, value: &str) -> Self {
        self.with(json!({"vm_config": {"environment_variables": {"key_values": {name: value}}}}))
    }

    /// [`merge`]s `patch` into Envoy's `PluginConfig`.
    pub fn with(self, patch: Value) -> Self {
        Self(merge(self.0, patch))
    }

    /// As an HTTP filter.
    pub fn filter(self) -> Value {
        http_filter("wasm", "Wasm", json!({"config": self.0}))
    }

    /// As a singleton bootstrap service.
    pub fn service(self) -> Value {
        let service = json!({"singleton": true, "config": self.0});
        json!({"name": "envoy.bootstrap.wasm", "typed_config": typed("envoy.extensions.wasm.v3.WasmService", service)})
    }
}
