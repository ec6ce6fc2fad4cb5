//! When something around the limiter breaks, limiting carries on and the fault is reported.

use http_body_util::{BodyExt, Full};
use tidegate_lab::config::ADMIN_CLUSTER;
use tidegate_lab::hyper::Response;
use tidegate_lab::{Port, Server, repository_path};
use tidegate_tests::*;

/// Quotas are exact and the ceiling moves, on a [`restless`] limiter.
async fn carries_on(limiter: &Limiter) -> Result<()> {
    assert_eq!(limiter.spend(&by(fastrand::u64(..).to_string())).await?, 3, "{}", limiter.name);
    limiter.adapts().await
}

fn reading_stats(admin_cluster: &str) -> Value {
    merge(restless(), json!({"adapt": {"upstream_stats": {"admin_cluster": admin_cluster}}}))
}

/// Stands in for an admin port.
fn answering(status: u16, body: Vec<u8>) -> Result<Server> {
    Server::start(Server::ANY_LOOPBACK_PORT, move |_| {
        let body = Full::new(body.clone().into()).map_err(Into::into).boxed_unsync();
        async move { Ok(Response::builder().status(status).body(body)?) }
    })
}

#[tokio::test]
async fn a_broken_admin_port_leaves_the_filters_own_outcomes() -> Result<()> {
    let (hanging, closed) =
        (Server::start(Server::ANY_LOOPBACK_PORT, |_| std::future::pending())?, Port::reserve()?);
    let noise = answering(200, (0..100_000).map(|_| fastrand::u8(..)).collect())?;
    let (nested, forbidding) = (answering(200, vec![b'['; 100_000])?, answering(403, Vec::new())?);
    let cases = [
        ("hangs", Some(hanging.address()), "did not answer"),
        ("refuses", Some(closed.address()), "refused the call"),
        ("noise", Some(noise.address()), "not Envoy's stats"),
        ("nested", Some(nested.address()), "not Envoy's stats"),
        ("forbids", Some(forbidding.address()), "answered 403"),
        ("absent", None, "no cluster \"absent\""),
    ];
    let mut setup = Setup::new()?.controller();
    for (name, admin, _) in cases {
        setup = setup.limiter(name, reading_stats(name));
        if let Some(address) = admin {
            setup = setup.edit(|envoy| envoy.cluster(config::cluster(name, address)));
        }
    }
    let proxy = setup.start().await?;
    let check = async |(name, _, logged)| {
        let limiter = proxy.limiter(name).await?;
        carries_on(&limiter).await?;
        limiter.reports("upstream_stats", logged).await?;
        assert_eq!(limiter.cluster(UPSTREAM).await?.signals.saturation, None);
        assert_eq!(limiter.metric("upstream.upstream.saturation_known").await?, 0);
        anyhow::Ok(())
    };
    futures_util::future::try_join_all(cases.map(check)).await.map(drop)
}

#[tokio::test]
async fn a_stats_matcher_hides_numbers_but_stops_nothing() -> Result<()> {
    let dropped = json!({"patterns": [{"prefix": "wasmcustom.tidegate.limiter.hidden."}, {"prefix": "cluster.upstream."}]});
    let proxy = Setup::new()?
        .edit(|envoy| {
            envoy.with(json!({"stats_config": {"stats_matcher": {"exclusion_list": dropped}}}))
        })
        .limiter("hidden", restless())
        .limiter("blind", reading_stats(ADMIN_CLUSTER))
        .start()
        .await?;
    let [hidden, blind] = proxy.limiters(["hidden", "blind"]).await?;
    carries_on(&blind).await?;
    blind.reports("upstream_stats", "the stats matcher").await?;

    assert_eq!(hidden.spend(&by("ann")).await?, 3);
    let _failing = hidden.flow(50.0, |index| by(index.to_string()).with(script::STATUS, "500"));
    hidden.shows("a cut", |seen| seen.ceiling == Some(200.0)).await?;
    proxy.logged("tidegate hidden: the stats matcher drops").await?;
    pause(1.5).await;
    assert_eq!(proxy.lines("the stats matcher drops").len(), 1);
    Ok(())
}

