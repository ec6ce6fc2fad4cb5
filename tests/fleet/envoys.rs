//! The built module in real Envoys.

use super::{assert_shared, daily_quota, with_each_store};
use anyhow::Result;
use serde_json::json;
use std::ops::RangeInclusive;
use tidegate_lab::{Port, Upstream, eventually};
use tidegate_tests::fleet::{CAP_KEY, Kind, Replica, Store, limiter};

with_each_store!(one_quota_outlasts_a_replica, no_failure_of_the_store_fails_a_request);

/// A busy machine must not pass for a slow store.
pub fn patient(count: u32) -> serde_json::Value {
    let mut config = limiter(daily_quota(count));
    config["fleet"]["timeout"] = json!("5s");
    config
}

async fn one_quota_outlasts_a_replica(kind: Kind) -> Result<()> {
    let (store, upstream, config) = (Store::start(kind).await?, Upstream::instant()?, patient(40));
    let mut replicas = Replica::three(&config, upstream.address(), store.address()).await?;
    assert_shared(&replicas[0], &replicas[1], "key-of-ann").await?;
    replicas[1].synced().await?;
    replicas[1] = Replica::join(&config, upstream.address(), store.address(), false).await?;
    for replica in &replicas {
        replica.synced().await?;
        assert_eq!(replica.admitted("key-of-ann", 10).await?, 0);
        assert_eq!(replica.admitted("key-of-bob", 10).await?, 10);
        replica.envoy.ensure_tidegate_ran().await?;
    }

    let keys: Vec<String> = store.ask("KEYS *")?;
    assert!(keys.len() > 3);
    for key in keys {
        assert!(key.starts_with("tidegate:v1:{api}:"), "{key}");
        assert!(store.ask::<i64>(&format!("TTL {key}"))? > 0, "{key}");
        let dump: Vec<u8> = store.ask(&format!("DUMP {key}"))?;
        assert!(!format!("{key}{}", String::from_utf8_lossy(&dump)).contains("key-of"));
    }
    Ok(())
}

async fn no_failure_of_the_store_fails_a_request(kind: Kind) -> Result<()> {
    let (mut store, upstream, nowhere) =
        (Store::start(kind).await?, Upstream::instant()?, Port::reserve()?);
    let config = limiter(daily_quota(40));
    let replica = Replica::join(&config, upstream.address(), store.address(), true).await?;
    let mut clients = (0..).map(|client: u32| client.to_string());
    let mut assert_shows = async |problem: Option<&str>| {
        let what = problem.unwrap_or("a sync");
        replica
            .until(what, |fleet| {
                fleet.connected == problem.is_none() && fleet.problem.as_deref() == problem
            })
            .await?;
        let gauge = async || {
            (replica.metric("fleet_connected").await.ok()? == u64::from(problem.is_none()))
                .then_some(())
        };
        eventually("the gauge", gauge).await?;
        assert_eq!(replica.admitted(&clients.next().unwrap(), 45).await?, 40);
        anyhow::Ok(())
    };
    let follow = format!("REPLICAOF 127.0.0.1 {}", nowhere.address().port());
    for (harm, problem, cure) in [
        (follow.as_str(), "it is read-only", "REPLICAOF NO ONE"),
        ("CONFIG SET maxmemory 1", "it is out of memory", "CONFIG SET maxmemory 0"),
        ("CLIENT PAUSE 600000 WRITE", "no answer in time", "CLIENT UNPAUSE"),
    ] {
        store.run(harm)?;
        assert_shows(Some(problem)).await?;
        store.run(cure)?;
        assert_shows(None).await?;
    }
    store.kill();
    assert_shows(Some("no answer in time")).await?;
    store.restart().await?;
    assert_shows(None).await?;
    replica.envoy.log_line("cannot sync with Redis").await?;
    replica.envoy.ensure_tidegate_ran().await
}

#[tokio::test]
async fn a_cluster_that_does_not_exist_leaves_the_configured_split() -> Result<()> {
    let (upstream, nowhere) = (Upstream::instant()?, Port::reserve()?);
    let mut config = limiter(daily_quota(40));
    config["fleet"] = json!({"cluster": "misspelt", "replicas": 4});
    let replica = Replica::join(&config, upstream.address(), nowhere.address(), false).await?;
    let mut clients = 0..;
    let split = async || {
        (replica.admitted(&format!("{:?}", clients.next()), 20).await.ok()? == 10).then_some(())
    };
    eventually("a quarter of the quota", split).await?;
    replica.envoy.ensure_tidegate_ran().await
}

#[tokio::test]
async fn the_ceiling_and_a_cap_are_divided() -> Result<()> {
    let (store, upstream) = (Store::start(Kind::Valkey).await?, Upstream::instant()?);
    let config =
        limiter(json!({"ceiling": {"scope": "fleet", "rate": 9000}, "adapt": {"policy": "off"}}));
    let replicas = Replica::three(&config, upstream.address(), store.address()).await?;
    let until_sum = async |wanted: RangeInclusive<u64>| {
        let divided = async || {
            let mut sum = 0;
            for replica in &replicas {
                replica.admitted("ann", 3).await.ok()?;
                sum += replica.envoy.ceiling().await.ok()??;
            }
            wanted.contains(&sum).then_some(())
        };
        eventually(&format!("ceilings that add up to {wanted:?}"), divided).await
    };
    until_sum(8800..=9200).await?;
    store.run(&format!("SET {CAP_KEY} 30 EX 600"))?;
    until_sum(27..=33).await?;
    assert_eq!(replicas[2].fleet().await?.cap, Some(30.0));
    assert!(replicas[2].admitted("ann", 500).await? < 500);
    store.run(&format!("PEXPIRE {CAP_KEY} 1"))?;
    until_sum(8800..=9200).await
}
