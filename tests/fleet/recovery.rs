//! What was spent outlasts Redis's memory, and the controller that had yet to report it.

use super::envoys::patient;
use super::{daily_quota, three_simulated};
use serde_json::json;
use tidegate_lab::Upstream;
use tidegate_tests::fleet::sim::{Network, Sim};
use tidegate_tests::fleet::{self, Flow, Kind, Replica, Store, limiter, redis_cluster};
use tidegate_tests::xds::{Channel, LIVE, Xds};
use tidegate_tests::{Result, Setup, by, until};

/// How many more requests the client gets, at each replica in turn.
fn left(sim: &mut Sim, client: &str, replicas: &[usize]) -> Result<usize> {
    let mut admitted = 0;
    for replica in replicas {
        admitted += sim.burst(*replica, client, 1);
        sim.run(1.0, &[])?;
        admitted += sim.burst(*replica, client, 200);
        sim.run(1.5, &[])?;
    }
    Ok(admitted)
}

#[tokio::test]
async fn a_quiet_clients_debt_outlasts_an_empty_redis() -> Result<()> {
    for (used, quiet, network) in [
        (60, 70.0, Network::GOOD),
        (10, 70.0, Network::Cut),
        (60, 59.0, Network::LosesReplies),
        (100, 70.0, Network::GOOD),
    ] {
        let (store, mut sim) = three_simulated(daily_quota(100)).await?;
        assert_eq!(sim.burst(0, "ann", used), used);
        sim.run(quiet, &[])?;
        sim.set_network(network);
        store.run("FLUSHALL")?;
        sim.run(1.0, &[])?;
        sim.set_network(Network::GOOD);
        sim.join()?;
        sim.run(2.5, &[])?;
        assert_eq!(left(&mut sim, "ann", &[3, 1, 0])?, 100 - used, "{used} used");
    }
    Ok(())
}

#[tokio::test]
async fn so_does_that_of_one_who_returns_just_then() -> Result<()> {
    let (store, mut sim) = three_simulated(daily_quota(100)).await?;
    assert_eq!(sim.burst(0, "ann", 20), 20);
    sim.run(70.0, &[])?;
    store.run("FLUSHALL")?;
    assert_eq!(sim.run(0.5, &[Flow::new("ann", 60.0, &[1])])?[0].admitted, 30);
    sim.run(2.0, &[])?;
    assert_eq!(left(&mut sim, "ann", &[1, 2, 0])?, 50);
    Ok(())
}

#[tokio::test]
async fn an_evicted_debt_returns_with_its_client() -> Result<()> {
    for (used, admitted) in [(20, 1), (100, 0)] {
        let (store, mut sim) = three_simulated(daily_quota(100)).await?;
        sim.burst(0, "ann", used);
        sim.run(70.0, &[])?;
        let keys: Vec<String> = store.ask("KEYS *}:????????????????:????????")?;
        store.run(&format!("DEL {} tidegate:v1:{{api}}:debtors", keys[0]))?;
        assert_eq!(sim.burst(0, "ann", 1), admitted);
        sim.join()?;
        sim.run(2.0, &[])?;
        assert_eq!(left(&mut sim, "ann", &[3])?, 100 - used - admitted);
    }
    Ok(())
}

#[tokio::test]
async fn many_debts_are_restored_and_none_is_counted_twice() -> Result<()> {
    let (store, mut sim) = three_simulated(daily_quota(4)).await?;
    let clients: Vec<_> = (0..3000).map(|client| format!("client-{client}")).collect();
    for (index, client) in clients.iter().enumerate() {
        assert_eq!(sim.burst(index % 3, client, 3), 3);
    }
    sim.run(65.0, &[])?;
    store.run("FLUSHALL")?;
    sim.join()?;
    sim.run(4.0, &[])?;
    assert!(clients.iter().all(|client| sim.burst(3, client, 4) == 1));
    Ok(())
}

