//! The `auto` policy against an upstream with real workers and a queue.
//!
//! These show that the loop closes in Envoy. How well it does is the scoreboard's business.

use tidegate_lab::Upstream;
use tidegate_lab::config::ADMIN_CLUSTER;
use tidegate_tests::*;

/// 300 requests a second, and 75.
fn healthy() -> Settings {
    serving(6, 20.0)
}

fn slowed() -> Settings {
    serving(3, 40.0)
}

/// With nothing shed, the queue would grow by a second every second.
fn protected(tally: &Tally) -> bool {
    tally.failed == 0 && tally.p95 < 0.5 && tally.served > 0.1
}

async fn slowdown_and_recovery(setup: Setup, config: Value) -> Result<()> {
    setup.upstream.set(healthy())?;
    let proxy = setup.limiter("auto", config).start().await?;
    let limiter = proxy.limiter("auto").await?;
    let (heavy, quiet) = (limiter.flow(130.0, |_| by("heavy")), limiter.crowd(20.0, |call| call));
    pause(2.0).await;
    heavy.settles("calm", |tally| tally.served == 1.0).await?;

    proxy.upstream.set(slowed())?;
    limiter.ceiling_reaches(|ceiling| ceiling < 130).await?;
    heavy.settles("shedding", |tally| protected(tally) && tally.refused > 0.3).await?;
    // The bound is too low until a cut has told the slowdown from the queue.
    let window = async || tokio::try_join!(heavy.next(3.0), quiet.next(3.0));
    until("fair shares of all capacity", window, |(heavy, quiet)| {
        protected(heavy) && heavy.served > 0.2 && quiet.served > 0.9 && quiet.p95 < 1.0
    })
    .await?;
    assert!(proxy.lines("tidegate auto: ceiling of upstream ")[0].contains("queue delay"));

    proxy.upstream.set(healthy())?;
    heavy.settles("recovery", |tally| tally.served > 0.98).await?;
    // Zero is no ceiling at all.
    limiter
        .reaches("upstream.upstream.ceiling", |ceiling| ceiling == 0 || ceiling > 140)
        .await
        .map(drop)
}

#[tokio::test]
async fn the_service_rides_out_a_slowdown() -> Result<()> {
    let numbers = json!({
        "ceiling": {"rate": 250, "min": 20, "max": 400},
        "adapt": {"latency_p95": "300ms", "upstream_stats": {"admin_cluster": ADMIN_CLUSTER}},
    });
    slowdown_and_recovery(Setup::new()?.controller(), keyed(numbers)).await
}

#[tokio::test]
async fn a_lone_filter_with_no_numbers_rides_out_a_slowdown() -> Result<()> {
    slowdown_and_recovery(Setup::new()?, keyed(json!({}))).await
}

#[tokio::test]
async fn a_proxy_that_starts_in_an_overload_protects() -> Result<()> {
    let setup = Setup::new()?.limiter("auto", keyed(json!({})));
    setup.upstream.set(slowed())?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter("auto").await?;
    let flow = limiter.crowd(150.0, |call| call);
    pause(5.0).await;
    let tally = flow.next(2.0).await?;
    assert!(tally.p95 < 1.0 && tally.served > 0.25 && tally.refused > 0.25, "{tally:?}");
    Ok(())
}

#[tokio::test]
async fn a_sick_upstream_throttles_only_its_own_traffic() -> Result<()> {
    let other = Upstream::modelled(serving(20, 20.0))?;
    let gateway = Listener::new("gateway")
        .filters([filter("gateway", keyed(json!({})))])
        .route(config::route("/other", "other"));
    let setup = Setup::new()?
        .controller()
        .listener(gateway)
        .edit(|envoy| envoy.cluster(config::cluster("other", other.address())));
    setup.upstream.set(healthy())?;
    let proxy = setup.start().await?;
    let gateway = proxy.limiter("gateway").await?;
    let (sick, well) =
        (gateway.crowd(150.0, |call| call), gateway.crowd(150.0, |call| call.to("/other")));
    pause(2.0).await;
    proxy.upstream.set(slowed())?;
    sick.settles("shedding", |tally| protected(tally) && tally.refused > 0.3).await?;
    let (sick, well) = tokio::try_join!(sick.next(2.0), well.next(2.0))?;
    assert!(sick.refused > 0.3 && well.served > 0.97, "{sick:?} {well:?}");
    Ok(())
}

