//! An operator's orders across real Envoys.

use super::envoys::patient;
use super::with_each_store;
use anyhow::Result;
use tidegate_lab::Upstream;
use tidegate_tests::fleet::{Kind, Replica, Store, bootstrap, redis_cluster};
use tidegate_tests::{assert_says, by, until, with_token};

with_each_store!(orders_reach_every_replica_and_outlast_failures);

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
