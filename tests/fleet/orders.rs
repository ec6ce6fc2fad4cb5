//! An operator's orders across a fleet, simulated and of real Envoys.

use super::envoys::patient;
use super::{daily_quota, with_each_store};
use anyhow::Result;
use serde_json::json;
use std::rc::Rc;
use tidegate::host::Host;
use tidegate::request::digest::Secret;
use tidegate::runtime::operator::{self, Command, TOKEN_VARIABLE};
use tidegate::testing::{ANN, ID};
use tidegate_lab::Upstream;
use tidegate_tests::fleet::sim::{Network, Sim};
use tidegate_tests::fleet::{Kind, Replica, SECRET, Store, bootstrap, limiter, redis_cluster};
use tidegate_tests::{assert_says, by, merge, until, with_token};

with_each_store!(orders_reach_every_replica_and_outlast_failures);

/// Gives the first replica a command for the client, which lasts a minute. A grant is of 1,000.
fn command(sim: &mut Sim, action: &str, client: &str) {
    let command = Command {
        id: sim.random.u64(..),
        action: action.into(),
        limiter: "api".into(),
        source: format!("header:{ID}"),
        digest: Secret::new(SECRET.as_bytes()).digest(client.as_bytes()).0,
        amount: if action == "grant" { 1000.0 } else { 0.0 },
        lasts: if action == "reset" { 0.0 } else { 60.0 },
        ..Command::default()
    };
    let (proxy, text) = (&sim.proxies[0], serde_json::to_vec(&command).unwrap());
    proxy.host.env.borrow_mut().insert(TOKEN_VARIABLE.into(), b"token".into());
    let host: Rc<dyn Host> = proxy.host.clone();
    assert_eq!(operator::respond(&host, &text, b"Bearer token", proxy.time()).0, 202);
}

#[tokio::test]
async fn a_block_reaches_idle_replicas_within_a_second_of_redis_having_it() -> Result<()> {
    let store = Store::start(Kind::Valkey).await?;
    let mut sim = Sim::new(&store, &limiter(daily_quota(20)), 3)?;
    for round in 0..20 {
        let client = round.to_string();
        sim.run(3.0 + 0.035 * f64::from(round), &[])?;
        command(&mut sim, "block", &client);
        let newest = |sim: &Sim| sim.status(0).orders.iter().any(|order| order.ends_in > 58.0);
        while !newest(&sim) || sim.status(0).fleet.unwrap().unsent_orders > 0 {
            sim.run(0.01, &[])?;
        }
        sim.run(1.0, &[])?;
        assert_eq!([0, 1, 2].map(|replica| sim.burst(replica, &client, 8)), [0; 3], "{round}");
    }
    Ok(())
}

#[tokio::test]
async fn a_replica_that_missed_a_reset_does_not_bring_the_debt_back() -> Result<()> {
    let store = Store::start(Kind::Valkey).await?;
    let mut sim = Sim::new(&store, &limiter(daily_quota(20)), 2)?;
    assert_eq!(sim.burst(1, "ann", 30), 20);
    sim.run(2.0, &[])?;
    sim.proxies[1].network = Network::Cut;
    command(&mut sim, "reset", "ann");
    sim.run(3.0, &[])?;
    assert_eq!([sim.burst(0, "ann", 5), sim.burst(1, "ann", 5)], [5, 0]);
    sim.set_network(Network::GOOD);
    sim.run(3.0, &[])?;
    assert_eq!(sim.burst(0, "ann", 30), 15);
    Ok(())
}

#[tokio::test]
async fn a_new_replica_knows_what_was_spent_since_a_reset() -> Result<()> {
    let store = Store::start(Kind::Valkey).await?;
    let mut sim = Sim::new(&store, &limiter(daily_quota(20)), 1)?;
    command(&mut sim, "reset", "ann");
    sim.run(3.0, &[])?;
    assert_eq!(sim.burst(0, "ann", 30), 20);
    sim.run(2.0, &[])?;
    sim.join()?;
    sim.run(3.0, &[])?;
    assert_eq!(sim.burst(1, "ann", 30), 0);
    Ok(())
}

