//! A failover by Sentinel, behind an address that follows the primary.

use super::assert_shared;
use super::cluster::assert_left;
use super::envoys::patient;
use anyhow::Result;
use serde_json::json;
use std::path::Path;
use std::process::Stdio;
use tidegate_lab::config::typed;
use tidegate_lab::{Port, Upstream, eventually};
use tidegate_tests::fleet::{Kind, Replica, Store, bootstrap, redis_cluster};
use tidegate_tests::until;

/// Stands for the DNS name or the Service that selects the primary.
fn point(file: &Path, port: u16) -> Result<()> {
    let address = json!({"socket_address": {"address": "127.0.0.1", "port_value": port}});
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address}}]}]);
    let assignment = json!({"cluster_name": "redis", "endpoints": endpoints});
    let resource = typed("envoy.config.endpoint.v3.ClusterLoadAssignment", assignment);
    let next = file.with_extension("next");
    std::fs::write(&next, json!({"resources": [resource]}).to_string())?;
    Ok(std::fs::rename(next, file)?)
}

#[tokio::test]
async fn one_quota_outlasts_a_failover() -> Result<()> {
    let (dir, port, upstream) = (tempfile::tempdir()?, Port::reserve()?, Upstream::instant()?);
    let mut primary = Store::start_with(Kind::Valkey, &["--repl-diskless-sync-delay", "0"]).await?;
    let (standby, first_port) = (Store::start(Kind::Valkey).await?, primary.address().port());
    standby.run(&format!("REPLICAOF 127.0.0.1 {first_port}"))?;
    let replication = async || primary.ask::<String>("INFO replication");
    until("the standby", replication, |info| info.contains("state=online")).await?;
    let settings = format!(
        "bind 127.0.0.1\nport {}\nsentinel monitor store 127.0.0.1 {first_port} 1\n\
         sentinel down-after-milliseconds store 1500\nsentinel failover-timeout store 5000\n",
        port.address().port()
    );
    std::fs::write(dir.path().join("sentinel.conf"), settings)?;
    let mut command = tokio::process::Command::new("valkey-server");
    command.args(["sentinel.conf", "--sentinel"]).current_dir(&dir).stdout(Stdio::null());
    let _sentinel = command.kill_on_drop(true).spawn()?;

    let file = dir.path().join("primary.json");
    point(&file, first_port)?;
    let mut cluster = redis_cluster(primary.address())?;
    cluster["type"] = json!("EDS");
    cluster["load_assignment"].take();
    cluster["eds_cluster_config"] = json!({"eds_config": {"path_config_source": {"path": file}}});
    let join = || {
        let proxy = bootstrap(&patient(40), upstream.address(), false, |plugin| plugin);
        let node = json!({"node": {"id": "replica", "cluster": "fleet"}});
        Replica::start(proxy.cluster(cluster.clone()).with(node))
    };
    let (first, second) = tokio::try_join!(join(), join())?;
    assert_shared(&first, &second, "ann").await?;

    // Replication is asynchronous, so the standby may lack the last of what Bob spent.
    assert_eq!(first.admitted("bob", 20).await?, 20);
    primary.kill();
    first.until("the failure", |fleet| !fleet.connected).await?;
    assert_eq!(first.admitted("carol", 10).await?, 10);
    let sentinel = redis::Client::open(format!("redis://{}", port.address()))?;
    let promoted = eventually("a new primary", async || {
        let mut ask = redis::cmd("SENTINEL");
        ask.arg(&["GET-MASTER-ADDR-BY-NAME", "store"]);
        let (_, port): (String, u16) = ask.query(&mut sentinel.get_connection().ok()?).ok()?;
        (port != first_port).then_some(port)
    });
    point(&file, promoted.await?)?;
    for (client, left) in [("ann", 0), ("bob", 20), ("carol", 30)] {
        assert_left([&first, &second], client, left).await?;
    }
    assert_shared(&first, &second, "dave").await
}
