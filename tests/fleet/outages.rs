//! Quotas while the store is not reachable and after, on a simulated clock.

use super::{UNEVEN, assert_admits, daily_quota, three_simulated, usual_quota};
use anyhow::Result;
use serde_json::json;
use tidegate_tests::fleet::sim::{Network, Sim};
use tidegate_tests::fleet::{Flow, Kind, Store, limiter};

#[tokio::test]
async fn replicas_keep_their_shares_and_rejoin_without_a_burst() -> Result<()> {
    for spread in [UNEVEN, &[1, 1, 1], &[1, 0, 0]] {
        let (mut store, mut sim) = three_simulated(usual_quota()).await?;
        let flow = Flow::new("ann", 160.0, spread);
        sim.run(8.0, std::slice::from_ref(&flow))?;
        sim.set_network(Network::Cut);
        assert_admits(&mut sim, &flow, 10.0, 50.0, 0.12);
        assert_admits(&mut sim, &flow, 90.0, 50.0, 0.06);
        assert!(!sim.status(0).fleet.unwrap().connected);
        store.run("FLUSHALL")?;
        sim.set_network(Network::GOOD);
        assert_admits(&mut sim, &flow, 3.0, 50.0, 0.15);
        assert_admits(&mut sim, &flow, 10.0, 50.0, 0.03);
        store.kill();
    }
    Ok(())
}

#[tokio::test]
async fn a_new_client_gets_an_even_split() -> Result<()> {
    let (_store, mut sim) = three_simulated(usual_quota()).await?;
    sim.set_network(Network::Cut);
    sim.run(2.0, &[])?;
    assert_eq!(sim.burst(1, "ann", 100), 34);
    assert_admits(&mut sim, &Flow::new("ann", 160.0, &[0, 1, 0]), 10.0, 50.0 / 3.0, 0.03);
    Ok(())
}

#[tokio::test]
async fn a_replica_that_never_reached_the_store_splits_as_configured() -> Result<()> {
    let mut config = daily_quota(100);
    config["fleet"] = json!({"replicas": 4});
    let (_store, mut sim) = three_simulated(config).await?;
    sim.join()?;
    sim.set_network(Network::Cut);
    sim.run(2.0, &[])?;
    assert_eq!(sim.burst(3, "ann", 100), 25);
    Ok(())
}

#[tokio::test]
async fn a_sync_whose_reply_was_lost_is_counted_once() -> Result<()> {
    let (_store, mut sim) = three_simulated(daily_quota(100)).await?;
    let before = sim.calls;
    assert_eq!(sim.burst(0, "ann", 30), 30);
    sim.proxies[0].network = Network::LosesReplies;
    sim.run(5.0, &[])?;
    assert!(sim.calls - before > 30 && sim.proxies[0].host.sum("fleet_sync_failures") > 5);
    sim.proxies[0].network = Network::GOOD;
    sim.run(2.0, &[])?;
    assert_eq!(sim.burst(1, "ann", 100), 70);
    Ok(())
}

#[tokio::test]
async fn a_long_window_is_exact_again_after_an_outage() -> Result<()> {
    let (_store, mut sim) = three_simulated(daily_quota(100)).await?;
    sim.set_network(Network::Cut);
    sim.run(2.0, &[])?;
    assert_eq!(sim.burst(0, "ann", 20) + sim.burst(1, "ann", 10), 30);
    sim.run(20.0, &[])?;
    sim.set_network(Network::GOOD);
    sim.run(3.0, &[])?;
    assert_eq!(sim.burst(0, "ann", 100), 70);
    Ok(())
}

#[tokio::test]
async fn an_outage_is_not_held_against_a_client_under_its_quota() -> Result<()> {
    let store = Store::start(Kind::Valkey).await?;
    let flows = [Flow::new("ann", 35.0, &[1, 1, 1])];
    for seed in 8..12 {
        let mut sim = Sim::new(&store, &limiter(usual_quota()), 3)?;
        sim.random.seed(seed);
        for (network, seconds) in
            [(Network::GOOD, 15.0), (Network::Cut, 15.0), (Network::GOOD, 5.0)]
        {
            sim.set_network(network);
            assert_eq!(sim.run(seconds, &flows)?[0].refused, 0, "seed {seed} at {}", sim.now);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_flush_gives_nothing_back() -> Result<()> {
    let (store, mut sim) = three_simulated(daily_quota(100)).await?;
    assert_eq!(sim.burst(0, "ann", 90), 90);
    sim.run(2.0, &[])?;
    store.run("FLUSHALL")?;
    let tally = sim.run(30.0, &[Flow::new("ann", 1.0, &[1, 1, 1])])?[0];
    assert!((10..=13).contains(&tally.admitted), "{tally:?}");
    Ok(())
}
