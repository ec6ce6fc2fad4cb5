//! Builds Envoy bootstraps out of JSON values. Whatever has no method here goes in through `with`.

mod build;
mod listener;
mod plugin;

pub use build::Build;
pub use listener::{Listener, direct_route, http_filter, route};
pub use plugin::Plugin;

use crate::{Envoy, Launch, Port};
use anyhow::Result;
use serde_json::{Value, json};
use std::net::SocketAddr;

/// The listener of [`Bootstrap::proxy`].
pub const MAIN: &str = "main";
/// The cluster of [`Bootstrap::proxy`].
pub const UPSTREAM: &str = "upstream";
/// The cluster that reaches Envoy's own admin interface.
pub const ADMIN_CLUSTER: &str = "envoy_admin";
const HTTP_OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";

/// Adds `patch` to `base`: objects merge, arrays append, and anything else replaces.
pub fn merge(mut base: Value, patch: Value) -> Value {
    match (&mut base, patch) {
        (Value::Object(fields), Value::Object(patch)) => {
            for (name, value) in patch {
                let field = fields.entry(name).or_insert(Value::Null);
                *field = merge(field.take(), value);
            }
        }
        (Value::Array(items), Value::Array(patch)) => items.extend(patch),
        (_, patch) => return patch,
    }
    base
}

/// `fields` as a protobuf `Any` of the message `type_name`.
pub fn typed(type_name: &str, fields: Value) -> Value {
    merge(json!({"@type": format!("type.googleapis.com/{type_name}")}), fields)
}

pub fn socket_address(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip().to_string(), "port_value": address.port()}})
}

/// A static HTTP/1.1 cluster with Envoy's default circuit breakers.
pub fn cluster(name: &str, address: SocketAddr) -> Value {
    json!({
        "name": name,
        "connect_timeout": "5s",
        "load_assignment": {
            "cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": socket_address(address)}}]}],
        },
    })
}

/// A static h2c cluster, as gRPC needs.
pub fn http2_cluster(name: &str, address: SocketAddr) -> Value {
    speaking(name, address, json!({"explicit_http_config": {"http2_protocol_options": {}}}))
}

/// A static cluster that speaks to the upstream as each client spoke to Envoy.
pub fn either_protocol_cluster(name: &str, address: SocketAddr) -> Value {
    let both = json!({"http_protocol_options": {}, "http2_protocol_options": {}});
    speaking(name, address, json!({"use_downstream_protocol_config": both}))
}

fn speaking(name: &str, address: SocketAddr, options: Value) -> Value {
    let options = typed(HTTP_OPTIONS, options);
    merge(
        cluster(name, address),
        json!({"typed_extension_protocol_options": {HTTP_OPTIONS: options}}),
    )
}

/// An Envoy yet to be started. It has two workers unless told otherwise.
#[derive(Clone)]
pub struct Bootstrap {
    json: Value,
    build: Build,
    admin_cluster: bool,
    workers: usize,
    args: Vec<String>,
    env: Vec<(String, String)>,
}

impl Default for Bootstrap {
    fn default() -> Self {
        Self {
            json: json!({"node": {"id": "lab", "cluster": "lab"}}),
            build: Build::chosen(),
            admin_cluster: false,
            workers: 2,
            args: Vec::new(),
            env: Vec::new(),
        }
    }
}

impl Bootstrap {
    /// The listener [`MAIN`], which sends everything through `filters` to the cluster [`UPSTREAM`].
    pub fn proxy(upstream: SocketAddr, filters: impl IntoIterator<Item = Value>) -> Self {
        Self::default().listener(Listener::proxy(filters)).cluster(cluster(UPSTREAM, upstream))
    }

    pub fn listener(self, listener: impl Into<Value>) -> Self {
        self.with(json!({"static_resources": {"listeners": [listener.into()]}}))
    }

    pub fn cluster(self, cluster: Value) -> Self {
        self.with(json!({"static_resources": {"clusters": [cluster]}}))
    }

    /// Adds the cluster [`ADMIN_CLUSTER`].
    pub fn admin_cluster(self) -> Self {
        Self { admin_cluster: true, ..self }
    }

    /// Adds Tidegate's controller service.
    pub fn controller(self) -> Self {
        self.service(Plugin::controller())
    }

    pub fn service(self, plugin: Plugin) -> Self {
        self.with(json!({"bootstrap_extensions": [plugin.service()]}))
    }

    /// [`merge`]s `patch` into the bootstrap.
    pub fn with(self, patch: Value) -> Self {
        Self { json: merge(self.json, patch), ..self }
    }

    /// Overrules [`Build::chosen`].
    pub fn build(self, build: Build) -> Self {
        Self { build, ..self }
    }

    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Adds to Envoy's command line.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|arg| arg.to_string()));
        self
    }

    /// Sets a variable for the Envoy process. The module sees only those of [`Plugin::env`].
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    pub async fn start(mut self) -> Result<Envoy> {
        let admin = Port::reserve()?;
        if self.admin_cluster {
            self = self.cluster(cluster(ADMIN_CLUSTER, admin.address()));
        }
        self.env.extend(self.build.adapt_bootstrap(&mut self.json));
        let json = merge(self.json, json!({"admin": {"address": socket_address(admin.address())}}));
        Launch {
            config: json.to_string(),
            admin,
            workers: self.workers,
            args: self.args,
            env: self.env,
        }
        .start()
        .await
    }
}
