//! A client's terms change, while Redis holds its debt. On a simulated clock.

use super::three_simulated;
use serde_json::{Value, json};
use tidegate::testing::{ID, header};
use tidegate_tests::Result;
use tidegate_tests::fleet::limiter;
use tidegate_tests::fleet::sim::Sim;

/// The wait that each replica tells the client of, once it has heard from Redis.
fn longest_wait(sim: &mut Sim) -> Result<f64> {
    for _ in 0..3 {
        (0..3).for_each(|replica| assert_eq!(sim.burst(replica, "ann", 1), 0));
        sim.run(0.5, &[])?;
    }
    let wait = |replica: usize| {
        let reply = sim.proxies[replica].rejection(&[(":path", "/"), (ID, "ann")]);
        header(&reply, "retry-after").unwrap().parse::<f64>().unwrap()
    };
    Ok((0..3).map(wait).fold(0.0, f64::max))
}

fn change_to(sim: &mut Sim, client: &Value) -> Result<()> {
    (0..3).for_each(|replica| sim.update(replica, &limiter(json!({"client": client}))));
    sim.run(1.5, &[]).map(drop)
}

#[tokio::test]
async fn smaller_terms_cut_the_debt_and_larger_ones_bring_it_back() -> Result<()> {
    let large = json!({"rate": "500/day", "burst": 5000});
    for (small, token_time) in
        [(json!({"rate": "100/day"}), 864.0), (json!({"rate": "500/day", "burst": 50}), 172.8)]
    {
        let (_store, mut sim) = three_simulated(json!({"client": large})).await?;
        assert_eq!(sim.burst(0, "ann", 2000), 2000);
        sim.run(2.0, &[])?;
        change_to(&mut sim, &small)?;
        let wait = longest_wait(&mut sim)?;
        assert!(wait <= 1.2 * token_time, "{small}: {wait}");

        change_to(&mut sim, &large)?;
        sim.join()?;
        sim.run(2.0, &[])?;
        assert_eq!(sim.burst(1, "ann", 1), 1);
        sim.run(1.0, &[])?;
        assert_eq!(sim.burst(3, "ann", 1), 1);
        sim.run(1.0, &[])?;
        assert_eq!(sim.burst(3, "ann", 5000), 2998, "{small}");
    }
    Ok(())
}
