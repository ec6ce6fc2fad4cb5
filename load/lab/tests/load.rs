//! The modelled upstream and the open-loop driver, on the real clock.

use anyhow::Result;
use std::time::{Duration, Instant};
use tidegate_lab::config::{self, Bootstrap, Listener, MAIN};
use tidegate_lab::driver::{Run, Target};
use tidegate_lab::model::{
    Body, Call, Cancels, Curve, Group, Outcome, Retries, Role, Scenario, Time, catalog,
};
use tidegate_lab::upstream::{Settings, script};
use tidegate_lab::{Client, Server, Upstream, eventually, get};

#[tokio::test]
async fn an_abandoned_request_keeps_its_worker_until_the_upstream_is_changed() -> Result<()> {
    let stuck =
        Settings { workers: 1, service_ms: 60_000.0, queue_bound: Some(0), ..Settings::default() };
    let upstream = Upstream::modelled(stuck)?;
    let client = Client::new(upstream.address());
    let status = async || {
        let reply = tokio::time::timeout(Duration::from_millis(200), client.send(get("/", &[])));
        Some(reply.await.ok()?.ok()?.status())
    };
    assert_eq!(status().await, None);
    assert_eq!(eventually("an answer", status).await?, 503);
    upstream.set(Settings::default())?;
    assert_eq!(client.send(get("/", &[])).await?.status(), 200);
    Ok(())
}

#[tokio::test]
async fn requests_wait_their_turn() -> Result<()> {
    let upstream =
        Upstream::modelled(Settings { workers: 2, service_ms: 10.0, ..Settings::default() })?;
    let client = Client::new(upstream.address());
    let began = Instant::now();
    futures_util::future::try_join_all((0..60).map(|_| client.send(get("/", &[])))).await?;
    assert!(began.elapsed() > Duration::from_millis(240));
    let failing = get("/", &[(script::JOB, r#"{"time": 0, "fails": true, "body": "Whole"}"#)]);
    assert_eq!(client.send(failing).await?.status(), 500);
    Ok(())
}

#[tokio::test]
async fn the_control_endpoint_applies_good_settings_and_names_bad_ones() -> Result<()> {
    let upstream = Upstream::instant()?;
    let control = upstream.control(Server::ANY_LOOPBACK_PORT)?;
    let put = async |json: &'static str| {
        let request = hyper::Request::put("/").body(json.into())?;
        Client::new(control.address()).send(request).await
    };
    assert_eq!(put(r#"{"error_share": 1}"#).await?.status(), 200);
    for (json, named) in [(r#"{"error_share": 2}"#, "error_share"), (r#"{"worker": 1}"#, "worker")]
    {
        let refusal = put(json).await?;
        assert_eq!(refusal.status(), 400);
        assert!(refusal.text().contains(named));
    }
    assert_eq!(Client::new(upstream.address()).send(get("/", &[])).await?.status(), 500);
    Ok(())
}

#[tokio::test]
async fn the_driver_divides_by_weight_and_retries_rejections() -> Result<()> {
    let upstream = Upstream::instant()?;
    let refusing = Listener::new("refusing").route(config::direct_route("/", 429));
    let envoy = Bootstrap::proxy(upstream.address(), []).listener(refusing).start().await?;
    let group = Group {
        retries: Retries { times: 1, gap: 0.01 },
        timeout: 60.0,
        ..Group::new(Role::Quiet, 4, Curve::flat(100.0))
    };
    let scenario =
        Scenario { duration: 1.0, groups: vec![group], ..catalog::named("steady").unwrap() };
    let targets =
        [Target { address: envoy.address(MAIN), weight: 3 }, envoy.address("refusing").into()];
    let run = Run::start(&scenario, 1, &upstream, &targets).await?;
    run.drive().await;

    let count =
        |outcome| run.attempts().iter().filter(|attempt| attempt.outcome == outcome).count();
    let (served, sent) = (count(Outcome::Answered(200)), run.requests().len());
    assert_eq!(served as u64, upstream.received());
    assert_eq!(count(Outcome::Rejected), 2 * (sent - served));
    assert!((0.68..0.82).contains(&(served as f64 / sent as f64)), "{served} of {sent}");
    Ok(())
}

#[tokio::test]
async fn the_driver_plays_uploads_streams_cancels_and_grpc_through_envoy() -> Result<()> {
    let (brief, long) = (Time::exactly(0.01), Time::exactly(0.3));
    let plain = Call::new("/things/{slug}", brief).on(0);
    let cancels = Some(Cancels { share: 1.0, after: brief });
    let cases = [
        (Call { upload: Some(long), ..plain.clone() }, Outcome::Answered(200)),
        (Call { body: Body::Trailing(long), ..plain.clone() }, Outcome::Answered(200)),
        (Call { body: Body::Generated, time: long, ..plain.clone() }, Outcome::Answered(200)),
        (Call { grpc: true, body: Body::Trailing(long), ..plain.clone() }, Outcome::Answered(200)),
        (Call { grpc: true, error_share: 1.0, ..plain.clone() }, Outcome::Answered(500)),
        (Call { cancels, time: Time::exactly(30.0), pool: None, ..plain }, Outcome::TimedOut),
    ];
    let calls = cases.iter().map(|case| case.0.clone()).collect();
    let group = Group { calls, timeout: 60.0, ..Group::new(Role::Quiet, 1, Curve::flat(60.0)) };
    let scenario =
        Scenario { duration: 1.0, groups: vec![group], ..catalog::named("shop").unwrap() };
    let upstream = Upstream::instant()?;
    let cluster = config::either_protocol_cluster(config::UPSTREAM, upstream.address());
    let envoy = Bootstrap::default().listener(Listener::proxy([])).cluster(cluster).start().await?;
    let run = Run::start(&scenario, 1, &upstream, &[envoy.address(MAIN).into()]).await?;
    run.drive().await;

    assert!((0..cases.len()).all(|call| run.requests().iter().any(|it| it.call == call)));
    for attempt in run.attempts() {
        let request = &run.requests()[attempt.request];
        assert_eq!(attempt.outcome, cases[request.call].1, "{request:?}");
        assert!(
            request.cancelled || attempt.ended - attempt.sent >= request.unloaded,
            "{request:?}"
        );
    }
    assert!(envoy.stat("cluster.upstream.upstream_cx_http2_total").await? > Some(0));
    Ok(())
}