#[tokio::test]
async fn stats_alone_move_the_ceiling_at_the_default_flush() -> Result<()> {
    let watching = |cluster| {
        json!({
            "ceiling": {"rate": 500},
            "adapt": {"latency_p95": "300ms", "upstream_stats": {"admin_cluster": ADMIN_CLUSTER, "clusters": [cluster]}},
        })
    };
    let proxy = Setup::new()?
        .controller()
        .cluster("failing")
        .listener(Listener::new("bypass").route(config::route("/failing", "failing")))
        .limiter("latency", watching(UPSTREAM))
        .limiter("errors", watching("failing"))
        .start()
        .await?;
    let [bypass, latency, errors] = proxy.limiters(["bypass", "latency", "errors"]).await?;
    latency.ceiling_reaches(|ceiling| ceiling == 500).await?;
    let _slow = bypass.flow(40.0, |_| nobody().with(script::HOLD_MS, "600"));
    let _failing = bypass.flow(40.0, |_| nobody().to("/failing").with(script::STATUS, "503"));
    errors.reaches("upstream.failing.ceiling", |ceiling| (1..400).contains(&ceiling)).await?;
    let seen = latency.shows("a cut", |seen| seen.ceiling < Some(400.0)).await?;
    assert!(seen.changes[0].reason.starts_with("latency_p95"), "{seen:?}");
    Ok(())
}

#[tokio::test]
async fn the_shadow_ceiling_tells_what_the_upstream_delivers() -> Result<()> {
    let setup = Setup::new()?.limiter("shadow", keyed(json!({"shadow": true})));
    setup.upstream.set(healthy())?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter("shadow").await?;
    let flow = limiter.crowd(125.0, |call| call);
    pause(2.0).await;
    proxy.upstream.set(slowed())?;
    limiter.ceiling_reaches(|ceiling| ceiling < 105).await?;
    // Nothing is shed, so the overload lasts. The ceiling must not chase it down.
    pause(4.0).await;
    let ceiling = limiter.ceiling().await?;
    assert!((35..110).contains(&ceiling), "{ceiling} for an upstream that serves 75");
    limiter
        .reaches("rule.default.decision.shadowed.reason.ceiling.requests", |count| count > 0)
        .await?;
    proxy.upstream.set(healthy())?;
    limiter.reaches("upstream.upstream.ceiling", |ceiling| ceiling == 0 || ceiling >= 110).await?;
    assert_eq!(flow.so_far().await?.refused, 0.0);
    Ok(())
}

#[tokio::test]
async fn trouble_that_throttling_cannot_help_costs_others_nothing() -> Result<()> {
    let names = ["poison", "polls", "streams", "slow", "deploy"];
    let setup = names
        .iter()
        .fold(Setup::new()?.controller(), |setup, name| setup.limiter(name, keyed(json!({}))));
    let proxy = setup.start().await?;
    let [poison, polls, streams, slow, deploy] = proxy.limiters(names).await?;
    let usual = |call: Call| call.with(script::HOLD_MS, "30");
    let flows = [
        poison.crowd(50.0, usual),
        polls.crowd(50.0, usual),
        streams.crowd(50.0, usual),
        slow.crowd(50.0, |call| call.with(script::HOLD_MS, "700")),
        deploy.flow(100.0, move |index| {
            usual(by((index % 10).to_string()))
                .with(script::STATUS, if index % 33 == 0 { "500" } else { "200" })
        }),
    ];
    pause(2.0).await;
    let _nuisances = [
        poison.flow(20.0, |_| by("broken").with(script::STATUS, "500")),
        polls.crowd(20.0, |call| call.to("/poll").with(script::HOLD_MS, "2000")),
        streams.crowd(20.0, |call| call.with(script::STREAM_MS, "2000")),
    ];
    // A machine that stalls is trouble too, so a spoilt window is measured again.
    let window =
        async || futures_util::future::try_join_all(flows.iter().map(|flow| flow.next(6.0))).await;
    let untouched = |tally: &Tally| tally.refused < 0.03 && tally.served > 0.9;
    until(&names.join(", "), window, |tallies| tallies.iter().all(untouched)).await.map(drop)
}

