//! The shipped config for Redis Cluster, in real Envoys in front of three real primaries.

use super::envoys::patient;
use super::{assert_shared, with_each_store};
use anyhow::Result;
use serde_json::{Value, json};
use std::net::SocketAddr;
use tidegate_lab::config::Bootstrap;
use tidegate_lab::{Port, Server, Upstream, repository_path};
use tidegate_tests::fleet::{Cluster, Kind, Replica, SECRET, bootstrap, shipped};

with_each_store!(one_quota_outlasts_a_failover_and_a_slot_migration);

const PASSWORD: &str = "correct-horse";

async fn join(seed: SocketAddr, upstream: &Upstream, login: (&str, &str)) -> Result<Replica> {
    let (user, password) = login;
    let mut config = shipped("redis-cluster.yaml", &[("valkey", 6379, seed)])?;
    let mut cluster = config[0]["static_resources"]["clusters"][1].take();
    if !user.is_empty() {
        cluster["typed_extension_protocol_options"]["envoy.filters.network.redis_proxy"]["auth_username"] =
            json!({"environment_variable": "TIDEGATE_REDIS_USERNAME"});
    }
    let variables = ["TIDEGATE_REDIS_USERNAME", "TIDEGATE_REDIS_PASSWORD"];
    let listed = json!({"vm_config": {"environment_variables": {"host_env_keys": variables}}});
    let with_service = user.is_empty();
    let envoy = bootstrap(&patient(40), upstream.address(), with_service, |plugin| {
        plugin.with(listed.clone())
    });
    Replica::start(envoy.cluster(cluster).env(variables[0], user).env(variables[1], password)).await
}

/// Waits until both know what a client spent in the meantime, and checks what it has left.
pub async fn assert_left(pair: [&Replica; 2], client: &str, left: usize) -> Result<()> {
    for replica in [pair[0], pair[1], pair[0], pair[1]] {
        replica.synced().await?;
    }
    assert_eq!(pair[1].admitted(client, 40).await?, left, "{client}");
    Ok(())
}

async fn one_quota_outlasts_a_failover_and_a_slot_migration(kind: Kind) -> Result<()> {
    let (mut cluster, upstream) = (Cluster::start(kind).await?, Upstream::instant()?);
    let manual = std::fs::read_to_string(repository_path("docs/fleet.md"))?;
    let user = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    cluster.nodes.iter().try_for_each(|node| node.run(&user.replace("PASSWORD", PASSWORD)))?;
    let (first, second) = tokio::try_join!(
        join(cluster.nodes[1].address(), &upstream, ("tidegate", PASSWORD)),
        join(cluster.nodes[2].address(), &upstream, ("", Cluster::PASSWORD)),
    )?;
    let pair = [&first, &second];
    for replica in pair {
        replica.until("a fleet of two", |fleet| fleet.connected && fleet.replicas == 2).await?;
    }
    assert_shared(&first, &second, "ann").await?;

    cluster.replicated().await?;
    assert_eq!(first.admitted("bob", 20).await?, 20);
    cluster.nodes[0].kill();
    first.until("the failure", |fleet| !fleet.connected).await?;
    assert_eq!(first.admitted("carol", 10).await?, 10);
    assert_left(pair, "bob", 20).await?;
    assert_left(pair, "carol", 30).await?;

    assert_eq!(first.admitted("dave", 20).await?, 20);
    first.synced().await?;
    assert_eq!(cluster.move_keys(3, 1, 3)?, 3);
    let moving = Some("its keys are moving to another node");
    first.until("the migration", |fleet| fleet.problem.as_deref() == moving).await?;
    assert_eq!(first.admitted("erin", 10).await?, 10);
    cluster.finish_move(3, 1)?;
    assert_left(pair, "dave", 20).await?;
    assert_left(pair, "erin", 30).await?;
    assert_shared(&first, &second, "frank").await?;
    assert!(cluster.nodes[1].ask::<u32>("DBSIZE")? >= 6);
    assert!(!first.envoy.log().contains(PASSWORD));
    Ok(())
}

#[tokio::test]
async fn the_shipped_file_starts_and_limits_while_the_cluster_is_down() -> Result<()> {
    let (upstream, nowhere) = (Upstream::instant()?, Port::reserve()?);
    let moves = [
        ("0.0.0.0", 10000, Server::ANY_LOOPBACK_PORT),
        ("fleet-upstream", 8080, upstream.address()),
        ("valkey", 6379, nowhere.address()),
    ];
    let read = |file| anyhow::Ok(shipped(file, &moves)?.remove(0));
    let (mut config, mut single): (Value, Value) =
        (read("redis-cluster.yaml")?, read("envoy.yaml")?);
    single["static_resources"]["clusters"][1] = config["static_resources"]["clusters"][1].clone();
    assert_eq!(config, single, "only the cluster may differ");

    config["static_resources"]["listeners"][0]["enable_reuse_port"] = json!(false);
    let envoy = Bootstrap::default().with(config).env("TIDEGATE_SECRET", SECRET);
    let replica = Replica::start(envoy.env("TIDEGATE_REDIS_PASSWORD", "")).await?;
    replica.envoy.log_line("cannot sync with Redis").await?;
    assert!((1..300).contains(&replica.admitted("ann", 300).await?));
    Ok(())
}
