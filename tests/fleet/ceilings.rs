//! The shared ceiling and the operator's cap, on a simulated clock.

use super::{UNEVEN, assert_admits, three_simulated};
use anyhow::Result;
use serde_json::{Value, json};
use tidegate_tests::fleet::sim::{Network, Sim};
use tidegate_tests::fleet::{CAP_KEY, Flow};

fn fixed_ceiling(scope: &str) -> Value {
    json!({"ceiling": {"scope": scope, "rate": 300, "burst": 60}, "adapt": {"policy": "off"}})
}

fn ceiling(sim: &Sim, replica: usize) -> f64 {
    sim.status(replica).upstreams[0].ceiling.unwrap()
}

fn settle(sim: &mut Sim, seconds: f64, rate: f64, spread: &[usize]) -> Result<Flow> {
    let flow = Flow::new("ann", rate, spread);
    sim.run(seconds, std::slice::from_ref(&flow))?;
    Ok(flow)
}

#[tokio::test]
async fn the_ceiling_is_divided_by_demand_as_replicas_come_and_go() -> Result<()> {
    let (_store, mut sim) = three_simulated(fixed_ceiling("fleet")).await?;
    let flow = settle(&mut sim, 2.0, 900.0, UNEVEN)?;
    assert_admits(&mut sim, &flow, 3.0, 300.0, 0.05);
    assert!((245.0..280.0).contains(&ceiling(&sim, 0)));

    sim.join()?;
    let flow = settle(&mut sim, 2.0, 900.0, &[1, 1, 1, 3])?;
    assert_admits(&mut sim, &flow, 2.0, 300.0, 0.05);
    assert!((130.0..170.0).contains(&ceiling(&sim, 3)));

    sim.proxies.pop();
    let flow = settle(&mut sim, 2.0, 900.0, &[1, 1, 1])?;
    assert_admits(&mut sim, &flow, 2.0, 300.0, 0.05);
    assert_eq!(sim.status(0).fleet.unwrap().replicas, 3);
    Ok(())
}

#[tokio::test]
async fn shares_of_the_ceiling_outlast_the_store() -> Result<()> {
    let (store, mut sim) = three_simulated(fixed_ceiling("fleet")).await?;
    let flow = settle(&mut sim, 3.0, 900.0, UNEVEN)?;
    sim.set_network(Network::Cut);
    assert_admits(&mut sim, &flow, 20.0, 300.0, 0.05);
    store.run("FLUSHALL")?;
    sim.set_network(Network::GOOD);
    for _ in 0..4 {
        assert_admits(&mut sim, &flow, 0.5, 300.0, 0.1);
    }
    Ok(())
}

#[tokio::test]
async fn max_bounds_the_fleet_under_the_default_policy() -> Result<()> {
    let config =
        json!({"ceiling": {"scope": "fleet", "rate": 200, "burst": 60, "min": 100, "max": 400}});
    let (_store, mut sim) = three_simulated(config).await?;
    let flow = settle(&mut sim, 10.0, 900.0, &[5, 3, 2])?;
    assert_admits(&mut sim, &flow, 3.0, 400.0, 0.05);
    Ok(())
}

#[tokio::test]
async fn sidecars_keep_their_own_ceilings() -> Result<()> {
    let (_store, mut sim) = three_simulated(fixed_ceiling("replica")).await?;
    let flow = settle(&mut sim, 1.0, 1500.0, &[1, 1, 1])?;
    assert_admits(&mut sim, &flow, 2.0, 900.0, 0.03);
    Ok(())
}

#[tokio::test]
async fn a_cap_is_obeyed_within_a_second_and_ends_even_with_the_store_gone() -> Result<()> {
    for config in [fixed_ceiling("fleet"), fixed_ceiling("replica"), json!({})] {
        let (store, mut sim) = three_simulated(config).await?;
        let flow = settle(&mut sim, 3.0, 250.0, &[6, 3, 1])?;
        store.run(&format!("SET {CAP_KEY} 100 EX 60"))?;
        sim.run(1.0, std::slice::from_ref(&flow))?;
        assert_admits(&mut sim, &flow, 2.0, 100.0, 0.08);
        sim.set_network(Network::Cut);
        assert_admits(&mut sim, &flow, 5.0, 100.0, 0.08);
        sim.run(60.0, &[])?;
        assert_admits(&mut sim, &flow, 2.0, 250.0, 0.1);
    }
    Ok(())
}

#[tokio::test]
async fn a_cap_that_is_no_number_is_reported_and_ignored() -> Result<()> {
    for command in ["SET KEY lots", "SET KEY -5", "SET KEY nan", "LPUSH KEY 5"] {
        let (store, mut sim) = three_simulated(json!({})).await?;
        store.run(&command.replace("KEY", CAP_KEY))?;
        assert_admits(&mut sim, &Flow::new("ann", 100.0, UNEVEN), 2.0, 100.0, 0.01);
        assert!(sim.proxies[0].host.sum("fault.fleet_cap") > 0, "{command}");
    }
    Ok(())
}
