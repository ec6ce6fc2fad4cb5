//! Under a control plane, a mistake in the config never stops traffic and never goes unseen.

use super::remaining;
use tidegate_lab::Upstream;
use tidegate_tests::istio::{Istio, Proxy, Workload, edited, envoy_gateway, shipped};
use tidegate_tests::{Plugin, Result, Setup, json, nobody, until};

async fn gauge_reads(proxy: &Proxy, limiter: &str, wanted: u64) -> Result<()> {
    let name = format!("wasmcustom.tidegate.limiter.{limiter}.config_refused");
    until(&name, async || proxy.envoy.stat(&name).await, |value| *value == Some(wanted)).await?;
    Ok(())
}

async fn serves_without_limits(proxy: &Proxy, limiter: &str, cause: &str) -> Result<()> {
    let reply = proxy.get_as("ann", "/").await?;
    assert_eq!((reply.status(), remaining(&reply)), (200, None), "{limiter}");
    assert!(proxy.logged("config refused").await?.contains(cause));
    gauge_reads(proxy, limiter, 1).await?;
    let faults = format!("wasmcustom.tidegate.limiter.{limiter}.fault.config_refused.faults");
    let first = proxy.envoy.stat(&faults).await?;
    until("more faults", async || proxy.envoy.stat(&faults).await, |count| *count > first).await?;
    Ok(())
}

#[tokio::test]
async fn a_new_pod_serves_without_limits() -> Result<()> {
    let upstream = Upstream::instant()?;
    let typo = |file: &str| edited(&shipped(&format!("istio/{file}.yaml")), "burst", "brust");
    let marker = "    - {name: TIDEGATE_ON_BAD_CONFIG, value: serve}\n";
    let broken_json = edited(&shipped("istio/envoyfilter-gateway.yaml"), "\"client\":", "client");
    let no_secret = shipped("fleet/istio.yaml").split_once("---\n").unwrap().1.to_owned();
    let cases = [
        (Workload::Sidecar, edited(&typo("wasmplugin-sidecar"), marker, ""), "inbound", "brust"),
        (Workload::Waypoint, typo("trafficextension-waypoint"), "waypoint", "brust"),
        (Workload::Gateway, broken_json, "gateway", "line"),
        (Workload::Gateway, no_secret, "gateway", "TIDEGATE_SECRET"),
    ];
    for (workload, manifest, limiter, cause) in cases {
        let proxy = Istio::new(workload).apply(&manifest)?.start(upstream.address()).await?;
        serves_without_limits(&proxy, limiter, cause).await?;
    }
    Ok(())
}

#[tokio::test]
async fn so_does_a_new_proxy_of_envoy_gateway() -> Result<()> {
    let upstream = Upstream::instant()?;
    let policy = edited(&shipped("envoy-gateway/policy.yaml"), "burst", "brust");
    let proxy = envoy_gateway::start_with(upstream.address(), &policy).await?;
    serves_without_limits(&proxy, "gateway", "brust").await?;
    assert!(proxy.metrics().await?.contains("tidegate_config_refused{limiter=\"gateway\"} 1"));
    Ok(())
}

#[tokio::test]
async fn a_running_pod_keeps_its_limits_and_reports_until_the_config_is_mended() -> Result<()> {
    let upstream = Upstream::instant()?;
    let slow = edited(&shipped("istio/wasmplugin-sidecar.yaml"), "rate: 100", "rate: 1/day");
    let mut istio = Istio::new(Workload::Sidecar).apply(&slow)?;
    let proxy = istio.start(upstream.address()).await?;
    proxy.logged("is running config").await?;
    let mut left = (0..200).rev();
    for (from, to) in [("burst", "brust"), ("name: inbound", "nmae: inbound")] {
        for (manifest, refused) in [(edited(&slow, from, to), 1), (slow.clone(), 0)] {
            istio = istio.apply(&manifest)?;
            istio.update(&proxy)?;
            gauge_reads(&proxy, "inbound", refused).await?;
            assert_eq!(remaining(&proxy.get_as("ann", "/").await?), left.next());
        }
    }
    Ok(())
}

/// The new VM has never seen the last good config, so Envoy must keep the old one.
#[tokio::test]
async fn so_does_one_whose_update_also_brings_a_new_vm() -> Result<()> {
    let upstream = Upstream::instant()?;
    let slow = edited(&shipped("istio/wasmplugin-sidecar.yaml"), "rate: 100", "rate: 1/day");
    let istio = Istio::new(Workload::Sidecar).apply(&slow)?;
    let proxy = istio.start(upstream.address()).await?;
    proxy.logged("is running config").await?;
    let new_vm = edited(&slow, "    env:\n", "    env:\n    - {name: REVISION, value: two}\n");
    istio.apply(&edited(&new_vm, "burst", "brust"))?.update(&proxy)?;
    proxy.logged("tidegate inbound: the config was refused").await?;
    for left in (190..200).rev() {
        assert_eq!(remaining(&proxy.get_as("ann", "/").await?), Some(left));
    }
    Ok(())
}

#[tokio::test]
async fn the_variable_overrules_the_default_either_way() -> Result<()> {
    let misspelt = || Plugin::tidegate(json!({"client": {"brust": 1}})).name("api");
    let plain = |plugin: Plugin| {
        Setup::viewed_by(Plugin::tidegate(json!({"role": "status"})).vm_id("view"))
            .map(|setup| setup.chain("api", [plugin.filter()]).start())
    };
    let error = plain(misspelt())?.await.err().expect("plain Envoy started");
    assert!(format!("{error:#}").contains("client.brust"));
    let proxy = plain(misspelt().env("TIDEGATE_ON_BAD_CONFIG", "serve"))?.await?;
    assert_eq!(proxy.limiter("api").await?.code(&nobody()).await?, 200);

    let manifest = edited(&shipped("istio/wasmplugin-sidecar.yaml"), "burst", "brust");
    let strict = Istio::new(Workload::Sidecar).apply(&edited(&manifest, ": serve", ": refuse"))?;
    let pod = strict.start(proxy.upstream.address()).await?;
    assert_eq!(pod.get_as("ann", "/").await?.status(), 500);
    Ok(())
}
