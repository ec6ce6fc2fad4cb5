//! `envoy/envoy.yaml`, the config users copy, moved to free loopback ports.

use crate::config::{ADMIN_CLUSTER, Bootstrap, Build, Plugin, socket_address};
use crate::{Envoy, Server, repository_path};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::net::SocketAddr;

/// The listener that serves the status view. Traffic goes to [`crate::config::MAIN`].
pub const STATUS: &str = "status";

const MODULE: &str = "dist/tidegate.wasm";

pub struct Shipped(Value);

impl Shipped {
    pub async fn start(upstream: SocketAddr, with_tidegate: bool) -> Result<Envoy> {
        let shipped = Self::read()?;
        let shipped = if with_tidegate { shipped } else { shipped.without_tidegate() };
        shipped.in_front_of(upstream).start().await
    }

    pub fn read() -> Result<Self> {
        Self::read_from(match Build::chosen() {
            Build::Wasm => "envoy/envoy.yaml",
            Build::Native => "envoy/native/envoy.yaml",
        })
    }

    pub fn read_from(file: &str) -> Result<Self> {
        let path = repository_path(file);
        let text = std::fs::read_to_string(&path)
            .with_context(|| format!("reading {}", path.display()))?;
        let text = text.replace(MODULE, &json!(Plugin::module_path()).to_string());
        Ok(Self(serde_yaml_ng::from_str(&text).with_context(|| format!("reading {file}"))?))
    }

    /// The same proxy with no limiter, to show what the limiter prevents.
    fn without_tidegate(mut self) -> Self {
        self.0["bootstrap_extensions"] = json!([]);
        for listener in self.resources("listeners") {
            let filters =
                &mut listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"];
            if let Value::Array(filters) = filters {
                filters.retain(|filter| !filter.to_string().contains("tidegate"));
            }
        }
        self
    }

    pub fn in_front_of(mut self, upstream: SocketAddr) -> Bootstrap {
        for listener in self.resources("listeners") {
            listener["address"] = socket_address(Server::ANY_LOOPBACK_PORT);
            listener["enable_reuse_port"] = json!(false);
        }
        // `Bootstrap` adds the admin cluster back once it has a port for admin.
        self.resources("clusters").retain(|cluster| cluster["name"] != ADMIN_CLUSTER);
        for cluster in self.resources("clusters") {
            cluster["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]["address"] =
                socket_address(upstream);
        }
        Bootstrap::default().with(self.0).admin_cluster()
    }

    fn resources(&mut self, kind: &str) -> &mut Vec<Value> {
        self.0["static_resources"][kind]
            .as_array_mut()
            .expect("envoy.yaml has static listeners and clusters")
    }
}