#[tokio::test]
async fn a_grant_pays_what_responses_cost_on_every_replica() -> Result<()> {
    let store = Store::start(Kind::Valkey).await?;
    let cost = json!({"from": {"header": "x-cost"}, "estimate": 300});
    for terms in [json!({"rate": "500/month"}), json!({"windows": ["500/day"]})] {
        let limit = merge(json!({"name": "spend", "cost": cost}), terms);
        let mut sim = Sim::new(&store, &limiter(json!({"limits": [limit]})), 3)?;
        let spend = |sim: &mut Sim, replica: usize| {
            let sent = sim.proxies[replica].open(ANN);
            sim.run(1.0, &[]).unwrap();
            sim.proxies[replica].answer(&sent, &[("x-cost", "100")]);
            sim.run(1.0, &[]).unwrap();
            sent.admitted()
        };
        sim.proxies[0].answer(&sim.proxies[0].open(ANN), &[("x-cost", "500")]);
        command(&mut sim, "grant", "ann");
        sim.run(2.0, &[])?;
        // Every replica hears of reservations that are then given back.
        let held = [1, 2].map(|replica| sim.proxies[replica].open(ANN));
        sim.run(2.0, &[])?;
        for (replica, sent) in [1, 2].into_iter().zip(held) {
            assert!(sent.admitted());
            sim.proxies[replica].answer(&sent, &[(":status", "500")]);
        }
        sim.run(2.0, &[])?;
        let admitted = (0..15).filter(|turn| spend(&mut sim, turn % 3)).count();
        // The last may not fit beside the estimate, which is still above its cost.
        assert!((9..=10).contains(&admitted), "{admitted}");
    }
    Ok(())
}

async fn gets(replica: &Replica, client: &str, code: u16) -> Result<()> {
    until(client, async || replica.code(&by(client)).await, |got| *got == code).await.map(drop)
}

async fn orders_reach_every_replica_and_outlast_failures(kind: Kind) -> Result<()> {
    let (mut store, upstream) = (Store::start(kind).await?, Upstream::instant()?);
    let (config, address) = (patient(20), store.address());
    let join = async |with_service| {
        let proxy = bootstrap(&config, upstream.address(), with_service, with_token);
        let replica = Replica::start(proxy.cluster(redis_cluster(address)?)).await?;
        replica.synced().await.map(|()| replica)
    };
    let (first, second) = tokio::try_join!(join(true), join(false))?;
    let synced = async || first.synced().await.and(second.synced().await).and(first.synced().await);

    assert_eq!(first.admitted("ann", 3).await?, 3);
    synced().await?;
    let show = async || second.command("client show URL ann").await;
    until("the fleet's count", show, |shown| shown.contains("17 of 20")).await?;
    assert_eq!(first.admitted("ann", 30).await?, 17);

    // The reset holds although the client keeps knocking at both replicas.
    synced().await?;
    let knocking = [&first, &second].map(|replica| replica.flow(100.0, |_| by("ann")));
    let admitted = async || {
        let counter = "rule.default.decision.admitted.reason.ok.requests";
        Ok(first.metric(counter).await? + second.metric(counter).await?)
    };
    assert_says(second.command("client reset URL ann").await?, &["fleet of 2 replicas"]);
    until("a second quota", admitted, |admitted| *admitted >= 40).await?;
    drop(knocking);
    synced().await?;
    first.command("client reset URL ann").await?;
    synced().await?;
    assert_eq!(second.admitted("ann", 30).await?, 20);

    first.command("client grant URL ann 8").await?;
    synced().await?;
    assert_eq!(second.admitted("ann", 30).await?, 8);
    synced().await?;
    assert_eq!(first.admitted("ann", 30).await?, 0);

    first.command("ceiling URL 500 --for 10m").await?;
    second.until("the cap", |fleet| fleet.cap == Some(500.0)).await?;
    second.command("ceiling URL none").await?;
    first.until("no cap", |fleet| fleet.cap.is_none()).await?;

    first.command("client block URL bob").await?;
    first.command("client block URL cy").await?;
    second.command("client unblock URL cy").await?;
    store.run("FLUSHALL")?;
    synced().await?;
    let late = join(false).await?;
    for replica in [&first, &second, &late] {
        assert_eq!([replica.admitted("bob", 1).await?, replica.admitted("cy", 1).await?], [0, 1]);
    }

    // With Redis gone the command says so, and the order goes out later.
    store.kill();
    let failed = first.command("client unblock URL bob").await.unwrap_err();
    assert_says(failed, &["Redis is failing", "only this proxy"]);
    assert_eq!([first.admitted("bob", 1).await?, second.admitted("bob", 1).await?], [1, 0]);
    store.restart().await?;
    gets(&second, "bob", 200).await?;
    synced().await?;
    gets(&late, "bob", 200).await?;
    assert_eq!(first.admitted("bob", 1).await?, 1);
    Ok(())
}
