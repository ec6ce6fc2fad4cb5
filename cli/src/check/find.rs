//! Finds plugin configs: bare, or inside Envoy configs and Kubernetes manifests.

use super::text::{Fault, Place, Text, without_position};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::path::Path;
use std::rc::Rc;
use tidegate::config::ConfigError;
use tidegate::request::digest::SECRET_VARIABLE;

/// Top-level fields of the files that embed a config. Tidegate has none of these names.
const WRAPPER_FIELDS: &[&str] = &[
    "apiVersion",
    "kind",
    "spec",
    "admin",
    "node",
    "static_resources",
    "staticResources",
    "dynamic_resources",
    "dynamicResources",
    "bootstrap_extensions",
    "resources",
    "configs",
];

pub struct Found {
    /// What the module would be given.
    pub json: Result<String, Fault>,
    /// None for a config that stands alone.
    pub plugin: Option<Plugin>,
    root: Place,
    /// The JSON as written, when it was not converted from YAML.
    written: Option<Rc<Text>>,
}

/// How the proxy is told to run the module.
pub struct Plugin {
    pub is_ours: bool,
    /// A dynamic module, which fails open by itself and has all of Envoy's environment.
    pub is_native: bool,
    pub has_secret: bool,
    pub fails_open: bool,
    pub runs_before_jwt: bool,
    pub in_istio: bool,
    /// The name that a limiter has unless its config gives one.
    pub name: String,
    /// The same for plugins that share data and that one request passes in turn.
    pub chain: Option<String>,
    line: Option<usize>,
}

impl Found {
    fn written(text: Rc<Text>) -> Self {
        Self { json: Ok(text.text.clone()), plugin: None, root: text.root(0), written: Some(text) }
    }

    fn converted(root: Place, config: &Value) -> Self {
        let json = Ok(if config.is_null() { String::new() } else { config.to_string() });
        Self { json, plugin: None, root, written: None }
    }

    fn unreadable(root: Place, message: &str) -> Self {
        let json = Err(Fault::new(root.line(), message));
        Self { json, plugin: None, root, written: None }
    }

    pub fn line(&self) -> Option<usize> {
        self.plugin.as_ref()?.line
    }

    pub fn line_of_field(&self, path: &str) -> Option<usize> {
        self.root.field(path).line().or(self.line())
    }

    pub fn line_of(&self, error: &ConfigError) -> Option<usize> {
        match (&self.written, without_position(&error.message).1) {
            (Some(text), Some(line)) => text.file_line(line),
            _ => self.line_of_field(&error.path),
        }
    }
}

/// Every wasm plugin's config, in the file's order. Never empty.
pub fn configs(text: Rc<Text>, path: &Path) -> Result<Vec<Found>, Fault> {
    let is_json = match path.extension().and_then(|end| end.to_str()) {
        Some("json") => true,
        Some("yaml" | "yml") => false,
        _ => text.looks_like_json(),
    };
    let documents = if is_json { vec![text.json()?] } else { text.yaml()? };
    let mut found = Vec::new();
    for (index, document) in documents.iter().enumerate() {
        let before = found.len();
        search(document, document, text.root(index), &mut found)?;
        let wraps = WRAPPER_FIELDS.iter().any(|f| document.get(f).is_some());
        if found.len() == before && !wraps && !document.is_null() {
            found.push(if is_json {
                Found::written(text.clone())
            } else {
                Found::converted(text.root(index), document)
            });
        }
    }
    if found.is_empty() {
        return Err(Fault::new(None, "holds no Tidegate config and no wasm plugin"));
    }
    // The user says that one is here. If none is named so, it may be any of them.
    if !found.iter().flat_map(|f| &f.plugin).any(|p| p.is_ours) {
        (found.iter_mut().flat_map(|f| &mut f.plugin)).for_each(|p| p.is_ours = true);
    }
    found.sort_by_key(Found::line);
    Ok(found)
}

fn search(value: &Value, document: &Value, at: Place, found: &mut Vec<Found>) -> Result<(), Fault> {
    if let Some(plugin) = plugin(value, document, &at) {
        found.push(plugin);
        return Ok(());
    }
    match value {
        Value::Object(fields) => (fields.iter())
            // kubectl keeps a stale copy of the whole manifest in an annotation.
            .filter(|(name, _)| *name != "metadata")
            .try_for_each(|(name, field)| search(field, document, at.field(name), found)),
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
            let document = if item.get("kind").is_some() { item } else { document };
            search(item, document, at.item(index), found)
        }),
        // A whole Envoy config as a string, as in a ConfigMap.
        Value::String(text)
            if text.contains("envoy.extensions.")
                && (text.contains(".wasm.v3.") || text.contains(".dynamic_modules.v3."))
                && text.contains(':') =>
        {
            let text = at.open(text);
            (text.yaml()?.iter().enumerate())
                .try_for_each(|(index, inner)| search(inner, inner, text.root(index), found))
        }
        _ => Ok(()),
    }
}

