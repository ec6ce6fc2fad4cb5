//! Stacked limits across a fleet.

use super::envoys::patient;
use super::{assert_shared, three_simulated};
use serde_json::json;
use tidegate_lab::Upstream;
use tidegate_tests::Result;
use tidegate_tests::fleet::{Flow, Kind, Replica, Store};

#[tokio::test]
async fn a_refused_user_leaves_the_shared_limit_to_the_others() -> Result<()> {
    let all = json!({"name": "all", "key": "everyone", "rate": "300/day"});
    let config = json!({"client": {"rate": "200/day"}, "limits": [all]});
    let (_store, mut sim) = three_simulated(config).await?;
    let first = sim.run(20.0, &[Flow::new("ann", 30.0, &[1, 1, 1])])?[0].admitted;
    let second = sim.run(20.0, &[Flow::new("bob", 10.0, &[1, 1, 1])])?[0].admitted;
    assert!(
        (200..=210).contains(&first) && (300..=305).contains(&(first + second)),
        "{first} {second}"
    );
    Ok(())
}

#[tokio::test]
async fn real_proxies_share_a_limit() -> Result<()> {
    let (store, upstream) = (Store::start(Kind::Valkey).await?, Upstream::instant()?);
    let mut config = patient(1000);
    config["limits"] = json!([{"name": "all", "key": "everyone", "rate": "40/day"}]);
    let join = || Replica::join(&config, upstream.address(), store.address(), false);
    let (first, second) = (join().await?, join().await?);
    assert_shared(&first, &second, "ann").await?;
    assert_eq!(second.admitted("bob", 5).await?, 0);
    Ok(())
}
