//! What operators see: the access log, metrics and the status view.

use tidegate::request::digest::{SECRET_VARIABLE, Secret};
use tidegate_lab::shipped::Shipped;
use tidegate_lab::{Client, Upstream, jwt};
use tidegate_tests::*;

#[tokio::test]
async fn the_access_log_gives_the_decision_and_its_reason() -> Result<()> {
    let format = "logged %REQ(:PATH)% %RESPONSE_CODE% %RESPONSE_CODE_DETAILS% %FILTER_STATE(wasm.tidegate:PLAIN)%\n";
    let sink = config::typed(
        "envoy.extensions.access_loggers.stream.v3.StdoutAccessLog",
        json!({"log_format": {"text_format_source": {"inline_string": format}}}),
    );
    let logging = |name, config| {
        Listener::new(name)
            .filters([filter(name, config)])
            .with_manager(json!({"access_log": [{"name": "log", "typed_config": sink}]}))
    };
    let trial = json!({"name": "trial", "match": {"path_prefix": "/shadowed"}, "rate": "1/day", "shadow": true});
    let rules = json!({
        "exempt_paths": ["/exempt"],
        "rules": [trial],
        "client": {"missing": "deny"},
        "overrides": [{"key": "cat", "burst": 2}],
    });
    let proxy = Setup::new()?
        .listener(logging("plain", merge(merge(allowing(1), pinned("1/day", 3)), rules)))
        .listener(logging("queue", json!({"ceiling": {"max": 1}, "queue": {"max_wait": "5s"}})))
        .start()
        .await?;
    let [plain, queue] = proxy.limiters(["plain", "queue"]).await?;
    queue.code(&nobody()).await?;
    for (limiter, call, line) in [
        (&queue, nobody(), "/queued 200 via_upstream tidegate_admitted_queued"),
        (&plain, by("ann"), "/admitted 200 via_upstream -"),
        (&plain, by("ann"), "/quota 429 tidegate_rejected_quota -"),
        (&plain, by("ann"), "/exempt 200 via_upstream tidegate_exempt_ok"),
        (&plain, by("cat"), "/shadowed/1 200 via_upstream -"),
        (&plain, by("cat"), "/shadowed/2 200 via_upstream tidegate_shadowed_quota"),
        (&plain, by("bob"), "/ceiling 429 tidegate_rejected_ceiling -"),
        (&plain, nobody(), "/keyless 429 tidegate_rejected_missing_key -"),
    ] {
        let path = line.split(' ').next().unwrap();
        limiter.code(&call.to(path)).await?;
        assert_eq!(proxy.logged(&format!("logged {path} ")).await?, format!("logged {line}"));
    }
    Ok(())
}

#[tokio::test]
async fn the_status_view_says_who_and_why_and_gives_no_secret_away() -> Result<()> {
    const SECRET: &str = "hunter2-secret";
    let sources = json!([{"header": KEY}, {"query": "key"}, {"cookie": "session"}, {"header": "x-team", "show": true}, {"jwt_claim": "sub"}]);
    let overrides = json!([{"key": "hunter2-override", "source": {"header": KEY}, "burst": 0}]);
    let mut config = merge(restless(), json!({"overrides": overrides}));
    config["client"]["key"] = sources;
    let plugin = Plugin::tidegate(config).name("api").env(SECRET_VARIABLE, SECRET);
    let proxy = Setup::with_secret(SECRET)?
        .chain("api", [jwt::filter("payload"), plugin.filter()])
        .start()
        .await?;
    let limiter = proxy.limiter("api").await?;
    limiter.sink().await?;
    let token = jwt::bearer(&json!({"sub": "ann"}));
    let _flows = [
        (60.0, by("hunter2-header")),
        (10.0, by("hunter2-override")),
        (10.0, nobody().to("/?key=hunter2-query")),
        (10.0, nobody().with("cookie", "session=hunter2-cookie")),
        (10.0, nobody().with("x-team", "\"blue\" <b>")),
        (10.0, nobody().with("authorization", &token)),
        (10.0, nobody()),
    ]
    .map(|(rate, call)| limiter.flow(rate, move |_| call.clone()));
    let status = until(
        "seven clients",
        async || limiter.status().await,
        |status| status.most_rejected.len() == 7,
    )
    .await?;

    let digest = Secret::new(SECRET.as_bytes()).digest(b"hunter2-header").to_string();
    let top = &status.most_rejected[0];
    assert_eq!((&top.digest, &top.key), (&digest, &None));
    // Refused requests take no time in flight, so any client may be the heaviest here.
    assert!(status.heaviest.first().is_some_and(|client| client.requests > 0.0));
    let mut shown: Vec<_> =
        status.most_rejected.iter().filter_map(|client| client.key.as_deref()).collect();
    shown.sort();
    assert_eq!(shown, ["\"blue\" <b>", "ann"]);
    let cut = status.upstreams[0].changes.last().unwrap();
    assert!(
        (cut.from, cut.to) == (Some(1000.0), Some(200.0)) && cut.reason.starts_with("error_rate"),
        "{cut:?}"
    );
    limiter.reaches("top_client_permille", |share| share > 300).await?;
    limiter.reaches("anonymous_permille", |share| (20..300).contains(&share)).await?;
    limiter.reaches("table_clients", |clients| clients >= 6).await?;

    let page = limiter.status_page().await?;
    assert_eq!(page.header("content-type"), Some("application/json"));
    let refusal = limiter.send(&by("hunter2-header")).await?;
    for text in [
        page.text(),
        proxy.envoy.log(),
        proxy.envoy.admin("/stats").await?.text(),
        format!("{refusal:?}"),
    ] {
        assert!(!text.contains("hunter2") && !text.contains(&token[7..]), "{text}");
    }
    Ok(())
}

#[tokio::test]
async fn the_shipped_config_labels_its_metrics_and_has_none_for_a_client() -> Result<()> {
    let upstream = Upstream::instant()?;
    let envoy = Shipped::start(upstream.address(), true).await?;
    let client = Client::new(envoy.address(config::MAIN));
    let scrape = async || Ok(envoy.admin("/stats/prometheus?filter=tidegate").await?.text());
    for index in 0..200 {
        client.send(by(format!("client-{index}")).request()).await?;
    }
    let page = until("the gauges", scrape, |page| {
        page.contains("_ceiling{") && page.contains("table_capacity")
    })
    .await?;
    let series = |name: &str, labels: &[&str]| {
        page.lines()
            .any(|line| line.contains(name) && labels.iter().all(|label| line.contains(label)))
    };
    assert!(
        series(
            "_requests{",
            &["limiter=\"api\"", "rule=\"default\"", "decision=\"admitted\"", "reason=\"ok\""]
        ),
        "{page}"
    );
    for gauge in
        ["ceiling", "in_flight", "state", "latency_p95_ms", "error_permille", "saturation_permille"]
    {
        assert!(
            series(&format!("_{gauge}{{"), &["limiter=\"api\"", "upstream=\"upstream\""]),
            "{gauge}: {page}"
        );
    }
    assert!(page.lines().filter(|line| line.contains('{')).count() < 60, "{page}");
    envoy.ensure_tidegate_ran().await
}
