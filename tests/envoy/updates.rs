//! Configs that are refused, changed and rolled back, and a module that is replaced.

use tidegate_lab::Client;
use tidegate_tests::xds::{Channel, LIVE, Xds};
use tidegate_tests::*;

#[tokio::test]
async fn a_bad_config_stops_envoy_from_starting_and_names_the_field() -> Result<()> {
    let started =
        Setup::new()?.limiter("bad", json!({"client": {"key": [{"haeder": KEY}]}})).start().await;
    let error = format!("{:#}", started.err().unwrap());
    let line = error.lines().find(|line| line.contains("config refused")).unwrap();
    assert!(
        line.contains("client.key[0]") && line.contains("haeder") && line.contains("header"),
        "{line}"
    );
    Ok(())
}

#[tokio::test]
async fn a_refused_update_says_why_and_changes_nothing() -> Result<()> {
    let with_bom = format!("\u{feff}{:#}\n", restless()).replace('\n', "\r\n");
    let (setup, xds) = Xds::attach(Setup::new()?, Channel::Lds, Plugin::from_text(&with_bom))?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter(LIVE).await?;
    assert_eq!(limiter.spend(&by("ann")).await?, 3);
    let rules: Vec<_> = (0..1001).map(|index| json!({"name": format!("r{index}")})).collect();
    for (text, named) in [
        (json!({"client": {"rate": 5}}).to_string(), "client.key"),
        (json!({"ceiling": {"rate": -1}}).to_string(), "ceiling.rate"),
        (json!({"adapt": {"policy": "fast"}}).to_string(), "`auto`"),
        (json!({"adapt": {"latency_p95": 300}}).to_string(), "adapt.latency_p95"),
        (
            keyed(json!({"overrides": [{"digest": "0123456789abcdef", "burst": 0}]})).to_string(),
            "TIDEGATE_SECRET",
        ),
        (json!({"a\nforged line": 1}).to_string(), "unknown field"),
        (json!({"rules": rules}).to_string(), "the limit is 1000"),
        (format!(r#"{{"client": {{"key": [{}"#, r#"{"all": ["#.repeat(10_000)), "client.key[0]"),
        (format!("{{{}}}", " ".repeat(5 << 20)), "4"),
    ] {
        let before = proxy.lines("config refused").len();
        assert!(!xds.push(&proxy, Plugin::from_text(&text)).await?, "{named}");
        let lines = proxy.lines("config refused");
        assert!(
            lines[before].split_once("config refused").unwrap().1.contains(named),
            "{}",
            lines[before]
        );
    }
    assert_eq!((limiter.spend(&by("ann")).await?, limiter.spend(&by("bob")).await?), (0, 3));
    limiter.adapts().await?;
    assert_eq!(proxy.lines("forged line"), [""; 0]);
    assert_eq!(proxy.lines("is running config").len(), 1);
    Ok(())
}

/// The shipped module with a custom section added, which Envoy takes for another release.
fn next_release(dir: &tempfile::TempDir) -> Result<std::path::PathBuf> {
    // A new library shares nothing with the old, so it takes a restart.
    if Build::chosen() == Build::Native {
        return Ok(Plugin::module_path());
    }
    let path = dir.path().join("next.wasm");
    std::fs::write(
        &path,
        [&std::fs::read(Plugin::module_path())?[..], b"\0\x05\x04next"].concat(),
    )?;
    Ok(path)
}

async fn update_roll_back_and_upgrade(setup: Setup, channel: Channel, holder: &str) -> Result<()> {
    let first = Plugin::tidegate(restless());
    let (setup, xds) = Xds::attach(setup, channel, first.clone())?;
    let proxy = setup.start().await?;
    let mut limiter = proxy.limiter(LIVE).await?;
    assert_eq!(limiter.spend(&by("ann")).await?, 3);
    limiter.sink().await?;
    // The first connections stay open, so an old listener goes on draining to the end.
    let push = async |plugin: Plugin| {
        assert!(xds.push(&proxy, plugin).await?);
        anyhow::Ok(Client::new(proxy.envoy.address(LIVE)))
    };
    let _old = std::mem::replace(
        &mut limiter.client,
        push(Plugin::tidegate(merge(
            restless(),
            json!({"client": {"rate": "2/day", "burst": 4}, "table": {"clients": 1000}}),
        )))
        .await?,
    );
    limiter.reaches("table_capacity", |clients| clients == 1000).await?;
    assert_eq!(limiter.ceiling().await?, 200, "the learned ceiling is lost");
    assert_eq!(limiter.spend(&by("ann")).await?, 1, "what ann owed is lost");

    assert!(!xds.push(&proxy, Plugin::tidegate(json!({"ceiling": 5}))).await?);
    limiter.client = push(Plugin::tidegate(merge(allowing(3), pinned(77, 77)))).await?;
    limiter.ceiling_reaches(|ceiling| ceiling == 77).await?;

    limiter.client = push(first.clone()).await?;
    limiter.rise().await?;
    assert_eq!(limiter.spend(&by("ann")).await?, 0);

    let dir = tempfile::tempdir()?;
    limiter.client = push(first.module(&next_release(&dir)?)).await?;
    assert_eq!((limiter.spend(&by("ann")).await?, limiter.spend(&by("bob")).await?), (0, 3));
    limiter.adapts().await?;
    limiter.is_run_by(holder).await?;
    assert_eq!(limiter.faults().await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn lds_updates_keep_buckets_and_the_ceiling() -> Result<()> {
    update_roll_back_and_upgrade(Setup::new()?.controller(), Channel::Lds, "service").await
}

#[tokio::test]
async fn ecds_updates_keep_buckets_and_the_ceiling() -> Result<()> {
    update_roll_back_and_upgrade(Setup::new()?, Channel::Ecds, "filter").await
}

/// An operator pins the ceiling and takes the pin out again, with nothing else going on.
#[tokio::test]
async fn a_rollback_takes_effect_while_the_listeners_drain() -> Result<()> {
    let at = |rate| Plugin::tidegate(pinned(rate, 1000));
    let (setup, xds) = Xds::attach(Setup::new()?, Channel::Lds, at(500))?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter(LIVE).await?;
    let flow = limiter.flow(40.0, |_| nobody());
    for rate in [100, 500, 100, 500, 100, 500, 100, 500] {
        assert!(xds.push(&proxy, at(rate)).await?);
        limiter.ceiling_reaches(|ceiling| ceiling == rate).await?;
    }
    pause(2.0).await;
    assert_eq!((limiter.ceiling().await?, flow.so_far().await?.served), (500, 1.0));
    assert_eq!(limiter.faults().await?, [""; 0]);
    Ok(())
}

/// Changes rates, rules and the table's size under load, and half-way the module too.
async fn churn(channel: Channel, updates: u64) -> Result<()> {
    let (dir, mut module) = (tempfile::tempdir()?, Plugin::module_path());
    let config = |update: u64| {
        let rule = json!({"name": format!("load{}", update % 5), "match": {"path_prefix": "/load"}, "rate": 1000 + update});
        let table = json!({"clients": 1000 + update * 7919 % 250_000});
        merge(
            allowing(3),
            json!({"client": {"rate": format!("{}/day", 1 + update % 3)}, "rules": [rule], "table": table}),
        )
    };
    let config = |update| merge(config(update), pinned(5000 + update, 5000));
    let setup = saboteur::listen(Setup::new()?)
        .controller()
        .edit(|envoy| envoy.args(&["--drain-time-s", "3"]));
    let (setup, xds) = Xds::attach(setup, channel, Plugin::tidegate(config(0)))?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter(LIVE).await?;
    assert_eq!(limiter.spend(&by("ann")).await?, 3);
    let (load, debtor) =
        (limiter.crowd(150.0, |call| call.to("/load")), limiter.flow(50.0, |_| by("ann")));
    let mut memory = Vec::new();
    for update in 1..=updates {
        if update == updates / 4 {
            module = next_release(&dir)?;
        }
        assert!(xds.push(&proxy, Plugin::tidegate(config(update)).module(&module)).await?);
        pause(0.05).await;
        if update % (updates / 2) == 0 {
            limiter.ceiling_reaches(|ceiling| ceiling == 5000 + update).await?;
            let draining = async || proxy.envoy.stats("_draining").await;
            until("listeners to drain", draining, |gauges| {
                gauges.values().all(|count| *count == 0)
            })
            .await?;
            memory.push(proxy.allocated().await?);
        }
    }
    let (load, debtor) = (load.so_far().await?, debtor.so_far().await?);
    assert!(load.served == 1.0 && debtor.refused == 1.0, "{load:?} {debtor:?}");
    let records = [("live/board/", 400), ("live/gate/upstream", 2000), ("live/clients/", 3000)];
    // The saboteur cannot see the native build's records.
    for (record, most) in records.into_iter().filter(|_| Build::chosen() == Build::Wasm) {
        until(
            record,
            async || saboteur::size(&proxy, record).await,
            |size| (1..most).contains(size),
        )
        .await?;
    }
    println!(
        "{updates} updates under {} requests; bytes allocated half-way and at the end: {memory:?}",
        load.sent
    );
    assert!(memory[1] < memory[0] + (4 << 20), "{memory:?}");
    assert_eq!(limiter.faults().await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn updates_under_load_fail_no_request_and_refill_no_bucket() -> Result<()> {
    churn(Channel::Lds, 12).await
}

#[tokio::test]
#[ignore = "long"]
async fn two_hundred_updates_leave_nothing_behind() -> Result<()> {
    churn(Channel::Lds, 200).await?;
    churn(Channel::Ecds, 200).await
}