#[tokio::test]
async fn config_updates_during_an_outage_lose_nothing_and_count_nothing_twice() -> Result<()> {
    for (network, flush) in
        [(Network::Cut, false), (Network::LosesReplies, false), (Network::Cut, true)]
    {
        let (store, mut sim) = three_simulated(daily_quota(100)).await?;
        assert_eq!(sim.burst(0, "bob", 10), 10);
        sim.run(65.0, &[])?;
        sim.set_network(network);
        for round in 0..3 {
            assert_eq!(sim.burst(0, "ann", 5) + sim.burst(1, "ann", 3), 8);
            sim.run(1.5, &[])?;
            let mut config = limiter(daily_quota(100));
            config["exempt_paths"] = json!([format!("/{round}")]);
            (0..3).for_each(|replica| sim.update(replica, &config));
            sim.run(1.0, &[])?;
        }
        if flush {
            store.run("FLUSHALL")?;
        }
        sim.set_network(Network::GOOD);
        sim.run(3.0, &[])?;
        assert_eq!(left(&mut sim, "ann", &[0, 2, 1])?, 76);
        assert_eq!(left(&mut sim, "bob", &[2, 0])?, 90);
    }
    Ok(())
}

#[tokio::test]
async fn real_envoys_get_through_an_update_while_redis_restarts_empty() -> Result<()> {
    let (mut store, upstream) = (Store::start(Kind::Valkey).await?, Upstream::instant()?);
    let plugin = |path: &str| {
        let mut config = patient(40);
        (config["name"], config["exempt_paths"]) = (json!(fleet::NAME), json!([path]));
        fleet::plugin(config)
    };
    let cluster = redis_cluster(store.address())?;
    let setup = Setup::with_secret(fleet::SECRET)?.edit(|envoy| envoy.cluster(cluster));
    let (setup, xds) = Xds::attach(setup, Channel::Ecds, plugin("/old"))?;
    let proxy = setup.start().await?;
    let first = proxy.limiter_on(LIVE, fleet::NAME).await?;
    first.reaches("fleet_connected", |connected| connected == 1).await?;
    assert_eq!(first.race(20, |_| by("ann")).await?, 20);
    let syncs = first.metric("fleet_syncs").await?;
    first.reaches("fleet_syncs", |count| count >= syncs + 4).await?;

    store.kill();
    first.reaches("fleet_connected", |connected| connected == 0).await?;
    assert_eq!(first.race(30, |_| by("bob")).await?, 30);
    first.reaches("fleet_backlog", |backlog| backlog > 0).await?;
    assert!(xds.push(&proxy, plugin("/new")).await?);
    until(
        "the new config",
        async || Ok(proxy.lines("is running config")),
        |lines| lines.len() == 2,
    )
    .await?;
    store.restart().await?;
    let debtors = async || store.ask::<u32>("ZCARD tidegate:v1:{api}:debtors");
    until("both debts in Redis", debtors, |count| *count == 2).await?;

    let second = Replica::join(&patient(40), upstream.address(), store.address(), false).await?;
    second.synced().await?;
    assert_eq!((second.admitted("ann", 40).await?, second.admitted("bob", 40).await?), (20, 10));
    Ok(())
}

#[tokio::test]
async fn replicas_with_different_secrets_each_report_it() -> Result<()> {
    let (store, upstream) = (Store::start(Kind::Valkey).await?, Upstream::instant()?);
    let join = async |secret: &str, with_service| {
        let dress = |plugin: tidegate_tests::Plugin| plugin.env("TIDEGATE_SECRET", secret);
        let envoy = fleet::bootstrap(&patient(40), upstream.address(), with_service, dress);
        Replica::start(envoy.cluster(redis_cluster(store.address())?)).await
    };
    let (first, second) = tokio::try_join!(join("one", true), join("one\n", false))?;
    first.until("a fleet of two", |fleet| fleet.replicas == 2).await?;
    first.synced().await?;
    assert_eq!(first.metric("fault.fleet_secret.faults").await?, 0);
    let third = join("another", false).await?;
    for replica in [&first, &second, &third] {
        replica.reports("fleet_secret", "a different TIDEGATE_SECRET").await?;
    }
    Ok(())
}
