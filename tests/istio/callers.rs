use anyhow::Result;
use serde_json::json;
use tidegate_lab::config::MAIN;
use tidegate_lab::{Client, Upstream, get, jwt};
use tidegate_tests::istio::{Istio, Workload, caller_path, callers, edited, shipped};

const REQUESTS: usize = 100;

/// One pod of five has no room at all. Returns how many requests failed.
async fn failures(plugin: &str, rules: &str) -> Result<usize> {
    let app = Upstream::instant()?;
    let full = "pluginConfig:\n    ceiling: {rate: 1/day}\n    adapt: {policy: 'off'}";
    let sick = Istio::new(Workload::Sidecar).apply(&edited(plugin, "pluginConfig:", full))?;
    let sick = sick.start(app.address()).await?;
    let healthy =
        [Upstream::instant()?, Upstream::instant()?, Upstream::instant()?, Upstream::instant()?];
    let mut pods = vec![sick.envoy.address(MAIN)];
    pods.extend(healthy.iter().map(Upstream::address));

    let balancer = callers(1, &pods, rules).await?;
    let (client, token) =
        (Client::new(balancer.address(MAIN)), jwt::bearer(&json!({"sub": "ann"})));
    let mut failures = 0;
    for _ in 0..REQUESTS {
        let reply = client.send(get(&caller_path(0), &[("authorization", &token)])).await?;
        failures += usize::from(reply.status() != 200);
    }
    Ok(failures)
}

#[tokio::test]
async fn callers_get_past_a_pod_that_sheds_only_with_the_shipped_reply() -> Result<()> {
    let (plugin, rules) = (shipped("istio/wasmplugin-sidecar.yaml"), shipped("istio/callers.yaml"));
    assert_eq!(failures(&plugin, &rules).await?, 0);
    for (from, to) in [("status: 503", "status: 429"), ("{x-envoy-ratelimited: \"\"}", "{}")] {
        assert!(failures(&edited(&plugin, from, to), &rules).await? > 0, "{to}");
    }
    Ok(())
}
