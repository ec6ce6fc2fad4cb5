//! The `step` policy's arithmetic.

use tidegate_lab::config::ADMIN_CLUSTER;
use tidegate_tests::*;

fn stepping(adapt: Value) -> Value {
    keyed(json!({
        "ceiling": {"rate": 1000, "min": 600, "max": 1000},
        "adapt": merge(json!({"policy": "step", "interval": "700ms"}), adapt),
    }))
}

/// Makes exactly one interval count: however a boundary splits 39 outcomes, one part has 20.
async fn interval_of(limiter: &Limiter, call: Call) -> Result<f64> {
    limiter.race(39, |_| call.clone()).await?;
    // Outcomes that were on their way at a boundary count in the next interval.
    pause(1.3).await;
    Ok(limiter.cluster(UPSTREAM).await?.ceiling.unwrap())
}

fn failing() -> Call {
    by("ann").with(script::STATUS, "500")
}

#[tokio::test]
async fn bad_intervals_tighten_and_the_sixth_healthy_one_relaxes() -> Result<()> {
    let custom = json!({"tighten": 0.25, "relax": 3, "healthy_intervals": 2, "latency_p95": "5s"});
    let proxy = Setup::new()?
        .controller()
        .limiter("usual", stepping(json!({})))
        .limiter("reset", stepping(json!({"healthy_intervals": 3, "latency_p95": "5s"})))
        .limiter("custom", merge(stepping(custom.clone()), json!({"ceiling": {"min": 100}})))
        .limiter(
            "burst",
            merge(stepping(custom), json!({"ceiling": {"rate": 0.4, "min": 0.01, "burst": 200}})),
        )
        .limiter(
            "quiet",
            merge(stepping(json!({})), merge(allowing(19), json!({"exempt_paths": ["/healthz"]}))),
        )
        .start()
        .await?;
    let limiters = proxy.limiters(["usual", "reset", "custom", "burst", "quiet"]).await?;
    for limiter in &limiters {
        limiter.code(&by("first")).await?;
        limiter.ceiling_reaches(|_| true).await?;
    }
    // With that first outcome, a batch could fill two intervals.
    pause(1.0).await;
    let [usual, reset, custom, burst, quiet] = &limiters;
    let play = async |limiter, intervals: &[(char, f64)]| {
        for (index, (kind, expected)) in intervals.iter().enumerate() {
            let call = match kind {
                'e' => failing(),
                's' => by("ann").with(script::HOLD_MS, "320"),
                _ => by("ann"),
            };
            let ceiling = interval_of(limiter, call).await?;
            assert!(
                (ceiling - expected).abs() < 0.011,
                "{}: interval {index} left {ceiling}, not {expected}",
                limiter.name
            );
        }
        anyhow::Ok(())
    };
    let usual_steps =
        [&[('s', 850.0), ('e', 722.5)][..], &[('h', 722.5); 5], &[('h', 758.625), ('h', 796.556)]]
            .concat();
    tokio::try_join!(
        play(usual, &usual_steps),
        play(
            reset,
            &[
                ('e', 850.0),
                ('h', 850.0),
                ('h', 850.0),
                ('e', 722.5),
                ('h', 722.5),
                ('h', 722.5),
                ('h', 758.625)
            ]
        ),
        play(
            custom,
            &[('e', 250.0), ('e', 100.0), ('h', 100.0), ('h', 300.0), ('h', 900.0), ('h', 1000.0)]
        ),
        async {
            play(burst, &[('e', 0.1)]).await?;
            let admitted = burst.race(100, |_| by("ann")).await?;
            assert!((50..=51).contains(&admitted), "a quarter of the burst is not {admitted}");
            Ok(())
        },
        async {
            // Too few outcomes, however many are rejected or exempt.
            pause(1.5).await;
            assert_eq!(quiet.race(80, |_| failing()).await?, 19);
            assert_eq!(interval_of(quiet, failing().to("/healthz")).await?, 1000.0);
            Ok(())
        },
    )?;
    usual.ceiling_reaches(|ceiling| ceiling == 797).await?;
    let lines = proxy.lines("tidegate usual: ceiling of upstream ");
    assert_eq!(lines.len(), 2, "one line for each change of direction: {lines:?}");
    assert!(lines[0].contains("1000/s -> 850/s: latency_p95 "), "{lines:?}");
    assert!(lines[1].contains("722.5/s -> 758.63/s: healthy"), "{lines:?}");
    proxy.logged("tidegate custom: ceiling of upstream 1000/s -> 250/s: error_rate ").await?;
    Ok(())
}

