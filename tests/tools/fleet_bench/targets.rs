//! Three real Envoys under steady, open-loop traffic.

use anyhow::Result;
use futures_util::future::try_join_all;
use serde_json::json;
use std::time::Duration;
use tidegate_lab::Upstream;
use tidegate_tests::fleet::{CAP_KEY, Flow, Kind, Replica, Store, Tally, limiter};
use tokio::time::{Instant, sleep_until};

const UNEVEN: &[usize] = &[90, 5, 5];

async fn drive(replicas: &[Replica], flow: &Flow, seconds: f64) -> Result<Tally> {
    let (began, mut random) = (Instant::now(), fastrand::Rng::new());
    let requests = (0..(flow.rate * seconds) as u32).map(|index| {
        let replica = &replicas[flow.pick(&mut random)];
        async move {
            sleep_until(began + Duration::from_secs_f64(f64::from(index) / flow.rate)).await;
            replica.admitted(&flow.client, 1).await
        }
    });
    let mut tally = Tally::default();
    for admitted in try_join_all(requests).await? {
        tally.count(admitted == 1);
    }
    Ok(tally)
}

/// Sends `flow` for `lead` seconds, then prints the rate admitted over `seconds`.
async fn show(
    what: &str,
    replicas: &[Replica],
    flow: &Flow,
    (lead, seconds): (f64, f64),
    wanted: f64,
) -> Result<()> {
    drive(replicas, flow, lead).await?;
    let rate = f64::from(drive(replicas, flow, seconds).await?.admitted) / seconds;
    println!(
        "  {what}: {rate:.1}/s over {seconds} s, {:+.1}% from {wanted}/s",
        100.0 * (rate / wanted - 1.0)
    );
    Ok(())
}

pub async fn run(kind: Kind) -> Result<()> {
    let (mut store, upstream) = (Store::start(kind).await?, Upstream::instant()?);
    quotas(&mut store, &upstream).await?;
    ceilings(&store, &upstream).await
}

async fn quotas(store: &mut Store, upstream: &Upstream) -> Result<()> {
    let config = limiter(json!({"client": {"rate": 50, "burst": 100}}));
    let mut replicas = Replica::three(&config, upstream.address(), store.address()).await?;
    let heavy = Flow::new("heavy", 160.0, UNEVEN);
    show("160/s spread 90/5/5", &replicas, &heavy, (2.0, 10.0), 50.0).await?;
    store.kill();
    show("from when the store is killed", &replicas, &heavy, (0.0, 10.0), 50.0).await?;
    store.restart().await?;
    show("from when it restarts, empty", &replicas, &heavy, (0.0, 3.0), 50.0).await?;

    let mut refused = 0;
    for spread in [UNEVEN, &[0, 1, 0], &[0, 0, 1], &[1, 0, 0], &[1, 1, 1]] {
        refused += drive(&replicas, &Flow::new("modest", 49.0, spread), 2.0).await?.refused;
    }
    println!("  49/s, jumping between replicas for 10 s: {refused} refused");

    let senders = replicas.iter().cycle().take(30).map(|replica| replica.admitted("sudden", 30));
    let began = Instant::now();
    let admitted: usize = try_join_all(senders).await?.iter().sum();
    println!(
        "  900 requests to all three in {:.0?}: {admitted} admitted, with a burst of 100",
        began.elapsed()
    );

    let joiner = Replica::join(&config, upstream.address(), store.address(), false).await?;
    drive(&replicas, &heavy, 3.0).await?;
    replicas.push(joiner);
    show(
        "2 s after a fourth replica takes most of it",
        &replicas,
        &Flow::new("heavy", 160.0, &[1, 1, 1, 7]),
        (2.0, 4.0),
        50.0,
    )
    .await?;
    replicas.pop();
    show("2 s after that one dies", &replicas, &heavy, (2.0, 4.0), 50.0).await
}

async fn ceilings(store: &Store, upstream: &Upstream) -> Result<()> {
    let config = limiter(
        json!({"ceiling": {"scope": "fleet", "rate": 200, "burst": 60}, "adapt": {"policy": "off"}}),
    );
    let mut replicas = Replica::three(&config, upstream.address(), store.address()).await?;
    let flow = |spread| Flow::new("any", 400.0, spread);
    show("a shared ceiling, 400/s spread 60/40/0", &replicas, &flow(&[6, 4, 0]), (2.0, 4.0), 200.0)
        .await?;
    show("2 s after the third joins in", &replicas, &flow(&[1, 1, 2]), (2.0, 2.0), 200.0).await?;
    replicas.pop();
    show("2 s after it dies", &replicas, &flow(&[6, 4]), (2.0, 2.0), 200.0).await?;
    store.run(&format!("SET {CAP_KEY} 80 EX 60"))?;
    show("1 s after a cap is set", &replicas, &flow(&[6, 4]), (1.0, 2.0), 80.0).await
}
