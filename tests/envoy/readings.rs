//! Requests that a server can read in several ways, and keys that have several spellings.

use std::time::Duration;
use tidegate_lab::{Client, Protocol, jwt};
use tidegate_tests::*;

fn keyed_by(source: Value, overrides: Value) -> Value {
    json!({"client": {"key": [source], "rate": "5/day"}, "overrides": overrides})
}

#[tokio::test]
async fn credentials_and_hosts_name_one_client_each() -> Result<()> {
    let admin = json!({"name": "admin", "match": {"header": {"name": "Host", "value": "admin.test"}}, "rate": "1/day"});
    let proxy = Setup::new()?
        .limiter(
            "signed",
            keyed_by(
                json!({"header": "authorization"}),
                json!([{"key": "bearer stolen", "burst": 0}, {"key": r#"Hawk id="eve""#, "burst": 0}]),
            ),
        )
        .limiter(
            "hosts",
            merge(keyed_by(json!({"header": "Host"}), json!([])), json!({"rules": [admin]})),
        )
        .start()
        .await?;
    let [signed, hosts] = proxy.limiters(["signed", "hosts"]).await?;
    let auth = |text: &str| nobody().with("authorization", text);
    let aws = |user| {
        auth(&format!(
            "AWS4-HMAC-SHA256 Credential={user}/s3, SignedHeaders=host, Signature={user}"
        ))
    };
    signed.allows((0..8).map(|user| (aws(user), 5))).await?;
    signed
        .allows([
            (auth("AWS4-HMAC-SHA256 Credential=7/ec2, SignedHeaders=host, Signature=new"), 0),
            (
                auth(r#"Digest username="a,b", realm="r", nonce="n", uri="/", nc=1, response="x""#),
                5,
            ),
            (auth("Bearer tok"), 5),
            (auth("bearer  tok"), 0),
            (auth("Bearer new").with("authorization", "BEARER tok"), 0),
            (auth("Bearer stolen"), 0),
            (auth(r#"hawk ts="1", id="e\ve", mac="YQ==""#), 0),
            (auth("a=b").with("authorization", "Bearer stolen"), 0),
        ])
        .await?;
    let host = |name| nobody().with("host", name);
    hosts
        .allows([
            (host("a.test"), 5),
            (host("b.test"), 5),
            (host("A.test.:80"), 0),
            (host("admin.test"), 1),
        ])
        .await
}

#[tokio::test]
async fn claims_that_are_lists_or_large_numbers_meet_their_terms() -> Result<()> {
    let config =
        |claim, key| keyed_by(json!({"jwt_claim": claim}), json!([{"key": key, "burst": 0}]));
    let plans = json!({"plans": {"from": [{"jwt_claim": "groups"}], "terms": {"gold": {"burst": 9}, "silver": {"burst": 7}}}});
    let verified = |setup: Setup, name, config| {
        setup.chain(name, [jwt::filter("payload"), filter(name, config)])
    };
    let setup = verified(Setup::new()?, "lists", merge(config("aud", "old-app"), plans));
    let proxy = verified(setup, "numbers", config("id", "1234567890123456789")).start().await?;
    let [lists, numbers] = proxy.limiters(["lists", "numbers"]).await?;
    let token = |claims: Value| nobody().with("authorization", jwt::bearer(&claims));
    lists
        .allows([
            (token(json!({"aud": ["old-app"]})), 0),
            (token(json!({"aud": ["app", "old-app"]})), 0),
            (token(json!({"aud": ["app"]})), 5),
            (token(json!({"aud": "app"})), 0),
            (token(json!({"aud": "a", "groups": ["x", "silver"]})), 7),
            (token(json!({"aud": "b", "groups": ["silver", 1, 2, 3, 4, 5, "gold"]})), 9),
            (token(json!({"aud": "c", "groups": []})), 5),
        ])
        .await?;
    numbers
        .allows([(token(json!({"id": 42})), 5), (token(json!({"id": "1234567890123456800"})), 5)])
        .await?;
    assert_eq!(numbers.faults().await?, [""; 0]);
    numbers.allows([(token(json!({"id": 1_234_567_890_123_456_789_u64})), 0)]).await?;
    numbers.counts("default", "rejected", "blocked", 1).await?;
    numbers.reports("claim_rounded", "as strings").await
}

#[tokio::test]
async fn nothing_added_to_a_request_improves_its_terms() -> Result<()> {
    let client = |key, burst| json!({"key": key, "source": {"header": KEY}, "burst": burst});
    let terms = json!({
        "plans": {"from": [{"header": "x-plan"}], "terms": {"trial": {"burst": 1}, "pro": {"burst": 30}}},
        "overrides": [client("slow", 2), client("partner", 20), client("scraper", 0)],
        "rules": [
            {"name": "pay", "match": {"path_prefix": "/payments"}, "priority": "critical"},
            {"name": "login", "match": {"path": "/login"}, "rate": "2/day"},
            {"name": "report", "match": {"method": "GET", "path": "/report"}, "rate": "3/day"},
            {"name": "tenant", "match": {"path": "/tenant/**"}, "key": [{"query": "t"}]},
        ],
    });
    let proxy = Setup::new()?.limiter("added", merge(allowing(8), terms)).start().await?;
    let limiter = proxy.limiter("added").await?;
    let preflight = |call: Call| {
        call.method("OPTIONS")
            .with("origin", "http://localhost")
            .with("access-control-request-method", "GET")
    };
    limiter
        .allows([
            (by("junk").with(KEY, "slow"), 2),
            (by("slow").with(KEY, "more junk"), 0),
            (by("slow, junk"), 0),
            (by("partner").with(KEY, "guest"), 8),
            (by("partner"), 12),
            (by("ann").with("x-plan", "pro").with("x-plan", "trial"), 1),
            (by("bob").to("/payments/../login"), 2),
            (by("bob").to("/login"), 0),
            (by("bob").to("/payments/%2e%2e/login/"), 0),
            (by("bob").to("/payments"), 6),
            (by("dan").method("HEAD").to("/report"), 3),
            (by("dan").to("/report"), 0),
            (by("dan").method("POST").to("/report").with("x-http-method-override", "GET"), 0),
            (by("dan").method("POST").to("/report"), 5),
            (by("scraper").to("/tenant?t=1"), 0),
            (by("cat").to("/tenant?t=1"), 8),
            (preflight(by("scraper")).carrying("a body"), 0),
            (preflight(nobody()).carrying("a body"), 8),
            (preflight(nobody()), 50),
        ])
        .await?;

    // HTTP/2 needs no header to announce a body.
    let client = Client::speaking(proxy.envoy.address("added"), Protocol::Http2);
    let upload = preflight(nobody()).carrying("a body").request();
    assert_eq!(client.upload(upload, Duration::from_millis(50)).await?.status(), 429);
    assert_eq!(client.send(preflight(nobody()).request()).await?.status(), 200);
    Ok(())
}

#[tokio::test]
async fn a_smaller_plan_is_no_lockout_and_no_refill() -> Result<()> {
    let plans = json!({"from": [{"header": "x-plan"}], "terms": {"pro": {"rate": "45/day"}}});
    let config = keyed(json!({"client": {"rate": "2/day"}, "plans": plans}));
    let proxy = Setup::new()?.limiter("plans", config).start().await?;
    let (limiter, pro) = (proxy.limiter("plans").await?, by("ann").with("x-plan", "pro"));
    assert_eq!(limiter.race(40, |_| pro.clone()).await?, 40);
    let wait: u32 = limiter.send(&by("ann")).await?.header("retry-after").unwrap().parse()?;
    assert!((43_000..=52_000).contains(&wait), "{wait}");
    limiter.allows([(pro, 5)]).await
}

#[tokio::test]
async fn an_internal_redirect_is_charged_once_and_served() -> Result<()> {
    let terms = json!({"client": {"max_in_flight": 1}, "ceiling": {"per": "limiter"}});
    let config = merge(merge(allowing(4), pinned("1/day", 5)), terms);
    let follow = json!({
        "route": {"internal_redirect_policy": {}},
        "request_headers_to_add": [
            {"header": {"key": script::STATUS, "value": "302"}},
            {"header": {"key": script::HEADER, "value": "location: http://localhost/new"}},
        ],
    });
    let moved = json!({"request_headers_to_remove": [script::STATUS, script::HEADER]});
    let listener = |name, config| {
        Listener::new(name)
            .filters([filter(name, config)])
            .route(merge(config::route("/old", UPSTREAM), follow.clone()))
            .route(merge(config::route("/new", UPSTREAM), moved.clone()))
    };
    let setup = Setup::new()?.listener(listener("once", config));
    let proxy = setup.listener(listener("served", pinned(1000, 1000))).start().await?;
    let [once, served] = proxy.limiters(["once", "served"]).await?;
    let reply = once.send(&by("ann").to("/old")).await?;
    assert!(reply.header("ratelimit").unwrap().contains(";r=3;"), "{reply:?}");
    let forged = by("ann").with("x-envoy-original-url", "http://localhost/old");
    once.allows([(by("ann").to("/old"), 3), (forged, 0), (by("bob").to("/old"), 1)]).await?;
    once.counts("default", "admitted", "ok", 5).await?;

    let _slow = served.flow(20.0, |_| nobody().to("/old").with(script::HOLD_MS, "300"));
    let seen = served.shows("an error rate", |seen| seen.signals.error_rate.is_some()).await?;
    assert_eq!(seen.signals.error_rate, Some(0.0));
    Ok(())
}

#[tokio::test]
async fn a_config_as_helm_renders_it_runs_and_a_mistake_logs_no_key() -> Result<()> {
    let rendered = keyed(
        json!({"client": {"rate": "1/day", "burst": "3", "max_in_flight": 1e4}, "shadow": "false"}),
    );
    let proxy = Setup::new()?.limiter("helm", rendered).start().await?;
    proxy.limiter("helm").await?.allows([(by("ann"), 3)]).await?;

    let mistaken = Setup::new()?.limiter("mistaken", keyed(json!({"overrides": ["some-api-key"]})));
    let log = format!("{:?}", mistaken.start().await.err().unwrap());
    assert!(log.contains("overrides[0]: invalid type") && !log.contains("some-api-key"), "{log}");
    Ok(())
}