/// `value`'s config, if it is the settings of one wasm plugin.
fn plugin(value: &Value, document: &Value, at: &Place) -> Option<Found> {
    let has = |field: &str| value.get(field).is_some();
    let in_istio = matches!(document["kind"].as_str(), Some("WasmPlugin" | "TrafficExtension"));
    let (field, own_manifest) = if has("pluginConfig") || in_istio && has("url") {
        ("pluginConfig", document)
    } else if has("vm_config") || has("vmConfig") {
        ("configuration", &Value::Null)
    } else if has("dynamic_module_config") {
        ("filter_config", &Value::Null)
    } else if has("dynamicModuleConfig") {
        ("filterConfig", &Value::Null)
    } else if value["code"]["type"].is_string() || at.item_of("dynamicModule").is_some() {
        ("config", &Value::Null)
    } else {
        return None;
    };
    let is_native = field.starts_with("filter") || at.item_of("dynamicModule").is_some();
    let config = match field {
        "configuration" | "filter_config" | "filterConfig" => {
            protobuf_any(&value[field], at.field(field))
        }
        _ => Found::converted(at.field(field), &value[field]),
    };
    let mut settings = value.clone();
    settings.as_object_mut()?.remove(field);
    let mentions = format!("{settings}{}", own_manifest["metadata"]["name"]);
    let any_is = |fields: &[&str], wanted: Value| fields.iter().any(|f| value[f] == wanted);
    let plugin = Plugin {
        is_ours: mentions.to_lowercase().contains("tidegate"),
        is_native,
        has_secret: is_native || mentions.contains(SECRET_VARIABLE),
        fails_open: is_native
            || any_is(&["fail_open", "failOpen"], true.into())
            || any_is(&["failure_policy", "failurePolicy", "failStrategy"], "FAIL_OPEN".into()),
        runs_before_jwt: own_manifest["spec"]["phase"] == "AUTHN",
        in_istio,
        name: match in_istio {
            true => format!(
                "{}.{}",
                text_of(&document["metadata"]["namespace"]),
                text_of(&document["metadata"]["name"])
            ),
            false if is_native => {
                text_of(value.get("filter_name").unwrap_or(&value["filterName"])).into()
            }
            false => text_of(&value["name"]).into(),
        },
        chain: chain(value, document, at, in_istio),
        line: at.field(field).line(),
    };
    Some(Found { plugin: Some(plugin), ..config })
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn chain(plugin: &Value, document: &Value, at: &Place, in_istio: bool) -> Option<String> {
    let spec = &document["spec"];
    if in_istio {
        let reach = ["selector", "targetRef", "targetRefs", "match"].map(|field| &spec[field]);
        return Some(json!([document["metadata"]["namespace"], reach]).to_string());
    }
    let vm = plugin.get("vm_config").unwrap_or(&plugin["vmConfig"]);
    let vm_id = text_of(vm.get("vm_id").unwrap_or(&vm["vmId"]));
    let list = ["http_filters", "httpFilters", "wasm", "dynamicModule"]
        .iter()
        .find_map(|name| at.item_of(name));
    if let Some((list, _)) = list {
        return Some(format!("{list} {vm_id}"));
    }
    let (list, index) = at.item_of("configPatches")?;
    Some(format!("{list} {vm_id} {}", spec["configPatches"][index]["match"]["context"]))
}

/// Envoy's `configuration`, which names its own type.
fn protobuf_any(any: &Value, at: Place) -> Found {
    let kind = any["@type"].as_str().and_then(|url| url.rsplit('/').next());
    let (value, inside) = (&any["value"], at.field("value"));
    match (kind, value) {
        _ if any.is_null() => Found::converted(at, any),
        (Some("google.protobuf.StringValue"), Value::String(text)) => {
            Found::written(inside.open(text))
        }
        (Some("google.protobuf.BytesValue"), Value::String(text)) => {
            match BASE64_STANDARD.decode(text.trim()) {
                Ok(bytes) => Found::written(inside.open(&String::from_utf8_lossy(&bytes))),
                Err(error) => Found::unreadable(inside, &format!("not valid base64: {error}")),
            }
        }
        // Envoy hands any other type, Struct included, to the module as binary protobuf.
        _ => Found::unreadable(
            at,
            "configuration: needs \"@type\": type.googleapis.com/google.protobuf.StringValue, \
             and the JSON as a string in `value: |`",
        ),
    }
}
