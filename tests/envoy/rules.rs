//! Rules, windows, plans and overrides.

use tidegate::request::digest::{SECRET_VARIABLE, Secret};
use tidegate_lab::jwt;
use tidegate_tests::*;

#[tokio::test]
async fn the_first_matching_rule_applies() -> Result<()> {
    let quota = |name: &str, matches: Value, burst: u32| json!({"name": name, "match": matches, "rate": "1/day", "burst": burst});
    let rules = json!([
        {"name": "probe", "match": {"path_prefix": "/probe/"}, "exempt": true},
        quota("route", json!({"route": "checkout"}), 1),
        quota("host", json!({"host": "*.example.com"}), 2),
        quota("login", json!({"method": "POST", "path_prefix": "/login"}), 3),
        quota("header", json!({"header": {"name": "X-Kind", "value": "bulk"}}), 4),
        {"name": "export", "match": {"path_prefix": "/export"}, "cost": 4},
        {"name": "tenant", "match": {"path_prefix": "/tenant"}, "key": [{"query": "t"}]},
    ]);
    let listener = Listener::new("rules")
        .filters([filter("rules", merge(allowing(10), json!({"rules": rules})))])
        .route(merge(config::route("/pay", UPSTREAM), json!({"name": "checkout"})));
    let costly = merge(pinned("1/day", 10), json!({"rules": [{"name": "all", "cost": 3}]}));
    let proxy = Setup::new()?.listener(listener).limiter("costly", costly).start().await?;
    let [limiter, costly] = proxy.limiters(["rules", "costly"]).await?;

    let login = |path| by("ann").method("POST").to(path);
    for (call, allowed) in [
        (by("ann").to("/pay").with("host", "a.example.com"), 1),
        (by("ann").with("host", "a.example.com"), 2),
        (by("ann").with("host", "B.Example.COM.:8080"), 0),
        (login("/login").with("x-kind", "bulk"), 3),
        (by("ann").with("x-kind", "bulk"), 4),
        (by("ann").with("x-kind", "other").with("x-kind", "bulk"), 0),
        (by("ann").to("/tenant?t=1"), 10),
        (by("bob").to("/tenant?t=1"), 0),
        (by("ann").to("/probe/ready"), 50),
    ] {
        assert_eq!(limiter.spend(&call).await?, allowed, "{call:?}");
    }
    for path in [
        "/login?a=1",
        "//login",
        "/./login",
        "/x/../login",
        "/%6cogin",
        "/LOGIN",
        "/x/%2e%2e/login",
        "/;a/login",
        "/probe/../login",
        "/probe/%2E%2E%2Flogin",
    ] {
        assert_eq!(limiter.code(&login(path)).await?, 429, "{path}");
    }
    limiter.counts("login", "rejected", "quota", 11).await?;

    // Nothing so far came out of ann's own ten.
    assert_eq!(limiter.spend(&by("ann").to("/export")).await?, 2);
    assert_eq!(limiter.spend(&by("ann").to("/login")).await?, 2);
    assert_eq!(costly.spend(&nobody()).await?, 3);
    Ok(())
}

#[tokio::test]
async fn windows_are_charged_all_or_nothing() -> Result<()> {
    let config = keyed(json!({"client": {"rate": 4, "burst": 2, "windows": ["7/day"]}}));
    let proxy = Setup::new()?.limiter("windows", config).start().await?;
    let limiter = proxy.limiter("windows").await?;
    let mut admitted = limiter.race(20, |_| by("ann")).await?;
    assert!((2..7).contains(&admitted), "{admitted}");
    // Had the rejections been charged to the day, it would be spent by now.
    for _ in 0..4 {
        pause(0.55).await;
        admitted += limiter.race(20, |_| by("ann")).await?;
    }
    assert_eq!(admitted, 7);
    pause(0.55).await;
    limiter.race(20, |_| by("ann")).await?;
    let refused = limiter.send(&by("ann")).await?;
    assert!(refused.header("ratelimit").unwrap().starts_with(r#""default";r=2;"#), "{refused:?}");
    let problem: Value = serde_json::from_slice(&refused.body)?;
    assert_eq!(problem["violated-policies"], json!(["default-86400s"]));
    Ok(())
}

#[tokio::test]
async fn overrides_win_over_plans_and_plans_over_the_default() -> Result<()> {
    const SECRET: &str = "a secret for this test";
    let digest = Secret::new(SECRET.as_bytes()).digest(b"api-key-7").to_string();
    let terms = json!({
        "plans": {"from": [{"jwt_claim": "plan"}, {"header": "x-plan"}], "terms": {"pro": {"burst": 5}, "closed": {"burst": 0}}},
        "overrides": [{"key": "partner", "burst": 8}, {"digest": digest, "burst": 7}, {"key": "scraper", "burst": 0}],
    });
    let plugin =
        Plugin::tidegate(merge(allowing(2), terms)).name("plans").env(SECRET_VARIABLE, SECRET);
    let proxy = Setup::with_secret(SECRET)?
        .chain("plans", [jwt::filter("payload"), plugin.filter()])
        .start()
        .await?;
    let limiter = proxy.limiter("plans").await?;
    let on = |plan, client| by(client).with("x-plan", plan);
    for (call, allowed) in [
        (on("unknown", "ann"), 2),
        (on("pro", "ann"), 3),
        (on("pro", "bob"), 5),
        (on("closed", "cat").with("authorization", jwt::bearer(&json!({"plan": "pro"}))), 5),
        (on("closed", "dan"), 0),
        (on("pro", "partner"), 8),
        (by("api-key-7"), 7),
        (on("pro", "scraper"), 0),
        (by("eve").with(KEY, "scraper"), 0),
    ] {
        assert_eq!(limiter.spend(&call).await?, allowed, "{call:?}");
    }
    limiter.counts("default", "rejected", "blocked", 3).await?;
    assert_eq!(limiter.send(&by("scraper")).await?.header("retry-after"), None);
    Ok(())
}

#[tokio::test]
async fn shadow_mode_counts_and_admits() -> Result<()> {
    let trial =
        json!({"name": "trial", "match": {"path_prefix": "/new"}, "rate": "3/day", "shadow": true});
    let proxy = Setup::new()?
        .limiter("whole", merge(merge(allowing(4), pinned("1/day", 6)), json!({"shadow": true})))
        .limiter("rule", merge(allowing(4), json!({"rules": [trial]})))
        .start()
        .await?;
    let [whole, rule] = proxy.limiters(["whole", "rule"]).await?;
    assert_eq!(whole.race(10, |_| by("ann")).await?, 10);
    assert_eq!(whole.race(10, |_| by("bob")).await?, 10);
    whole.counts("default", "admitted", "ok", 6).await?;
    whole.counts("default", "shadowed", "quota", 6).await?;
    whole.counts("default", "shadowed", "ceiling", 8).await?;
    assert_eq!(whole.send(&by("ann")).await?.header("ratelimit"), None);
    until(
        "shadowed clients",
        async || whole.status().await,
        |status| status.shadow && status.most_rejected.len() == 2,
    )
    .await?;

    // The trial rule would stop at 3; the client's own quota of 4 stays in force.
    assert_eq!(rule.spend(&by("ann").to("/new")).await?, 4);
    rule.counts("trial", "shadowed", "quota", 1).await?;
    assert_eq!(rule.spend(&by("ann")).await?, 0);
    Ok(())
}
