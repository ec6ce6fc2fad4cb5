//! A running proxy, and what tests ask of it.

use crate::Running;
use anyhow::Result;
use derive_more::{Deref, DerefMut};
use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate_lab::config::{MAIN, cluster, merge, socket_address};
use tidegate_lab::{Client, Launch, Port, Reply, Server, get, jwt};

/// The listener that the manifests add for the status view.
pub const STATUS: &str = "tidegate_status";

#[derive(Deref, DerefMut)]
pub struct Proxy {
    #[deref]
    #[deref_mut]
    running: Running,
    /// Holds a file for each filter that is delivered through ECDS.
    pub(crate) extensions: TempDir,
    client: Client,
}

impl Proxy {
    /// Both control planes reach the admin port through a cluster named `prometheus_stats`.
    pub(crate) async fn start(
        bootstrap: Value,
        args: Vec<String>,
        env: Vec<(String, String)>,
        extensions: TempDir,
    ) -> Result<Self> {
        let admin = Port::reserve()?;
        let common = json!({
            "node": {"id": "proxy", "cluster": "proxy"},
            "admin": {"address": socket_address(admin.address())},
            "static_resources": {"clusters": [cluster("prometheus_stats", admin.address())]},
        });
        let config = merge(common, bootstrap).to_string();
        let envoy = Launch { config, admin, workers: 2, args, env }.start().await?;
        let client = Client::new(envoy.address(MAIN));
        Ok(Self { running: Running::new(envoy, STATUS), extensions, client })
    }

    pub async fn get(&self, path: &str, headers: &[(&str, &str)]) -> Result<Reply> {
        self.client.send(get(path, headers)).await
    }

    /// A request with a valid token for `subject`, from a page on another origin.
    pub async fn get_as(&self, subject: &str, path: &str) -> Result<Reply> {
        let token = jwt::bearer(&json!({"sub": subject}));
        self.get(path, &[("authorization", &token), ("origin", "https://app.example.com")]).await
    }
}

/// Moves a shipped listener to a free port, having checked that it was on loopback.
pub(crate) fn on_a_free_port(mut listener: Value) -> Value {
    assert_eq!(listener["address"]["socket_address"]["address"], "127.0.0.1");
    listener["address"] = socket_address(Server::ANY_LOOPBACK_PORT);
    listener["enable_reuse_port"] = json!(false);
    listener
}

/// Lets pages on any origin read responses, as a route's CORS policy would.
pub(crate) fn cors_route(cluster: &str) -> Value {
    let policy = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy",
        "allow_origin_string_match": [{"prefix": "https://"}],
    });
    let route = tidegate_lab::config::route("/", cluster);
    merge(route, json!({"typed_per_filter_config": {"envoy.filters.http.cors": policy}}))
}