#[tokio::test]
async fn damaged_and_newer_records_are_reported_and_replaced() -> Result<()> {
    let damages: [(&str, &[u8], _, _); 3] = [
        ("noise", b"\xff\x00 not a record", "corrupt_record", "is corrupt"),
        ("short", b"\xff\xff\xfftidegat\x01", "corrupt_record", "is corrupt"),
        ("newer", b"from the futuretidegat\xfe", "newer_record", "a newer release"),
    ];
    let setup =
        damages.iter().fold(saboteur::listen(Setup::new()?).controller(), |setup, (name, ..)| {
            setup.limiter(name, restless())
        });
    let proxy = setup.start().await?;
    let check = async |(name, bytes, fault, logged)| {
        let limiter = proxy.limiter(name).await?;
        carries_on(&limiter).await?;
        for record in [
            "clients/",
            "gate/upstream",
            "state/upstream",
            "limits/upstream",
            "samples/upstream",
            "gates/",
            "config/",
            "board/",
        ] {
            saboteur::write(&proxy, &format!("{name}/{record}"), bytes).await?;
            carries_on(&limiter).await?;
        }
        limiter.reports(fault, logged).await?;
        anyhow::Ok(limiter)
    };
    let limiters = futures_util::future::try_join_all(damages.map(check)).await?;
    saboteur::write(&proxy, "/limiters/", b"\xff not a list").await?;
    for limiter in limiters {
        let _traffic = limiter.flow(20.0, |index| by(format!("late-{index}")));
        limiter.shows("the status view to recover", |seen| seen.ceiling.is_some()).await?;
        assert_eq!(limiter.status().await?.controller.run_by, "service");
    }
    Ok(())
}

#[tokio::test]
async fn a_jump_of_the_wall_clock_neither_refills_nor_freezes() -> Result<()> {
    let offset = tempfile::NamedTempFile::new()?;
    let library = repository_path("target/debug/examples/libclock.so");
    let proxy = Setup::new()?
        .controller()
        .edit(|envoy| {
            envoy
                .env("LD_PRELOAD", &library.to_string_lossy())
                .env("CLOCK_JUMP_FILE", &offset.path().to_string_lossy())
        })
        .limiter("daily", restless())
        .limiter("quick", keyed(json!({"client": {"rate": 2}})))
        .start()
        .await?;
    let [daily, quick] = proxy.limiters(["daily", "quick"]).await?;
    assert_eq!(daily.spend(&by("ann")).await?, 3);
    let date = async || Ok(daily.send(&by("ann")).await?.header("date").unwrap()[..16].to_owned());
    for days_ahead in [10, 0] {
        let before = date().await?;
        quick.spend(&by("ann")).await?;
        offset.as_file().set_len(days_ahead)?;
        until("Envoy's date to jump", date, |after| *after != before).await?;
        assert_eq!(daily.spend(&by("ann")).await?, 0);
        until("a refill", async || quick.code(&by("ann")).await, |code| *code == 200).await?;
        carries_on(&daily).await?;
    }
    assert_eq!(daily.faults().await?, [""; 0]);
    Ok(())
}

/// Istio gives every WasmPlugin an empty `vm_id`.
#[tokio::test]
async fn limiters_with_an_empty_vm_id_share_only_by_name() -> Result<()> {
    let plugin = |name, config| Plugin::tidegate(config).name(name).vm_id("").filter();
    let proxy = Setup::viewed_by(Plugin::tidegate(json!({"role": "status"})).vm_id(""))?
        .chain("one", [plugin("one", restless())])
        .chain("twin", [plugin("one", restless())])
        .chain("two", [plugin("two", restless())])
        .chain("clash", [plugin("clash", merge(allowing(3), pinned(500, 500)))])
        .chain("rival", [plugin("clash", merge(allowing(3), pinned(600, 600)))])
        .start()
        .await?;
    let [one, twin, two, clash, rival] =
        proxy.limiters(["one", "twin", "two", "clash", "rival"]).await?;
    for (limiter, allowed) in [(&one, 3), (&twin, 0), (&two, 3), (&clash, 3), (&rival, 0)] {
        assert_eq!(limiter.spend(&by("ann")).await?, allowed, "{}", limiter.name);
    }
    one.sink().await?;
    assert_eq!(two.ceiling().await?, 1000);

    // New connections to both are what tells two live configs from one that is draining.
    let closing = |_| by("ann").with("connection", "close");
    let _traffic = [&one, &twin, &clash, &rival].map(|limiter| limiter.flow(20.0, closing));
    clash.reports("name_shared", "give each its own").await?;
    assert_eq!(one.faults().await?, [""; 0]);
    Ok(())
}
