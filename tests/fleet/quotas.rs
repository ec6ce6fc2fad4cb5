//! Quotas while the store is reachable, on a simulated clock.

use super::{UNEVEN, assert_admits, daily_quota, three_simulated, usual_quota, with_each_store};
use anyhow::Result;
use proptest::collection::vec;
use proptest::prelude::{Just, Strategy, prop_oneof};
use serde_json::json;
use tidegate_tests::fleet::sim::{Network, Sim};
use tidegate_tests::fleet::{Flow, Kind, Store, limiter};
use tidegate_tests::for_all;

with_each_store!(a_heavy_client_gets_its_rate_however_it_is_spread);

async fn a_heavy_client_gets_its_rate_however_it_is_spread(kind: Kind) -> Result<()> {
    let store = Store::start(kind).await?;
    for (rate, burst, demand, spread) in [
        (50.0, 100, 160.0, UNEVEN),
        (50.0, 100, 160.0, &[1, 1, 1]),
        (50.0, 100, 1000.0, &[1, 1, 1]),
        (50.0, 5, 160.0, &[6, 3, 1]),
        (500.0, 50, 1600.0, UNEVEN),
    ] {
        let mut sim =
            Sim::new(&store, &limiter(json!({"client": {"rate": rate, "burst": burst}})), 3)?;
        let flow = Flow::new("ann", demand, spread);
        sim.run(6.0, std::slice::from_ref(&flow))?;
        assert_admits(&mut sim, &flow, 10.0, rate, 0.03);
    }
    Ok(())
}

#[tokio::test]
async fn a_client_under_its_quota_is_never_refused_wherever_it_jumps() -> Result<()> {
    let store = Store::start(Kind::Valkey).await?;
    let part = || prop_oneof![Just(0), 1..10usize];
    let spread = [part(), part(), part()].prop_filter("no traffic", |parts| *parts != [0; 3]);
    let jumps = vec((spread, 0.6..1.6), 12);
    for (rate, burst) in [(50.0, 100), (50.0, 2), (1000.0, 10), (2.0, 20)] {
        let config = limiter(json!({"client": {"rate": rate, "burst": burst}}));
        for_all(2, &jumps, |jumps| {
            let mut sim = Sim::new(&store, &config, 3).unwrap();
            for (spread, lasts) in jumps {
                let tally = sim.run(lasts, &[Flow::new("ann", 0.98 * rate, &spread)]).unwrap()[0];
                assert!(tally.admitted > 0 && tally.refused == 0, "{rate}/s: {tally:?}");
            }
        });
    }
    Ok(())
}

#[tokio::test]
async fn a_burst_at_every_replica_at_once_is_paid_back() -> Result<()> {
    let (_store, mut sim) = three_simulated(usual_quota()).await?;
    let at_once: usize = (0..3).map(|replica| sim.burst(replica, "ann", 200)).sum();
    assert_eq!(at_once, 300);
    let after = sim.run(10.0, &[Flow::new("ann", 160.0, &[1, 1, 1])])?[0];
    assert!((280..=330).contains(&after.admitted), "{after:?}");
    Ok(())
}

#[tokio::test]
async fn every_window_and_cost_counts() -> Result<()> {
    let rule = json!({"name": "dear", "match": {"path_prefix": "/"}, "cost": 5});
    let config = json!({"client": {"rate": 100, "windows": ["1000/day"]}, "rules": [rule]});
    let (_store, mut sim) = three_simulated(config).await?;
    let tally = sim.run(30.0, &[Flow::new("ann", 10.0, &[1, 1, 1])])?[0];
    assert!((200..=205).contains(&tally.admitted), "{tally:?}");
    Ok(())
}

#[tokio::test]
async fn a_quota_spent_slowly_at_one_replica_is_gone_at_the_others() -> Result<()> {
    let (_store, mut sim) = three_simulated(daily_quota(40)).await?;
    sim.run(25.0, &[Flow::new("ann", 2.0, &[1, 0, 0])])?;
    assert_eq!(sim.burst(1, "ann", 40), 0);
    Ok(())
}

#[tokio::test]
async fn a_new_replica_learns_of_every_debtor_unasked() -> Result<()> {
    let (_store, mut sim) = three_simulated(daily_quota(4)).await?;
    let clients: Vec<_> = (0..2000).map(|client| format!("client-{client}")).collect();
    for client in &clients {
        assert_eq!(sim.burst(0, client, 3), 3);
    }
    sim.run(1.0, &[])?;
    sim.join()?;
    sim.run(1.5, &[])?;
    assert!(clients.iter().all(|client| sim.burst(3, client, 4) == 1));
    Ok(())
}

#[tokio::test]
async fn a_slow_store_still_holds_the_rate() -> Result<()> {
    let (_store, mut sim) = three_simulated(usual_quota()).await?;
    sim.set_network(Network::Delays(0.2));
    let flow = Flow::new("ann", 160.0, &[1, 1, 1]);
    sim.run(6.0, std::slice::from_ref(&flow))?;
    assert_admits(&mut sim, &flow, 20.0, 50.0, 0.05);
    Ok(())
}

#[tokio::test]
async fn calls_do_not_grow_with_requests() -> Result<()> {
    let (store, _) = three_simulated(usual_quota()).await?;
    let traffic = |rate| {
        let mut sim = Sim::new(&store, &limiter(usual_quota()), 3)?;
        sim.run(2.0, &[Flow::new("ann", rate, &[1, 1, 1])])?;
        anyhow::Ok((sim.calls, sim.longest_call))
    };
    let (light, heavy) = (traffic(300.0)?, traffic(6000.0)?);
    assert!(heavy.0 <= light.0 + 6 && heavy.1 == light.1, "{light:?} {heavy:?}");
    Ok(())
}

#[tokio::test]
async fn a_flood_of_new_keys_is_bounded_and_does_not_hide_a_heavy_client() -> Result<()> {
    let (_store, mut sim) = three_simulated(usual_quota()).await?;
    // A round trip of 0.3 s carries about 3,400 buckets a second, and the flood brings 8,000.
    sim.set_network(Network::Delays(0.15));
    let (flows, mut key) = ([Flow::new("ann", 160.0, UNEVEN)], 0);
    let mut flood = |sim: &mut Sim| {
        for _ in 0..40 {
            key += 1;
            assert!(sim.request(0, &key.to_string()));
        }
    };
    sim.run_with(3.0, &flows, &mut flood)?;
    let tally = sim.run_with(5.0, &flows, &mut flood)?[0];
    assert!((220..=280).contains(&tally.admitted), "{tally:?}");
    // A call carries at most 1,024 buckets, of about 110 bytes each, and the script.
    assert!(sim.longest_call < 120_000, "{}", sim.longest_call);
    let backlog = sim.status(0).fleet.unwrap().backlog;
    assert!((1000..=50_000).contains(&backlog), "{backlog}");
    Ok(())
}
