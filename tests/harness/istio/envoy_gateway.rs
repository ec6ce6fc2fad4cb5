//! Envoy Gateway's part: its filter order, names and bootstrap merge.

use super::proxy::{Proxy, cors_route, on_a_free_port};
use super::{documents, shipped, text};
use anyhow::{Result, ensure};
use serde_json::json;
use std::net::SocketAddr;
use tidegate_lab::config::{Listener, MAIN, Plugin, cluster, http_filter, merge, typed};
use tidegate_lab::jwt;

pub const CLUSTER: &str = "httproute/default/my-app/rule/0";

/// A proxy with everything in `envoy/envoy-gateway/` applied.
pub async fn start(upstream: SocketAddr) -> Result<Proxy> {
    let read = |name: &str| {
        anyhow::Ok(documents(&shipped(&format!("envoy-gateway/{name}.yaml")))?.remove(0))
    };
    let (policy, security, settings) = (read("policy")?, read("jwt")?, read("envoy-proxy")?);

    let (wasm, metadata) = (&policy["spec"]["wasm"][0], &policy["metadata"]);
    let image = concat!("REGISTRY/tidegate:", env!("CARGO_PKG_VERSION"));
    ensure!(wasm["code"]["image"]["url"] == image, "the image is not {image}");
    ensure!(wasm["failOpen"] == true, "the policy does not fail open");
    let id = format!(
        "envoyextensionpolicy/{}/{}/wasm/0",
        text(&metadata["namespace"]),
        text(&metadata["name"])
    );
    let name = format!("envoy.filters.http.wasm/{id}");
    let plugin = Plugin::tidegate(wasm["config"].clone()).name(text(&wasm["name"])).vm_id(&id);

    // The filter is off until a route turns it on.
    let filter = merge(plugin.filter(), json!({"name": name, "disabled": true}));
    let on = typed("envoy.config.route.v3.FilterConfig", json!({"config": {}}));
    let route = merge(cors_route(CLUSTER), json!({"typed_per_filter_config": {name: on}}));
    let provider = text(&security["spec"]["jwt"]["providers"][0]["name"]);
    let filters = [http_filter("cors", "Cors", json!({})), jwt::filter(provider), filter];
    let listener: serde_json::Value = Listener::new(MAIN).filters(filters).route(route).into();

    let mut additions = documents(text(&settings["spec"]["bootstrap"]["value"]))?.remove(0);
    let status = &mut additions["static_resources"]["listeners"][0];
    *status = on_a_free_port(status.take());
    let own = json!({"static_resources": {"listeners": [listener], "clusters": [cluster(CLUSTER, upstream)]}});
    Proxy::start(merge(own, additions), Vec::new(), tempfile::tempdir()?).await
}