#[tokio::test]
async fn errors_that_come_with_load_are_throttled_away() -> Result<()> {
    let setup = Setup::new()?.limiter("errors", keyed(json!({})));
    setup.upstream.set(healthy())?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter("errors").await?;
    let flow = limiter.crowd(150.0, |call| call);
    pause(2.0).await;
    // Unprotected, half of all requests would get the upstream's 503.
    proxy.upstream.set(Settings { queue_bound: Some(6), ..slowed() })?;
    flow.settles("few errors", |tally| {
        tally.refused > 0.3 && tally.served > 0.3 && tally.failed * 10 < tally.sent
    })
    .await?;
    proxy.upstream.set(healthy())?;
    flow.settles("recovery", |tally| tally.served > 0.98).await.map(drop)
}

#[tokio::test]
async fn a_stalled_upstream_gets_probes_and_not_the_floors_worth() -> Result<()> {
    let setup =
        Setup::new()?.limiter("stalled", keyed(json!({"ceiling": {"min": 100, "max": 200}})));
    setup.upstream.set(healthy())?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter("stalled").await?;
    let flow = limiter.crowd(100.0, |call| call);
    pause(2.0).await;
    proxy.upstream.set(serving(1, 60_000.0))?;
    // Silence could be a pause, until the first clients give up.
    flow.settles("shedding", |tally| tally.refused > 0.8).await?;
    let before = proxy.upstream.received();
    pause(2.5).await;
    let sent = proxy.upstream.received() - before;
    assert!((1..60).contains(&sent), "{sent} requests, where the floor allows 250");
    proxy.upstream.set(healthy())?;
    flow.settles("recovery", |tally| tally.served > 0.98).await.map(drop)
}

#[tokio::test]
async fn the_ceiling_climbs_only_while_it_is_used() -> Result<()> {
    let config =
        keyed(json!({"ceiling": {"rate": 80, "max": 1000}, "adapt": {"latency_p95": "5s"}}));
    let proxy = Setup::new()?.limiter("climb", config).start().await?;
    let limiter = proxy.limiter("climb").await?;
    let usual = |call: Call| call.with(script::HOLD_MS, "20");
    limiter.crowd(20.0, usual).next(3.0).await?;
    assert_eq!(limiter.ceiling().await?, 80);
    let flow = limiter.crowd(160.0, usual);
    limiter.ceiling_reaches(|ceiling| ceiling >= 160).await?;
    flow.next(2.0).await?;
    assert!(limiter.ceiling().await? < 400);
    Ok(())
}

#[tokio::test]
async fn refusing_a_long_backlog_at_once_traps_nothing() -> Result<()> {
    let setup = Setup::new()?.workers(1).limiter("backlog", keyed(json!({})));
    setup.upstream.set(healthy())?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter("backlog").await?;
    limiter.crowd(100.0, |call| call).next(2.0).await?;
    proxy.upstream.set(serving(1, 20.0))?;
    let flow = limiter.crowd(400.0, |call| call);
    flow.settles("shedding", |tally| tally.refused > 0.5 && tally.failed == 0).await?;
    assert_eq!(proxy.lines("RangeError"), [""; 0]);
    Ok(())
}
