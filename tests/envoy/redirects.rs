//! Limits on a request that Envoy redirects internally.

use tidegate_tests::*;

/// `/old` leads to `/new`, which answers with the status in `x-status` and costs 30.
async fn start(limits: Value) -> Result<(Proxy, Limiter)> {
    let set = |key, value| json!({"header": {"key": key, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"});
    let route = |path, status, header| {
        let headers = [set(script::STATUS, status), set(script::HEADER, header)];
        let follow =
            json!({"route": {"internal_redirect_policy": {}}, "request_headers_to_add": headers});
        merge(config::route(path, UPSTREAM), follow)
    };
    let config = keyed(json!({"exempt_paths": ["/exempt"], "limits": limits}));
    let listener = Listener::new("api")
        .filters([filter("api", config)])
        .route(route("/old", "302", "location: http://localhost/new"))
        .route(route("/gone", "302", "location: http://localhost/exempt"))
        .route(route("/exempt", "200", "x-cost: 30"))
        .route(route("/new", "%REQ(x-status)%", "x-cost: 30"));
    let proxy = Setup::new()?.listener(listener).start().await?;
    let api = proxy.limiter("api").await?;
    Ok((proxy, api))
}

fn call(client: &str, path: &str, status: &str) -> Call {
    by(client).to(path).with("x-status", status)
}

#[tokio::test]
async fn a_limit_is_charged_once_whichever_leg_it_matches() -> Result<()> {
    for path in ["/old", "/new", "/**"] {
        let fixed =
            json!({"name": "fixed", "match": {"path": path}, "rate": "3/day", "max_in_flight": 1});
        let (_proxy, api) = start(json!([fixed])).await?;
        assert_eq!(api.spend(&call("ann", "/old", "200")).await?, 3, "{path}");
    }
    Ok(())
}

#[tokio::test]
async fn the_last_response_settles_the_cost_whichever_leg_reserved_it() -> Result<()> {
    let paths = [("first", "/old"), ("second", "/new"), ("both", "/**")];
    let limit = |(name, path)| {
        let cost = json!({"from": {"header": "x-cost"}, "estimate": 50});
        json!({"name": name, "match": {"path": path}, "rate": "100/day", "cost": cost})
    };
    let (_proxy, api) = start(json!(paths.map(limit))).await?;
    assert_eq!(api.spend(&call("ann", "/old", "200")).await?, 3);
    for (name, _) in paths {
        api.reaches(&format!("rule.{name}.basis.reported.cost_tokens"), |sum| sum == 90).await?;
    }
    // No response to an exempt request is read.
    assert_eq!(api.spend(&call("bob", "/gone", "200")).await?, 2);
    api.reaches("rule.both.basis.silent.cost_tokens", |tokens| tokens == 100).await.map(drop)
}

#[tokio::test]
async fn only_the_last_status_counts() -> Result<()> {
    let guesses = json!({"name": "guesses", "rate": "5/day", "cost": {"only_status": [401]}});
    let (_proxy, api) = start(json!([guesses])).await?;
    assert_eq!(api.spend(&call("ann", "/old", "200")).await?, 50);
    assert_eq!(api.race(100, |_| call("ann", "/old", "401")).await?, 5);
    Ok(())
}
