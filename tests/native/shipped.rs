//! The files in `envoy/native/`, and the package.

use std::process::Command;
use tidegate_lab::config::{Bootstrap, MAIN, socket_address, typed};
use tidegate_lab::shipped::{STATUS, Shipped};
use tidegate_lab::{Client, Envoy, Server, Upstream, jwt, repository_path};
use tidegate_tests::istio::{documents, shipped};
use tidegate_tests::*;

/// Waits until Prometheus would see these names and labels, as it does with the wasm build.
async fn scrapes(envoy: &Envoy, series: &[&str]) -> Result<()> {
    let scrape = async || Ok(envoy.admin("/stats/prometheus?filter=tidegate").await?.text());
    let has = |page: &str, series: &str| page.lines().any(|line| line.starts_with(series));
    until("the metrics", scrape, |page| series.iter().all(|it| has(page, it))).await.map(drop)
}

#[tokio::test]
async fn the_plain_config_limits_and_has_the_usual_metrics() -> Result<()> {
    let upstream = Upstream::instant()?;
    let config = Shipped::read_from("envoy/native/envoy.yaml")?;
    let proxy = Running::new(config.in_front_of(upstream.address()).start().await?, STATUS);
    let limiter = proxy.limiter_on(MAIN, "api").await?;
    let admitted = async || limiter.race(200, |_| by("ann")).await;
    until("a refusal", admitted, |admitted| *admitted < 200).await?;
    let _traffic = limiter.crowd(50.0, |call| call);
    // Only a call to the admin port gives this signal.
    limiter.shows("upstream stats", |seen| seen.signals.saturation.is_some()).await?;
    let series = [
        r#"tidegate_requests{limiter="api",rule="default",decision="rejected",reason="quota"}"#,
        r#"tidegate_ceiling{limiter="api",upstream="upstream"}"#,
        r#"tidegate_faults{limiter="api",fault="panic"} 0"#,
    ];
    scrapes(&proxy.envoy, &series).await
}

/// Does to the manifests what Envoy Gateway's translator would.
#[tokio::test]
async fn under_envoy_gateway_only_a_verified_claim_names_a_client() -> Result<()> {
    let library = Build::library_path().display().to_string();
    let text =
        shipped("native/envoy-gateway.yaml").replace("/etc/tidegate/libtidegate.so", &library);
    assert!(text.contains(&format!("tidegate-native:{}", tidegate::VERSION)));
    let specs: Vec<_> = documents(&text)?.into_iter().map(|mut it| it["spec"].take()).collect();
    let (settings, security, module) = (&specs[0], &specs[1], &specs[2]["dynamicModule"][0]);
    assert_eq!(settings["dynamicModules"][0]["name"], module["name"]);

    let copied = &security["jwt"]["providers"][0]["claimToHeaders"][0];
    let mut verifier = jwt::filter("my-issuer");
    verifier["typed_config"]["providers"]["lab"]["claim_to_headers"] =
        json!([{"claim_name": copied["claim"], "header_name": copied["header"]}]);
    let config = merge(module["config"].clone(), json!({"client": {"rate": "1/day", "burst": 2}}));
    let mut filter = super::native(module["filterName"].as_str().unwrap(), config);
    let path = &settings["dynamicModules"][0]["source"]["local"]["path"];
    filter["typed_config"]["dynamic_module_config"] =
        json!({"module": {"local": {"filename": path}}});
    filter["disabled"] = json!(true);
    let on = typed("envoy.config.route.v3.FilterConfig", json!({"config": {}}));
    let on = json!({"typed_per_filter_config": {filter["name"].as_str().unwrap(): on}});
    let route = merge(config::route("/", UPSTREAM), on);

    let mut additions = documents(settings["bootstrap"]["value"].as_str().unwrap())?.remove(0);
    let view = &mut additions["static_resources"]["listeners"][0];
    view["address"] = socket_address(Server::ANY_LOOPBACK_PORT);
    view["enable_reuse_port"] = json!(false);
    let upstream = Upstream::instant()?;
    let envoy = Bootstrap::default()
        .with(additions)
        .listener(Listener::new(MAIN).filters([verifier, filter]).route(route))
        .cluster(config::cluster(UPSTREAM, upstream.address()));
    let proxy = Running::new(envoy.start().await?, "tidegate_status");
    let limiter = proxy.limiter_on(MAIN, "gateway").await?;

    let client = Client::new(proxy.envoy.address(MAIN));
    for _ in 0..3 {
        assert_eq!(client.send(nobody().with("x-jwt-sub", "ann").request()).await?.status(), 200);
    }
    let token = |sub| nobody().with("authorization", jwt::bearer(&json!({"sub": sub})));
    limiter.allows([(token("ann"), 2), (token("bob").with("x-jwt-sub", "ann"), 2)]).await?;
    limiter.is_run_by("service").await?;
    scrapes(&proxy.envoy, &[r#"tidegate_requests{limiter="gateway","#]).await
}

#[test]
fn the_image_holds_the_library_that_the_checksum_is_of() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let script = r#"crane export - - <"$1/tidegate-native-image.tar" | tar --extract &&
        sha256sum --check "$1/libtidegate.so.sha256""#;
    let mut check = Command::new("sh");
    check.args(["-c", script, "sh"]).arg(repository_path("dist")).current_dir(&folder);
    let output = check.output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(())
}
