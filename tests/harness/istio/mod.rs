//! Does to the shipped manifests what a control plane would, and runs the result in a real Envoy.
//! tests/istio/README.md names the source that each step follows.

mod callers;
pub mod envoy_gateway;
mod mesh;
mod proxy;
mod waypoint;

pub use callers::{caller_path, callers};
pub use mesh::{Istio, Workload};
pub use proxy::{Proxy, STATUS};

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;
use tidegate_lab::config::Plugin;
use tidegate_lab::repository_path;

/// The text of a file under `envoy/`, with the mounted module replaced by the built one.
pub fn shipped(name: &str) -> String {
    let text = std::fs::read_to_string(repository_path("envoy").join(name)).expect(name);
    text.replace("/etc/tidegate/tidegate.wasm", &Plugin::module_path().to_string_lossy())
}

/// `text` with one change, which must apply.
pub fn edited(text: &str, from: &str, to: &str) -> String {
    assert!(text.contains(from), "no {from:?} in:\n{text}");
    text.replacen(from, to, 1)
}

pub fn documents(text: &str) -> Result<Vec<Value>> {
    let documents = serde_yaml_ng::Deserializer::from_str(text).map(Value::deserialize);
    Ok(documents.collect::<Result<_, _>>()?)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_else(|| panic!("{string} is not a string"))
}
