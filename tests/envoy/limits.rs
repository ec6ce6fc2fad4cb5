//! Limits that apply on top of a client's quota.

use tidegate_lab::jwt;
use tidegate_tests::*;

const ORG: &str = "x-org";

fn of(org: &str, user: &str) -> Call {
    by(user).with(ORG, org)
}

#[tokio::test]
async fn racing_users_get_exactly_their_organisations_quota() -> Result<()> {
    let org = json!({"name": "org", "key": [{"header": ORG}], "rate": "100/day"});
    let config = merge(allowing(10), json!({"limits": [org]}));
    let proxy = Setup::new()?.limiter("stacked", config).start().await?;
    let limiter = proxy.limiter("stacked").await?;
    assert_eq!(limiter.race(300, |_| of("acme", "ann")).await?, 10);
    let reply = limiter.send(&of("acme", "bob")).await?;
    assert_eq!(
        reply.header("ratelimit-policy"),
        Some(r#""default";q=10;w=864000, "org";q=100;w=86400"#)
    );
    assert!(reply.header("ratelimit").unwrap().contains(r#""org";r=89;"#), "{reply:?}");
    assert_eq!(limiter.race(300, |index| of("acme", &format!("user-{}", index % 30))).await?, 89);

    assert_eq!(limiter.race(50, |_| of("acme", "cat")).await?, 0);
    let problem: Value = serde_json::from_slice(&limiter.send(&of("acme", "cat")).await?.body)?;
    assert_eq!(problem["violated-policies"], json!(["org"]));
    limiter.counts("org", "rejected", "quota", 211 + 51).await?;
    limiter.allows([(of("zenith", "cat"), 10)]).await
}

#[tokio::test]
async fn terms_vary_by_plan_and_override_and_may_be_shadowed() -> Result<()> {
    let config = json!({
        "client": {"key": [{"jwt_claim": "sub"}], "rate": "20/day"},
        "plans": {"from": [{"jwt_claim": "plan"}]},
        "limits": [
            {"name": "org", "key": [{"jwt_claim": "org"}], "rate": "3/day", "plans": {"pro": {"rate": "6/day"}}},
            {"name": "trial", "match": {"path": "/new/**"}, "rate": "1/day", "shadow": true},
        ],
        "overrides": [
            {"limit": "org", "key": "big", "rate": "30/day"},
            {"limit": "org", "key": "closed", "burst": 0},
        ],
    });
    let filters = [jwt::filter("payload"), filter("terms", config)];
    let proxy = Setup::new()?.chain("terms", filters).start().await?;
    let limiter = proxy.limiter("terms").await?;
    let call = |org, sub, plan| {
        nobody().with("authorization", jwt::bearer(&json!({"org": org, "sub": sub, "plan": plan})))
    };
    limiter
        .allows([
            (call("acme", "ann", "free"), 3),
            (call("zenith", "bob", "pro").to("/new/a"), 6),
            (call("big", "cat", "pro"), 20),
            (call("big", "dan", "free"), 10),
            (call("closed", "eve", "pro"), 0),
        ])
        .await?;
    limiter.counts("org", "rejected", "blocked", 1).await?;
    limiter.counts("trial", "shadowed", "quota", 5).await?;
    let reply = limiter.send(&call("other", "fay", "free").to("/new/a")).await?;
    assert!(!reply.header("ratelimit").unwrap().contains("trial"));
    Ok(())
}

#[tokio::test]
async fn everyone_shares_a_cap_in_flight() -> Result<()> {
    let matches = json!({"path": "/users/{id}/export"});
    let limit = json!({"name": "exports", "match": matches, "key": "everyone", "max_in_flight": 2});
    let proxy = Setup::new()?.limiter("cap", json!({"limits": [limit]})).start().await?;
    let limiter = proxy.limiter("cap").await?;
    let held = limiter.begin(2, &by("ann").to("/users/1/export").with(script::HOLD_MS, "40000"));
    limiter.counts("default", "admitted", "ok", 2).await?;
    let export = by("bob").to("/users/2/export");
    limiter.allows([(export.clone(), 0), (by("bob").to("/users/2"), 50)]).await?;
    limiter.counts("exports", "rejected", "client_in_flight", 1).await?;
    drop(held);
    until("a free place", async || limiter.code(&export).await, |code| *code == 200).await.map(drop)
}

#[tokio::test]
async fn keys_and_plans_come_from_paths_metadata_and_filter_state() -> Result<()> {
    let http = "type.googleapis.com/envoy.extensions.filters.http";
    let rule = |header, key| json!({"header": header, "on_header_present": {"metadata_namespace": "auth", "key": key}});
    let metadata = json!({"name": "metadata", "typed_config": {
        "@type": format!("{http}.header_to_metadata.v3.Config"),
        "request_rules": [rule(KEY, "user"), rule("x-plan", "plan")],
    }});
    let state = json!({"name": "state", "typed_config": {
        "@type": format!("{http}.set_filter_state.v3.Config"),
        "on_request_headers": [{
            "object_key": "tenant", "factory_key": "envoy.string",
            "format_string": {"text_format_source": {"inline_string": "%REQ(x-org)%"}},
        }],
    }});
    let config = json!({
        "client": {"key": [{"metadata": ["auth", "user"]}], "rate": "2/day", "missing": "allow"},
        "plans": {"from": [{"metadata": ["auth", "plan"]}], "terms": {"pro": {"rate": "9/day"}}},
        "limits": [
            {"name": "tenant", "key": [{"filter_state": "tenant"}], "rate": "12/day"},
            {"name": "repo", "key": [{"path": "/repos/{repo}/**"}], "rate": "3/day"},
        ],
    });
    let filters = [metadata, state, filter("sources", config)];
    let proxy = Setup::new()?.chain("sources", filters).start().await?;
    let limiter = proxy.limiter("sources").await?;
    let pro = |org, user, path| of(org, user).with("x-plan", "pro").to(path);
    limiter
        .allows([
            (of("acme", "ann"), 2),
            (pro("acme", "bob", "/"), 9),
            (pro("acme", "cat", "/"), 1),
            (pro("zenith", "dan", "/repos/a/pulls"), 3),
            (pro("zenith", "eve", "/repos/A/issues?page=2"), 0),
            (pro("zenith", "eve", "/repos/b"), 3),
        ])
        .await
}
