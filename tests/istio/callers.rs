use anyhow::Result;
use serde_json::json;
use tidegate_lab::config::MAIN;
use tidegate_lab::{Client, Upstream, get, jwt};
use tidegate_tests::istio::{Istio, Proxy, Workload, caller_path, callers, edited, shipped};
use tidegate_tests::{nobody, script};

const REQUESTS: usize = 100;
const PLAIN: &str = "text/plain";
const GRPC: &str = "application/grpc";

/// A sidecar with no room at all.
async fn sick_pod(plugin: &str, app: &Upstream) -> Result<Proxy> {
    let full = "pluginConfig:\n    ceiling: {rate: 1/day}\n    adapt: {policy: 'off'}";
    let sick = Istio::new(Workload::Sidecar).apply(&edited(plugin, "pluginConfig:", full))?;
    sick.start(app.address()).await
}

/// How many requests fail when the pod `sick` stands beside `healthy` others.
async fn failures(sick: &Proxy, healthy: usize, rules: &str, content_type: &str) -> Result<usize> {
    let healthy = (0..healthy).map(|_| Upstream::instant()).collect::<Result<Vec<_>>>()?;
    let mut pods = vec![sick.envoy.address(MAIN)];
    pods.extend(healthy.iter().map(Upstream::address));

    let balancer = callers(1, &pods, rules).await?;
    let (client, token) =
        (Client::new(balancer.address(MAIN)), jwt::bearer(&json!({"sub": "ann"})));
    let mut failures = 0;
    for _ in 0..REQUESTS {
        let headers = [("authorization", token.as_str()), ("content-type", content_type)];
        let reply = client.send(get(&caller_path(0), &headers)).await?;
        failures += usize::from(reply.status() != 200 || reply.header("grpc-status").is_some());
    }
    Ok(failures)
}

#[tokio::test]
async fn callers_get_past_a_pod_that_sheds_only_with_the_shipped_reply() -> Result<()> {
    let (plugin, rules) = (shipped("istio/wasmplugin-sidecar.yaml"), shipped("istio/callers.yaml"));
    let app = Upstream::instant()?;
    let sick = sick_pod(&plugin, &app).await?;
    assert_eq!(failures(&sick, 4, &rules, PLAIN).await?, 0);
    assert_eq!(failures(&sick, 4, "", GRPC).await?, 0, "Istio's default retries cover gRPC");
    for (from, to) in [("status: 503", "status: 429"), ("{x-envoy-ratelimited: \"\"}", "{}")] {
        let sick = sick_pod(&edited(&plugin, from, to), &app).await?;
        assert!(failures(&sick, 4, &rules, PLAIN).await? > 0, "{to}");
    }
    Ok(())
}

#[tokio::test]
async fn without_retries_the_pod_is_ejected_from_a_service_of_any_size() -> Result<()> {
    let (app, rules) = (Upstream::instant()?, shipped("istio/callers.yaml"));
    let rules = edited(&rules, "attempts: 2", "attempts: 0");
    let sick = sick_pod(&shipped("istio/wasmplugin-sidecar.yaml"), &app).await?;
    for (healthy, content_type) in [(1, PLAIN), (3, PLAIN), (3, GRPC)] {
        let failed = failures(&sick, healthy, &rules, content_type).await?;
        assert!((5..=12).contains(&failed), "{failed} failed beside {healthy}, as {content_type}");
    }
    Ok(())
}

#[tokio::test]
async fn the_apps_own_503_never_makes_a_post_run_twice() -> Result<()> {
    let app = Upstream::instant()?;
    let balancer = callers(1, &[app.address()], &shipped("istio/callers.yaml")).await?;
    let failing = nobody().to(&caller_path(0)).with(script::STATUS, "503");
    for (method, retries) in [("POST", 0), ("PATCH", 0), ("GET", 2)] {
        Client::new(balancer.address(MAIN)).send(failing.clone().method(method).request()).await?;
        let counted = balancer.stat("cluster.caller0.upstream_rq_retry").await?;
        assert_eq!(counted, Some(retries), "{method}");
    }
    Ok(())
}
