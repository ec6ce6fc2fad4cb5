//! The controller service, metric labels and the status view.

use super::{istio, tidegate};
use anyhow::Result;
use serde_json::Value;
use tidegate_lab::upstream::script;
use tidegate_lab::{Upstream, eventually};
use tidegate_tests::fleet::{Kind, SECRET, Store};
use tidegate_tests::istio::{Proxy, STATUS, Workload, documents, edited, envoy_gateway, shipped};

/// Sends traffic until the status view of the one limiter satisfies `ready`.
async fn view_shows(proxy: &Proxy, what: &str, ready: impl Fn(&Value) -> bool) -> Result<()> {
    eventually(what, async || {
        proxy.get_as("ann", "/").await.ok()?;
        ready(&proxy.status().await.ok()?["limiters"][0]).then_some(())
    })
    .await
}

async fn is_observable(proxy: &Proxy, limiter: &str, cluster: &str, run_by: &str) -> Result<()> {
    view_shows(proxy, "the client and its upstream", |view| {
        view["controller"]["run_by"] == run_by
            && view["heaviest"][0]["key"] == "ann"
            && view["upstreams"][0]["cluster"] == cluster
    })
    .await?;
    let table = tidegate(&["status", &proxy.envoy.address(STATUS).to_string()])?;
    assert!(table.contains(&format!("Limiter {limiter}")) && table.contains(cluster), "{table}");

    let metrics = proxy.metrics().await?;
    let limiter = format!("limiter=\"{limiter}\"");
    for parts in [
        ["tidegate_requests{", "rule=\"default\"", "decision=\"", "reason=\""].as_slice(),
        &["tidegate_ceiling{", &format!("upstream=\"{cluster}\"")],
    ] {
        let is_it =
            |line: &str| line.contains(&limiter) && parts.iter().all(|part| line.contains(part));
        assert!(metrics.lines().any(is_it), "no {parts:?} in:\n{metrics}");
    }
    assert!(!metrics.contains("tidegate_limiter_"), "a label is left in a name:\n{metrics}");
    Ok(())
}

#[tokio::test]
async fn a_sidecar_runs_the_service_and_reads_istios_stats() -> Result<()> {
    reads_istios_stats(Workload::Sidecar).await?;
    reads_istios_stats(Workload::Passthrough).await
}

async fn reads_istios_stats(workload: Workload) -> Result<()> {
    let upstream = Upstream::instant()?;
    let files = ["envoyfilter-sidecar", "status", "controller", "patches/sidecar"];
    let proxy = istio(workload, &files)?.start(upstream.address()).await?;
    is_observable(&proxy, "inbound", workload.cluster(), "service").await?;
    // Health checks are never sampled, so only Envoy's own stats can tell of these failures.
    eventually("errors in the status view", async || {
        for _ in 0..20 {
            proxy.get("/healthz", &[(script::STATUS, "503")]).await.ok()?;
        }
        let view = proxy.status().await.ok()?;
        let signals = &view["limiters"][0]["upstreams"][0]["signals"];
        assert!(signals["saturation"].is_null(), "Istio's breaker limits mean nothing");
        (signals["error_rate"].as_f64()? > 0.5).then_some(())
    })
    .await
}

#[tokio::test]
async fn without_the_patch_a_filter_controls_and_the_log_names_the_matcher() -> Result<()> {
    let upstream = Upstream::instant()?;
    let proxy = istio(Workload::Sidecar, &["envoyfilter-sidecar", "status"])?
        .start(upstream.address())
        .await?;
    view_shows(&proxy, "the hint", |view| {
        view["controller"]["run_by"] == "filter" && proxy.envoy.log().contains("proxyStatsMatcher")
    })
    .await?;
    assert!(proxy.metrics().await?.contains("tidegate_limiter_inbound_rule_default_decision_"));
    Ok(())
}

#[tokio::test]
async fn a_wasm_plugin_shares_the_service_and_the_view() -> Result<()> {
    let upstream = Upstream::instant()?;
    let files = ["wasmplugin-gateway", "status", "controller"];
    let proxy = istio(Workload::Gateway, &files)?.start(upstream.address()).await?;
    is_observable(&proxy, "gateway", Workload::Gateway.cluster(), "service").await
}

#[tokio::test]
async fn envoy_gateway_has_labels_and_the_view() -> Result<()> {
    let upstream = Upstream::instant()?;
    let proxy = envoy_gateway::start(upstream.address()).await?;
    is_observable(&proxy, "gateway", envoy_gateway::CLUSTER, "filter").await
}

#[tokio::test]
async fn istio_1_30_does_not_rename_a_limiter() -> Result<()> {
    let upstream = Upstream::instant()?;
    let unnamed = edited(&shipped("istio/wasmplugin-sidecar.yaml"), "    name: inbound\n", "");
    let istio = istio(Workload::Sidecar, &["status"])?.at_1_30().apply(&unnamed)?;
    let proxy = istio.start(upstream.address()).await?;
    view_shows(&proxy, "the old name", |view| view["name"] == "default.tidegate-sidecar").await
}

/// Envoy 1.36 gives the filter the environment of the controller, which it loads first.
#[tokio::test]
async fn a_fleet_syncs_beside_the_controller_and_the_view() -> Result<()> {
    let upstream = Upstream::instant()?;
    let store = Store::start_with(Kind::Valkey, &["--requirepass", "correct-horse"]).await?;
    let manifests = edited(
        &shipped("fleet/istio.yaml"),
        "valkey.tidegate.svc.cluster.local, port_value: 6379",
        &format!("127.0.0.1, port_value: {}", store.address().port()),
    );
    let proxy = istio(Workload::Gateway, &["controller", "status"])?
        .apply(&manifests)?
        .with_env("TIDEGATE_SECRET", SECRET)
        .with_env("TIDEGATE_REDIS_PASSWORD", "correct-horse")
        .start(upstream.address())
        .await?;
    view_shows(&proxy, "a sync by the service", |view| {
        view["controller"]["run_by"] == "service" && view["fleet"]["connected"] == true
    })
    .await
}

#[test]
fn the_patches_mount_what_the_controller_loads() -> Result<()> {
    let controller =
        std::fs::read_to_string(tidegate_lab::repository_path("envoy/istio/controller.yaml"))?;
    let name = &documents(&controller)?[0]["metadata"]["name"];
    let template = |file| anyhow::Ok(documents(&shipped(file))?[0]["spec"]["template"].take());
    let loads_from = |mount: &Value| {
        controller.contains(&format!("\"{}/tidegate.wasm\"", mount["mountPath"].as_str().unwrap()))
    };

    let annotations = &template("istio/patches/sidecar.yaml")?["metadata"]["annotations"];
    let json = |key: &str| serde_json::from_str::<Value>(annotations[key].as_str().unwrap());
    assert_eq!(&annotations["sidecar.istio.io/bootstrapOverride"], name);
    assert!(json("sidecar.istio.io/userVolume")?["tidegate-module"]["configMap"].is_object());
    assert!(loads_from(&json("sidecar.istio.io/userVolumeMount")?["tidegate-module"]));

    let pod = &template("istio/patches/gateway.yaml")?["spec"];
    assert_eq!(&pod["volumes"][0]["configMap"]["name"], name);
    assert!(loads_from(&pod["containers"][0]["volumeMounts"][1]));
    Ok(())
}
