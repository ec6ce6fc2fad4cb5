//! Buckets admit exactly what they hold, however the workers race.

use std::time::Instant;
use tidegate_tests::*;

#[tokio::test]
async fn racing_workers_admit_exactly_the_burst() -> Result<()> {
    let proxy = Setup::new()?
        .workers(4)
        .limiter("quota", allowing(300))
        .limiter("first", allowing(1))
        .limiter("ceiling", keyed(pinned("1/day", 300)))
        .limiter("auto", keyed(json!({"ceiling": {"max": "1/day", "burst": 300}})))
        .limiter("leased", keyed(pinned(100, 300)))
        .start()
        .await?;
    let [quota, first, ceiling, auto, leased] =
        proxy.limiters(["quota", "first", "ceiling", "auto", "leased"]).await?;

    assert_eq!(quota.race(900, |_| by("ann")).await?, 300);
    assert_eq!(proxy.upstream.received(), 300);
    quota.counts("default", "admitted", "ok", 300).await?;
    quota.counts("default", "rejected", "quota", 600).await?;

    assert_eq!(first.race(1600, |index| by((index / 8).to_string())).await?, 200);

    assert_eq!(ceiling.race(900, |index| by((index % 30).to_string())).await?, 300);
    ceiling.counts("default", "rejected", "ceiling", 600).await?;
    assert_eq!(auto.race(900, |_| by("ann")).await?, 300);

    // At this rate workers lease tokens ahead.
    let began = Instant::now();
    let admitted = leased.race(1500, |_| by("ann")).await? as f64;
    let most = 300.0 + 100.0 * began.elapsed().as_secs_f64();
    assert!((300.0..=most).contains(&admitted), "{admitted} of at most {most}");

    for limiter in [quota, first, ceiling, auto, leased] {
        assert_eq!(limiter.faults().await?, [""; 0]);
    }
    Ok(())
}

#[tokio::test]
async fn a_rejection_takes_nothing_from_another_level() -> Result<()> {
    let two_clusters = |name, config| {
        Listener::new(name).filters([filter(name, config)]).route(config::route("/other", "other"))
    };
    let single = merge(pinned("1/day", 10), json!({"ceiling": {"per": "limiter"}}));
    let proxy = Setup::new()?
        .cluster("other")
        .listener(two_clusters("each", merge(allowing(7), pinned("1/day", 10))))
        .listener(two_clusters("single", single))
        .start()
        .await?;
    let [each, single] = proxy.limiters(["each", "single"]).await?;

    assert_eq!(each.race(50, |_| by("ann")).await?, 7);
    assert_eq!(each.race(50, |_| by("bob")).await?, 3, "ann's rejections spent the ceiling");
    assert_eq!(
        each.spend(&by("bob").to("/other")).await?,
        4,
        "the ceiling's rejections spent bob's quota"
    );

    assert_eq!(single.race(6, |_| nobody()).await?, 6);
    assert_eq!(single.spend(&nobody().to("/other")).await?, 4);
    Ok(())
}

#[tokio::test]
async fn rates_hold_from_one_a_day_to_ten_million_a_second() -> Result<()> {
    let rules = json!([
        {"name": "daily", "match": {"path_prefix": "/daily"}, "rate": "1/day"},
        {"name": "vast", "match": {"path_prefix": "/vast"}, "rate": 1e7, "burst": 5_000_000, "cost": 1_000_000},
        {"name": "usual", "rate": 10, "burst": 5},
    ]);
    let proxy = Setup::new()?.limiter("rates", keyed(json!({"rules": rules}))).start().await?;
    let limiter = proxy.limiter("rates").await?;

    assert_eq!(limiter.spend(&by("ann").to("/daily")).await?, 1);
    let refused = limiter.send(&by("ann").to("/daily")).await?;
    let wait: u32 = refused.header("retry-after").unwrap().parse()?;
    assert!((86_300..=86_400 * 6 / 5 + 1).contains(&wait), "{wait}");

    // Both give five requests at once and ten a second.
    for path in ["/vast", "/"] {
        let (began, mut admitted) = (Instant::now(), 0.0);
        while began.elapsed().as_secs_f64() < 2.5 {
            admitted += limiter.spend(&by("ann").to(path)).await? as f64;
            pause(0.02).await;
        }
        let due = 5.0 + 10.0 * began.elapsed().as_secs_f64();
        assert!((0.8 * due..=due).contains(&admitted), "{path}: {admitted} of {due}");
    }
    Ok(())
}
