//! Configs are written for the wasm build. This turns them into the same for the native one.

use super::{HTTP_OPTIONS, Plugin, http_filter, typed};
use crate::repository_path;
use serde_json::{Value, json};
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    Wasm,
    Native,
}

impl Build {
    /// `$TIDEGATE_BUILD`, which is `wasm` unless set to `native`.
    pub fn chosen() -> Self {
        match std::env::var("TIDEGATE_BUILD").as_deref() {
            Ok("native") => Self::Native,
            Ok("wasm" | "") | Err(_) => Self::Wasm,
            Ok(other) => panic!("TIDEGATE_BUILD is {other}, and not wasm or native"),
        }
    }

    /// The library that `make library` builds.
    pub fn library_path() -> PathBuf {
        repository_path("dist/libtidegate.so")
    }

    /// The native build's filter, with exactly this text as its config.
    pub fn native_filter(name: &str, text: &str) -> Value {
        let config = json!({
            "dynamic_module_config": {"name": "tidegate"},
            "filter_name": name,
            "filter_config": typed("google.protobuf.StringValue", json!({"value": text})),
        });
        http_filter("dynamic_modules", "DynamicModuleFilter", config)
    }

    pub(super) fn adapt_bootstrap(self, bootstrap: &mut Value) -> Vec<(String, String)> {
        let mut variables = self.adapt(bootstrap);
        if self == Self::Native {
            let folder = repository_path("dist").display().to_string();
            variables.push(("ENVOY_DYNAMIC_MODULES_SEARCH_PATH".into(), folder));
            if let Some(Value::Array(services)) = bootstrap.get_mut("bootstrap_extensions") {
                services.retain(|service| !is_tidegate(&service["typed_config"]["config"]));
            }
        }
        variables
    }

    /// Replaces each of Tidegate's filters in `config`. Returns the variables that their VMs had,
    /// which Envoy itself now needs.
    pub fn adapt(self, config: &mut Value) -> Vec<(String, String)> {
        let plugin = &config["typed_config"]["config"];
        if self == Self::Wasm {
            return Vec::new();
        }
        if config["cluster_type"]["name"] == "envoy.clusters.redis" {
            // Envoy hashes a wasm module's calls on this unasked.
            let options = json!({
                "hash_policy": [{"header": {"header_name": ":authority"}}],
                "explicit_http_config": {"http_protocol_options": {}},
            });
            config["typed_extension_protocol_options"][HTTP_OPTIONS] = typed(HTTP_OPTIONS, options);
            return Vec::new();
        }
        if config["name"] != "envoy.filters.http.wasm" || !is_tidegate(plugin) {
            return match config {
                Value::Array(items) => items.iter_mut().flat_map(|it| self.adapt(it)).collect(),
                Value::Object(map) => map.values_mut().flat_map(|it| self.adapt(it)).collect(),
                _ => Vec::new(),
            };
        }
        let variables = plugin["vm_config"]["environment_variables"]["key_values"].clone();
        // The nearest that the native build has. Tests of what verifying adds are for wasm alone.
        let text = plugin["configuration"]["value"].as_str().unwrap_or_default();
        let text = text.replace(r#""jwt_claim""#, r#""unverified_jwt_claim""#);
        *config = Self::native_filter(plugin["name"].as_str().unwrap_or_default(), &text);
        let variables = variables.as_object().into_iter().flatten();
        variables.map(|(name, value)| (name.clone(), value.as_str().unwrap_or("").into())).collect()
    }
}

fn is_tidegate(plugin: &Value) -> bool {
    plugin["vm_config"]["code"]["local"]["filename"] == json!(Plugin::module_path())
}
