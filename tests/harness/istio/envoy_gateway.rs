//! Envoy Gateway's part: its filter order, names and bootstrap merge.

use super::proxy::{Proxy, cors_route, on_a_free_port};
use super::{documents, shipped, text};
use anyhow::{Result, ensure};
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::process::Command;
use tidegate_lab::config::{Listener, MAIN, Plugin, cluster, http_filter, merge, typed};
use tidegate_lab::hyper::{Response, body::Bytes};
use tidegate_lab::{Server, jwt};

pub const CLUSTER: &str = "httproute/default/my-app/rule/0";
const MODULE_CLUSTER: &str = "wasm_cluster";

/// A proxy with everything in `envoy/envoy-gateway/` applied.
pub async fn start(upstream: SocketAddr) -> Result<Proxy> {
    start_with(upstream, &shipped("envoy-gateway/policy.yaml")).await
}

pub async fn start_with(upstream: SocketAddr, policy: &str) -> Result<Proxy> {
    let read = |name: &str| {
        anyhow::Ok(documents(&shipped(&format!("envoy-gateway/{name}.yaml")))?.remove(0))
    };
    let (policy, security, settings) =
        (documents(policy)?.remove(0), read("jwt")?, read("envoy-proxy")?);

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
    let (module_server, code) = serve_module()?;
    let environment = json!({"host_env_keys": wasm["env"]["hostKeys"]});
    let plugin = Plugin::tidegate(wasm["config"].clone())
        .name(text(&wasm["name"]))
        .vm_id(&id)
        .with(json!({"vm_config": {"code": null}}))
        .with(json!({"vm_config": {"code": code, "environment_variables": environment}}));

    // The filter is off until a route turns it on.
    let filter = merge(plugin.filter(), json!({"name": name, "disabled": true}));
    let on = typed("envoy.config.route.v3.FilterConfig", json!({"config": {}}));
    let route = merge(cors_route(CLUSTER), json!({"typed_per_filter_config": {name: on}}));
    let provider = text(&security["spec"]["jwt"]["providers"][0]["name"]);
    let filters = [http_filter("cors", "Cors", json!({})), jwt::filter(provider), filter];
    let listener: Value = Listener::new(MAIN).filters(filters).route(route).into();

    let mut additions = documents(text(&settings["spec"]["bootstrap"]["value"]))?.remove(0);
    let status = &mut additions["static_resources"]["listeners"][0];
    *status = on_a_free_port(status.take());
    let clusters = [cluster(CLUSTER, upstream), cluster(MODULE_CLUSTER, module_server.address())];
    let own = json!({"static_resources": {"listeners": [listener], "clusters": clusters}});
    Proxy::start(merge(own, additions), Vec::new(), Vec::new(), tempfile::tempdir()?).await
}

/// Envoy Gateway pulls the image itself, and each proxy fetches the module from it over HTTP.
fn serve_module() -> Result<(Server, Value)> {
    let module = Bytes::from(std::fs::read(Plugin::module_path())?);
    let sum = Command::new("sha256sum").arg(Plugin::module_path()).output()?.stdout;
    let server = Server::start(Server::ANY_LOOPBACK_PORT, move |_| {
        let body = Full::new(module.clone()).map_err(Into::into).boxed_unsync();
        async move { Ok(Response::new(body)) }
    })?;
    let uri = format!("http://{}/tidegate.wasm", server.address());
    let source = json!({"uri": uri, "cluster": MODULE_CLUSTER, "timeout": "30s"});
    Ok((server, json!({"remote": {"http_uri": source, "sha256": str::from_utf8(&sum[..64])?}})))
}
