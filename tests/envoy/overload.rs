//! Who is shed when the ceiling binds.

use tidegate_tests::*;

fn by_priority(more: Value) -> Value {
    let rule = |name: &str| json!({"name": name, "match": {"path_prefix": format!("/{name}")}, "priority": name});
    merge(keyed(more), json!({"rules": [rule("critical"), rule("sheddable")]}))
}

/// Offers 240 a second where there is room for 80, and tallies from critical down to sheddable.
async fn overload_threefold(limiter: &Limiter) -> Result<(Tally, Tally, Tally)> {
    let [critical, normal, sheddable] = [(25.0, "/critical"), (85.0, "/"), (130.0, "/sheddable")]
        .map(|(rate, path)| limiter.crowd(rate, move |call| call.to(path)));
    sheddable.settles("shedding", |tally| tally.refused > 0.7 && tally.failed == 0).await?;
    pause(1.0).await;
    let tallies = tokio::try_join!(critical.next(4.0), normal.next(4.0), sheddable.next(4.0))?;
    let (critical, normal, sheddable) = &tallies;
    assert!(
        critical.served == 1.0 && normal.served > 0.35 && sheddable.served < 0.1,
        "{tallies:?}"
    );
    Ok(tallies)
}

#[tokio::test]
async fn sheddable_goes_first_and_critical_loses_nothing() -> Result<()> {
    let setup = Setup::new()?
        .limiter("pinned", by_priority(pinned(80, 80)))
        .limiter("auto", by_priority(json!({})));
    let proxy = setup.start().await?;
    let [pinned, auto] = proxy.limiters(["pinned", "auto"]).await?;
    overload_threefold(&pinned).await?;
    proxy.upstream.set(serving(8, 100.0))?;
    auto.crowd(30.0, |call| call).next(2.0).await?;
    overload_threefold(&auto).await.map(drop)
}

#[tokio::test]
async fn shares_are_fair_across_workers() -> Result<()> {
    let ceiling = || keyed(pinned(60, 60));
    let proxy = Setup::new()?
        .workers(4)
        .limiter("noisy", ceiling())
        .limiter("weights", merge(ceiling(), json!({"overrides": [{"key": "large", "weight": 3}], "client": {"anonymous": {"weight": 0.5}}})))
        .limiter("retries", ceiling())
        .start()
        .await?;
    let [noisy, weights, retries] = proxy.limiters(["noisy", "weights", "retries"]).await?;
    // Each flow with the least and the most of it that should be served.
    let flows = [
        ("quiet", noisy.crowd(20.0, |call| call), 0.98..=1.0),
        ("noisy", noisy.flow(125.0, |_| by("noisy")), 0.24..=0.5),
        ("large", weights.flow(80.0, |_| by("large")), 0.4..=0.7),
        ("small", weights.flow(80.0, |_| by("small")), 0.11..=0.26),
        ("anonymous", weights.flow(80.0, |_| nobody()), 0.03..=0.13),
        (
            "first attempts",
            retries.crowd(40.0, |call| call.with("x-envoy-attempt-count", "1")),
            0.9..=1.0,
        ),
        (
            "retries",
            retries.crowd(100.0, |call| call.with("x-envoy-attempt-count", "2")),
            0.1..=0.35,
        ),
    ];
    pause(4.0).await;
    let tallies =
        futures_util::future::try_join_all(flows.iter().map(|(_, flow, _)| flow.next(4.0))).await?;
    for ((name, _, served), tally) in flows.iter().zip(&tallies) {
        assert!(served.contains(&tally.served), "{name}: {tally:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_flood_of_new_ids_starves_neither_regulars_nor_a_newcomer() -> Result<()> {
    let proxy = Setup::new()?.limiter("flood", keyed(pinned(60, 60))).start().await?;
    let limiter = proxy.limiter("flood").await?;
    let regulars = limiter.crowd(30.0, |call| call);
    pause(2.0).await;
    let flood = limiter.flow(250.0, |index| by(format!("flood-{}", index / 2)));
    flood.settles("shedding", |tally| tally.refused > 0.7).await?;
    let newcomer = async {
        let mut codes = Vec::new();
        for _ in 0..3 {
            codes.push(limiter.code(&by("newcomer")).await?);
            pause(1.0).await;
        }
        Ok(codes)
    };
    let (regulars, codes) = tokio::try_join!(regulars.next(3.0), newcomer)?;
    assert!(regulars.served > 0.95 && codes.contains(&200), "{regulars:?} {codes:?}");
    Ok(())
}
