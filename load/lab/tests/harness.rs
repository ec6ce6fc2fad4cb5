//! The harness itself, against a real Envoy with native filters only.

use anyhow::Result;
use serde_json::json;
use tidegate_lab::config::{self, ADMIN_CLUSTER, Bootstrap, Listener, MAIN, UPSTREAM};
use tidegate_lab::upstream::script;
use tidegate_lab::{Client, Protocol, Upstream, eventually, get, jwt};

#[tokio::test]
async fn requests_reach_the_upstream_through_every_worker() -> Result<()> {
    let upstream = Upstream::instant()?;
    let envoy = Bootstrap::proxy(upstream.address(), []).workers(3).start().await?;
    let client = Client::new(envoy.address(MAIN)).connect(6).await?;
    for _ in 0..12 {
        assert_eq!(client.send(get("/", &[])).await?.status(), 200);
    }
    assert_eq!(upstream.received(), 12);
    assert_eq!(envoy.stat("cluster.upstream.upstream_rq_200").await?, Some(12));
    let stats = envoy.stats("downstream_cx_total").await?;
    let per_worker: Vec<_> = stats
        .iter()
        .filter(|(name, _)| name.contains(".worker_"))
        .map(|(_, count)| *count)
        .collect();
    assert_eq!(per_worker, [2, 2, 2]);
    Ok(())
}

#[tokio::test]
async fn a_refused_config_fails_with_envoys_reason() {
    let started = Bootstrap::default().with(json!({"no_such_field": 1})).start().await;
    assert!(format!("{:#}", started.err().unwrap()).contains("no_such_field"));
}

#[tokio::test]
async fn the_admin_cluster_reaches_admin() -> Result<()> {
    let listener = Listener::new(MAIN).route(config::route("/", ADMIN_CLUSTER));
    let envoy = Bootstrap::default().listener(listener).admin_cluster().start().await?;
    assert_eq!(Client::new(envoy.address(MAIN)).send(get("/ready", &[])).await?.text(), "LIVE\n");
    Ok(())
}

#[tokio::test]
async fn scripts_set_status_headers_and_trailers_over_h2c() -> Result<()> {
    let upstream = Upstream::instant()?;
    let cluster = config::http2_cluster(UPSTREAM, upstream.address());
    let envoy = Bootstrap::default().listener(Listener::proxy([])).cluster(cluster).start().await?;
    let headers = [
        (script::STATUS, "503"),
        (script::HEADER, "x-a: b"),
        (script::TRAILER, "grpc-status: 8"),
        (script::ECHO, "1"),
    ];
    let reply =
        Client::speaking(envoy.address(MAIN), Protocol::Http2).send(get("/", &headers)).await?;
    assert_eq!((reply.status(), reply.header("x-a")), (503, Some("b")));
    assert_eq!(reply.trailers["grpc-status"], "8");
    assert!(reply.text().contains("x-forwarded-proto: http\n"));
    Ok(())
}

#[tokio::test]
async fn paused_requests_wait_for_release_or_for_their_client_to_leave() -> Result<()> {
    let upstream = Upstream::instant()?;
    let send = |phase| {
        let client = Client::new(upstream.address());
        tokio::spawn(async move { client.send(get("/", &[(script::PAUSE, phase)])).await })
    };
    let (early, late, abandoned) = (send("headers"), send("body"), send("headers"));
    eventually("three paused", async || (upstream.paused() == 3).then_some(())).await?;
    abandoned.abort();
    eventually("two paused", async || (upstream.paused() == 2).then_some(())).await?;
    assert!(!early.is_finished() && !late.is_finished());
    upstream.release();
    assert_eq!((early.await??.text(), late.await??.text()), ("ok\n".into(), "ok\n".into()));
    Ok(())
}

#[tokio::test]
async fn resets_come_before_or_after_the_headers() -> Result<()> {
    let upstream = Upstream::instant()?;
    let open = || tidegate_lab::Connection::open(upstream.address(), Protocol::Http1);
    assert!(open().await?.begin(get("/", &[(script::RESET, "headers")])).await.is_err());
    let request = || get("/", &[(script::RESET, "body")]);
    assert_eq!(open().await?.begin(request()).await?.status(), 200);
    assert!(open().await?.send(request()).await.is_err());
    Ok(())
}

#[tokio::test]
async fn envoy_verifies_our_tokens_and_no_others() -> Result<()> {
    let listener =
        Listener::new(MAIN).filters([jwt::filter("payload")]).route(config::direct_route("/", 200));
    let subject = json!({"key": "x-sub", "value": "%DYNAMIC_METADATA(envoy.filters.http.jwt_authn:payload:sub)%"});
    let listener = listener
        .with_manager(json!({"route_config": {"response_headers_to_add": [{"header": subject}]}}));
    let envoy = Bootstrap::default().listener(listener).start().await?;
    let claims = json!({"sub": "ann"});
    for (token, verified) in
        [(jwt::bearer(&claims), Some("ann")), (jwt::bearer_signed_with(b"other", &claims), None)]
    {
        let reply =
            Client::new(envoy.address(MAIN)).send(get("/", &[("authorization", &token)])).await?;
        assert_eq!((reply.status(), reply.header("x-sub")), (200, verified));
    }
    Ok(())
}
