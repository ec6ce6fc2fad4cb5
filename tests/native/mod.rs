//! What is the native build's alone. `make test-native` runs these with `TIDEGATE_BUILD=native`.

mod shipped;

use std::process::Command;
use tidegate_lab::{PANIC, repository_path};
use tidegate_tests::xds::{Channel, LIVE, Xds};
use tidegate_tests::*;

fn native(name: &str, config: Value) -> Value {
    Build::native_filter(name, &config.to_string())
}

#[tokio::test]
async fn a_panic_lets_the_request_pass_and_is_counted() -> Result<()> {
    let panicking = |name, config| {
        let library = repository_path("target/debug/examples/libpanicking.so");
        let mut filter = native(name, config);
        filter["typed_config"]["dynamic_module_config"] =
            json!({"module": {"local": {"filename": library}}});
        filter
    };
    let queueing = merge(pinned("6/min", 1), json!({"queue": {"max_wait": "30s"}}));
    let mut proxy = Setup::new()?
        .chain("api", [panicking("api", restless())])
        .chain("queue", [panicking("queue", queueing)])
        .start()
        .await?;
    proxy.may_trap = true;
    let [api, queue] = proxy.limiters(["api", "queue"]).await?;
    assert_eq!(api.spend(&by("ann")).await?, 3);
    for _ in 0..5 {
        assert_eq!(api.code(&by("ann").with("x-panic", "request")).await?, 200);
    }
    api.reports("panic", "tests/fixtures/panicking.rs").await?;
    api.reaches("fault.panic.faults", |count| count == 5).await?;
    assert_eq!(api.code(&by("ann")).await?, 429, "the panics reset the limiter");
    assert!(!proxy.envoy.log().contains("hunter2"), "the panic's message is in the log");

    // Ticks, the controllers and the report of the fault all panic, while a request waits.
    assert_eq!(queue.code(&nobody()).await?, 200);
    let waiting = queue.begin(1, &nobody());
    pause(0.3).await;
    assert_eq!(api.code(&by("ann").with("x-panic", "everything")).await?, 200);
    assert_eq!(waiting.join_all().await, [200]);
    assert_eq!(queue.metric("rule.default.decision.admitted.reason.queued.requests").await?, 0);
    until("limiting", async || api.code(&by("ann")).await, |code| *code == 429).await?;
    assert!(!proxy.lines(PANIC).is_empty());
    api.adapts().await
}

#[tokio::test]
async fn a_source_that_could_never_have_a_value_is_refused() -> Result<()> {
    let claim = json!({"jwt_claim": "sub"});
    let nested = json!({"metadata": ["envoy.filters.http.ext_authz", "user", "id"]});
    let limit = json!({"name": "org", "key": [{"all": [{"header": KEY}, claim]}], "rate": 1});
    for (config, way_round) in [
        (json!({"client": {"key": [claim]}}), "claim_to_headers"),
        (keyed(json!({"rules": [{"name": "a", "key": [claim], "rate": 1}]})), "claim_to_headers"),
        (
            keyed(json!({"plans": {"from": [claim], "terms": {"a": {"rate": 1}}}})),
            "claim_to_headers",
        ),
        (json!({"limits": [limit]}), "claim_to_headers"),
        (json!({"client": {"key": [nested]}}), "one key under it"),
    ] {
        let started = Setup::new()?.chain("api", [native("api", config)]).start().await;
        let error = format!("{:#}", started.err().unwrap());
        assert!(error.contains(way_round), "{error}");
    }
    Ok(())
}

#[test]
fn an_older_envoy_is_told_what_it_needs() -> Result<()> {
    let listener: Value = Listener::new("api").filters([native("api", json!({}))]).into();
    let output = Command::new(std::env::var("OLD_ENVOY")?)
        .args(["--mode", "validate", "--config-yaml"])
        .arg(json!({"static_resources": {"listeners": [listener]}}).to_string())
        .env("ENVOY_DYNAMIC_MODULES_SEARCH_PATH", repository_path("dist"))
        .output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{log}");
    assert!(log.contains("needs Envoy 1.39 or later"), "{log}");
    Ok(())
}

/// Envoy ties a module and its metrics to a config, and here the only config is replaced.
#[tokio::test]
async fn counters_outlive_the_config_that_published_them() -> Result<()> {
    let plugin = |burst| Plugin::tidegate(allowing(burst));
    let (setup, xds) = Xds::attach(Setup::unviewed()?, Channel::Ecds, plugin(3))?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter(LIVE).await?;
    assert_eq!(limiter.spend(&by("ann")).await?, 3);
    for burst in 4..8 {
        limiter.counts("default", "admitted", "ok", (burst - 1).into()).await?;
        assert!(xds.push(&proxy, plugin(burst)).await?);
        assert_eq!(limiter.spend(&by("ann")).await?, 1);
    }
    limiter.counts("default", "admitted", "ok", 7).await
}

#[tokio::test]
async fn told_to_serve_it_keeps_the_last_good_config() -> Result<()> {
    let plugin = |config| Plugin::tidegate(config).env("TIDEGATE_ON_BAD_CONFIG", "serve");
    let (setup, xds) = Xds::attach(Setup::new()?, Channel::Ecds, plugin(allowing(3)))?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter(LIVE).await?;
    assert!(xds.push(&proxy, plugin(json!({"ceiling": 5}))).await?);
    limiter.reaches("config_refused", |refused| refused == 1).await?;
    assert_eq!(limiter.spend(&by("ann")).await?, 3);
    assert!(xds.push(&proxy, plugin(allowing(4))).await?);
    limiter.reaches("config_refused", |refused| refused == 0).await.map(drop)
}
