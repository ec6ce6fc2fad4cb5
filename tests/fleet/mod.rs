//! Accuracy is tested on a simulated clock. Real Envoys are asked only what no clock can change.

mod access;
mod ceilings;
mod cluster;
mod costs;
mod envoys;
mod limits;
mod mixed;
mod orders;
mod outages;
mod quotas;
mod recovery;
mod sentinel;
mod terms;
mod windows;

use anyhow::Result;
use serde_json::{Value, json};
use tidegate_tests::fleet::sim::Sim;
use tidegate_tests::fleet::{Flow, Kind, Replica, Store, limiter};

const UNEVEN: &[usize] = &[90, 5, 5];

/// Declares a test that runs once with each store.
macro_rules! with_each_store {
    ($($test:ident),*) => {$(
        mod $test {
            #[tokio::test]
            async fn redis() -> anyhow::Result<()> {
                super::$test(tidegate_tests::fleet::Kind::Redis).await
            }
            #[tokio::test]
            async fn valkey() -> anyhow::Result<()> {
                super::$test(tidegate_tests::fleet::Kind::Valkey).await
            }
        }
    )*};
}
pub(crate) use with_each_store;

async fn three_simulated(patch: Value) -> Result<(Store, Sim)> {
    let store = Store::start(Kind::Valkey).await?;
    let sim = Sim::new(&store, &limiter(patch), 3)?;
    Ok((store, sim))
}

fn usual_quota() -> Value {
    json!({"client": {"rate": 50, "burst": 100}})
}

/// So slow to refill that no token comes back during a test.
fn daily_quota(count: u32) -> Value {
    json!({"client": {"rate": format!("{count}/day")}})
}

/// Runs `flow`, and checks the rate admitted.
#[track_caller]
fn assert_admits(sim: &mut Sim, flow: &Flow, seconds: f64, rate: f64, tolerance: f64) {
    let tally = sim.run(seconds, std::slice::from_ref(flow)).unwrap()[0];
    let admitted = f64::from(tally.admitted) / seconds;
    assert!((admitted / rate - 1.0).abs() <= tolerance, "admitted {admitted}/s, not {rate}/s");
}

/// With a daily quota of 40, shows that what a client spends at `first` is gone at `second`.
async fn assert_shared(first: &Replica, second: &Replica, client: &str) -> Result<()> {
    for (replica, count, admitted) in [(first, 30, 30), (second, 1, 1), (second, 30, 9)] {
        first.synced().await?;
        second.synced().await?;
        assert_eq!(replica.admitted(client, count).await?, admitted);
    }
    Ok(())
}
