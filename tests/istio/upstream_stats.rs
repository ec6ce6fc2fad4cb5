//! The stats reader against a real admin port, with Istio's cluster names.

use anyhow::Result;
use serde_json::json;
use std::cell::Cell;
use tidegate::config::UpstreamStats;
use tidegate::measure::upstream_stats::{Reading, StatsReader};
use tidegate::testing::MemoryHost;
use tidegate::units::seconds;
use tidegate_lab::config::{Bootstrap, Listener, MAIN, cluster, merge, route};
use tidegate_lab::upstream::script;
use tidegate_lab::{Client, Envoy, Upstream, eventually, get};

const CLUSTER: &str = "outbound|80||my-app.default.svc:http";

/// Plays the controller: a tick, and the call that it starts.
async fn read(reader: &mut StatsReader, envoy: &Envoy, clock: &Cell<f64>) -> Option<Reading> {
    let host = MemoryHost::default();
    let now = clock.replace(clock.get() + 1.0);
    reader.poll(&host, seconds(now), &UpstreamStats::default(), seconds(1.0), &[CLUSTER]);
    let reply = envoy.admin(&host.calls.take()[0].path).await.unwrap();
    assert!(reader.reply(seconds(now), 0, Some(reply.status()), &reply.body));
    assert_eq!(reader.problem(), None);
    reader.take(CLUSTER)
}

#[tokio::test]
async fn reads_latency_failures_and_saturation() -> Result<()> {
    let upstream = Upstream::instant()?;
    let settings = json!({"alt_stat_name": format!("{CLUSTER};"), "circuit_breakers": {"thresholds": [{"max_requests": 2}]}});
    let impatient = merge(route("/impatient", CLUSTER), json!({"route": {"timeout": "0.2s"}}));
    let envoy = Bootstrap::default()
        .listener(Listener::new(MAIN).route(impatient).route(route("/", CLUSTER)))
        .cluster(merge(cluster(CLUSTER, upstream.address()), settings))
        .with(json!({"stats_flush_interval": "0.2s"}))
        .start()
        .await?;
    let client = Client::new(envoy.address(MAIN));
    let (mut reader, clock) = (StatsReader::default(), Cell::new(0.0));
    let idle = async || read(&mut reader, &envoy, &clock).await?.saturation;
    assert_eq!(eventually("the breaker limits", idle).await?, 0.0);

    let stuck = get("/impatient", &[(script::HOLD_MS, "60000")]);
    assert_eq!(client.send(stuck).await?.status(), 504);
    for (headers, status) in
        [(&[][..], 200), (&[(script::STATUS, "500")], 500), (&[(script::RESET, "headers")], 503)]
    {
        assert_eq!(client.send(get("/", headers)).await?.status(), status);
    }
    for _ in 0..2 {
        let client = client.clone();
        tokio::spawn(async move { client.send(get("/", &[(script::PAUSE, "headers")])).await });
    }
    eventually("two in flight", async || (upstream.paused() == 2).then_some(())).await?;
    assert_eq!(client.send(get("/", &[])).await?.status(), 503);
    let reading = read(&mut reader, &envoy, &clock).await.unwrap();
    assert_eq!((reading.completed, reading.failed, reading.saturation), (5, 4, Some(1.0)));

    upstream.release();
    eventually("a slow flush window", async || {
        client.send(get("/", &[(script::HOLD_MS, "100")])).await.ok()?;
        read(&mut reader, &envoy, &clock).await?.p95.filter(|p95| (0.09..10.0).contains(&p95.0))
    })
    .await
    .map(drop)
}
