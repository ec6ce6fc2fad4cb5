//! Windows across a fleet: one count for each period.

use super::envoys::patient;
use super::{assert_shared, three_simulated};
use serde_json::{Value, json};
use tidegate_lab::Upstream;
use tidegate_tests::Result;
use tidegate_tests::fleet::sim::{Network, Sim};
use tidegate_tests::fleet::{Flow, Kind, Replica, Store};

const COUNTS: &str = "KEYS tidegate:v1:{api}:????????????????:????????";

fn capped(window: &str) -> Value {
    json!({"client": {"windows": [window]}})
}

/// What is left for the client at a replica, once that has heard from Redis.
fn left_at(sim: &mut Sim, replica: usize) -> Result<usize> {
    let first = sim.burst(replica, "ann", 1);
    sim.run(1.0, &[])?;
    Ok(first + sim.burst(replica, "ann", 1000))
}

#[tokio::test]
async fn each_period_admits_its_count_however_the_client_is_spread() -> Result<()> {
    for spread in [&[1, 1, 1], &[90, 5, 5]] {
        let (_store, mut sim) = three_simulated(capped("100/10s")).await?;
        sim.run(10.0 - sim.now % 10.0 - 0.01, &[])?;
        for _ in 0..4 {
            let tally = sim.run(10.0, &[Flow::new("ann", 25.0, spread)])?[0];
            assert!((100..=106).contains(&tally.admitted), "{tally:?}");
        }
        for _ in 0..3 {
            assert_eq!(sim.run(10.0, &[Flow::new("ann", 9.5, spread)])?[0].refused, 0);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_count_outlasts_a_flush_and_expires_with_its_period() -> Result<()> {
    let (store, mut sim) = three_simulated(capped("100/h")).await?;
    assert_eq!(sim.burst(0, "ann", 60), 60);
    sim.run(1.0, &[])?;
    store.run("FLUSHALL")?;
    sim.run(4.0, &[])?;
    let keys: Vec<String> = store.ask(COUNTS)?;
    // The simulation adds 600 s to every expiry.
    let lasts = store.ask::<f64>(&format!("TTL {}", keys[0]))? - 600.0;
    assert!((lasts - (3600.0 - sim.now)).abs() < 60.0, "{lasts}");
    sim.join()?;
    assert_eq!(left_at(&mut sim, 3)?, 40);
    Ok(())
}

#[tokio::test]
async fn what_was_spent_in_an_outage_counts_only_in_its_own_period() -> Result<()> {
    for (outage, left) in [(3.0, 80), (25.0, 100)] {
        let (_store, mut sim) = three_simulated(capped("100/20s")).await?;
        sim.set_network(Network::Cut);
        sim.run(2.0, &[])?;
        assert_eq!(sim.burst(0, "ann", 20), 20);
        sim.run(outage, &[])?;
        sim.set_network(Network::GOOD);
        sim.run(2.0, &[])?;
        assert_eq!(left_at(&mut sim, 0)?, left);
    }
    Ok(())
}

#[tokio::test]
async fn a_debt_that_0_1_0_left_in_redis_becomes_the_count() -> Result<()> {
    let (store, mut sim) = three_simulated(capped("100/day")).await?;
    assert_eq!(sim.burst(0, "ann", 1), 1);
    sim.run(1.0, &[])?;
    let keys: Vec<String> = store.ask(COUNTS)?;
    // Ten of the 80 have been repaid since it was stored.
    let bucket = [80.0, 0.0, 100.0 / 86_400.0, sim.now - 8600.0].map(f64::to_le_bytes).concat();
    redis::cmd("SET").arg(&keys[0]).arg(bucket).exec(&mut store.connect()?)?;
    assert_eq!(left_at(&mut sim, 1)?, 29);
    Ok(())
}

#[tokio::test]
async fn a_count_outlasts_the_restart_of_every_proxy() -> Result<()> {
    let (store, upstream) = (Store::start(Kind::Redis).await?, Upstream::instant()?);
    let mut config = patient(1000);
    config["client"]["windows"] = json!(["40/month"]);
    let join = || Replica::join(&config, upstream.address(), store.address(), false);
    let (first, second) = (join().await?, join().await?);
    assert_shared(&first, &second, "ann").await?;
    second.synced().await?;
    drop((first, second));
    let fresh = join().await?;
    fresh.synced().await?;
    assert_eq!((fresh.admitted("ann", 5).await?, fresh.admitted("bob", 50).await?), (0, 40));
    Ok(())
}