/// No request passes the filter, so only Envoy's stats can move these ceilings.
#[tokio::test]
async fn each_upstream_stat_tightens_the_ceiling() -> Result<()> {
    const ISTIO: &str = "outbound|8080||web.shop.svc.cluster.local";
    let clusters = ["slow", ISTIO, "reset", "crowded", "breaker", "well"];
    let mut setup = Setup::new()?
        .controller()
        .edit(|envoy| envoy.with(json!({"stats_flush_interval": "0.5s"})));
    let mut bypass = Listener::new("bypass");
    for (index, name) in clusters.iter().enumerate() {
        let limit = if *name == "breaker" { 10 } else { 1024 };
        let breakers = json!({"circuit_breakers": {"thresholds": [{"max_requests": limit, "max_connections": limit, "max_pending_requests": limit}]}});
        let cluster = merge(config::cluster(name, setup.upstream.address()), breakers);
        setup = setup.edit(|envoy| envoy.cluster(cluster));
        bypass = bypass.route(config::route(&format!("/{index}"), name));
    }
    let watching = |stats: Value| {
        stepping(
            json!({"interval": "1s", "min_samples": 5, "upstream_stats": merge(json!({"admin_cluster": ADMIN_CLUSTER}), stats)}),
        )
    };
    let proxy = setup
        .listener(bypass)
        .limiter(
            "stats",
            watching(json!({"clusters": ["slow", ISTIO, "reset", "breaker", "well"]})),
        )
        .limiter("sized", watching(json!({"clusters": ["crowded"], "concurrency": 10})))
        .start()
        .await?;
    let [bypass, stats, sized] = proxy.limiters(["bypass", "stats", "sized"]).await?;
    let _held =
        ["/3", "/4"].map(|path| bypass.begin(9, &nobody().to(path).with(script::PAUSE, "headers")));
    proxy.holding(18).await?;
    let calls = [
        nobody().with(script::HOLD_MS, "400"),
        failing(),
        nobody().with(script::RESET, "headers"),
        nobody(),
        nobody(),
        nobody(),
    ];
    let _flow =
        bypass.flow(120.0, move |index| calls[index % 6].clone().to(&format!("/{}", index % 6)));
    for (limiter, cluster, signal) in [
        (&stats, "slow", "latency_p95"),
        (&stats, ISTIO, "error_rate"),
        (&stats, "reset", "error_rate"),
        (&sized, "crowded", "saturation"),
        (&stats, "breaker", "saturation"),
    ] {
        proxy.logged(&format!("ceiling of {cluster} 1000/s -> 850/s: ")).await?;
        let floored = until(
            cluster,
            async || limiter.cluster(cluster).await,
            |seen| seen.ceiling == Some(600.0),
        )
        .await?;
        assert!(
            floored.changes.iter().any(|change| change.reason.starts_with(signal)),
            "{floored:?}"
        );
    }
    stats.reaches("upstream.slow.at_floor", |at_floor| at_floor == 1).await?;
    let well = stats.cluster("well").await?;
    assert_eq!(well.signals.error_rate, Some(0.0));
    assert!(well.ceiling > Some(700.0), "{well:?}");

    // A counter that starts again from zero is not a flood of errors.
    let reset = nobody().method("POST").to("/reset_counters").request();
    assert_eq!(
        tidegate_lab::Client::new(proxy.envoy.admin_address()).send(reset).await?.status(),
        200
    );
    pause(2.0).await;
    let well = stats.cluster("well").await?;
    assert!(well.changes.iter().all(|change| !change.reason.starts_with("error_rate")), "{well:?}");
    Ok(())
}
