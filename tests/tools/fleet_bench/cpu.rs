//! A proxy in a fleet and one alone take short turns under closed-loop load.

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use serde_json::{Value, json};
use std::cell::Cell;
use std::time::Duration;
use tidegate_lab::Upstream;
use tidegate_lab::model::percentile;
use tidegate_tests::fleet::{Kind, Replica, Store, bootstrap, limiter, redis_cluster};

const ROUNDS: usize = 31;
const REQUESTS: usize = 5_000;
const CONNECTIONS: usize = 32;

/// Microseconds of the proxy's CPU for each request of one turn.
async fn turn(replica: &Replica, clients: usize) -> Result<f64> {
    let clock = clock_getcpuclockid(Pid::from_raw(replica.envoy.pid().try_into()?))?;
    let (before, sent) = (Duration::from(clock.now()?), Cell::new(0));
    let send = async |_| {
        while sent.get() < REQUESTS {
            let client = sent.replace(sent.get() + 1) % clients;
            ensure!(
                replica.admitted(&format!("client-{client}"), 1).await? == 1,
                "a request was refused"
            );
        }
        Ok(())
    };
    try_join_all((0..CONNECTIONS).map(send)).await?;
    // The turn's last sync is part of its cost.
    tokio::time::sleep(Duration::from_millis(150)).await;
    Ok((Duration::from(clock.now()?) - before).as_secs_f64() * 1e6 / REQUESTS as f64)
}

pub async fn run(kind: Kind) -> Result<()> {
    let (store, upstream) = (Store::start(kind).await?, Upstream::instant()?);
    let in_fleet =
        limiter(json!({"client": {"rate": 100_000, "burst": 200_000}, "adapt": {"policy": "off"}}));
    let mut alone = in_fleet.clone();
    alone["fleet"] = Value::Null;
    let start = async |config| {
        let proxy = bootstrap(config, upstream.address(), true, |plugin| plugin).workers(1);
        Replica::start(proxy.cluster(redis_cluster(store.address())?)).await
    };
    let (in_fleet, alone) = (start(&in_fleet).await?, start(&alone).await?);
    for _ in 0..3 {
        turn(&in_fleet, 100).await?;
        turn(&alone, 100).await?;
    }
    for clients in [100, REQUESTS] {
        let (mut costs, mut ratios) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let cost = turn(&alone, clients).await?;
            costs.push(cost);
            ratios.push(turn(&in_fleet, clients).await? / cost);
        }
        let [low, median, high] =
            [0.25, 0.5, 0.75].map(|share| percentile(&mut ratios, share).unwrap_or(f64::NAN));
        let cost = percentile(&mut costs, 0.5).unwrap_or(f64::NAN);
        println!(
            "  {clients} clients: {cost:.1} µs alone, {median:.3} times that in a fleet (middle half {low:.3} to {high:.3})"
        );
    }
    ensure!(in_fleet.fleet().await?.connected, "the proxy was not syncing");
    in_fleet.envoy.ensure_tidegate_ran().await?;
    alone.envoy.ensure_tidegate_ran().await
}
