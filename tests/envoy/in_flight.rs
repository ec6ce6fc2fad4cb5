//! Requests in flight are capped, counted, and never leaked.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tidegate_tests::xds::{Channel, LIVE, Xds};
use tidegate_tests::*;

const IN_FLIGHT: &str = "upstream.upstream.in_flight";

fn capped(cap: u32) -> Value {
    keyed(json!({"client": {"max_in_flight": cap}, "adapt": {"policy": "off"}}))
}

fn held(phase: &str) -> Call {
    by("ann").with(script::PAUSE, phase)
}

/// Checks that ann has room for exactly `cap` requests at once.
async fn has_room_for(proxy: &Proxy, limiter: &Limiter, cap: u64) -> Result<()> {
    proxy.holding(0).await?;
    limiter.reaches(IN_FLIGHT, |count| count == 0).await?;
    let calls = limiter.begin(cap as usize, &held("headers"));
    proxy.holding(cap).await?;
    limiter.reaches(IN_FLIGHT, |count| count == cap).await?;
    assert_eq!((limiter.code(&by("ann")).await?, limiter.code(&by("bob")).await?), (429, 200));
    proxy.upstream.release();
    assert!(calls.join_all().await.iter().all(|code| *code == 200));
    limiter.reaches(IN_FLIGHT, |count| count == 0).await.map(drop)
}

#[tokio::test]
async fn every_ending_frees_its_place() -> Result<()> {
    let (setup, xds) =
        Xds::attach(Setup::new()?.workers(4), Channel::Ecds, Plugin::tidegate(capped(6)))?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter(LIVE).await?;
    has_room_for(&proxy, &limiter, 6).await?;
    limiter.counts("default", "rejected", "client_in_flight", 1).await?;

    for phase in ["headers", "body"] {
        let calls = limiter.begin(6, &held(phase));
        proxy.holding(6).await?;
        assert_eq!(limiter.code(&by("ann")).await?, 429, "paused before the {phase}");
        drop(calls);
        has_room_for(&proxy, &limiter, 6).await?;
        for _ in 0..8 {
            let reply = limiter.send(&by("ann").with(script::RESET, phase)).await;
            assert!(!reply.is_ok_and(|reply| reply.status() != 503));
        }
        has_room_for(&proxy, &limiter, 6).await?;
    }

    // The old config's requests still count under the new one, for as long as they last.
    let calls = limiter.begin(4, &held("headers"));
    proxy.holding(4).await?;
    assert!(xds.push(&proxy, Plugin::tidegate(capped(4))).await?);
    pause(11.0).await;
    assert_eq!((limiter.code(&by("ann")).await?, limiter.metric(IN_FLIGHT).await?), (429, 4));
    proxy.upstream.release();
    assert_eq!(calls.join_all().await, [200; 4]);
    has_room_for(&proxy, &limiter, 4).await?;
    assert_eq!(limiter.faults().await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn open_websockets_hold_a_clients_place_but_not_the_upstreams() -> Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let listener = Listener::new("sockets")
        .filters([filter("sockets", keyed(json!({"client": {"max_in_flight": 40}})))])
        .with_manager(json!({"upgrade_configs": [{"upgrade_type": "websocket"}]}));
    let proxy = Setup::new()?.listener(listener).start().await?;
    let limiter = proxy.limiter("sockets").await?;
    let others = limiter.crowd(50.0, |call| call.with(script::HOLD_MS, "30"));
    let mut sockets = Vec::new();
    for _ in 0..40 {
        let mut socket = tokio::net::TcpStream::connect(proxy.envoy.address("sockets")).await?;
        let upgrade = format!(
            "GET / HTTP/1.1\r\nhost: a\r\n{KEY}: ann\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
        );
        socket.write_all(upgrade.as_bytes()).await?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(socket.read_u8().await?);
        }
        assert!(head.starts_with(b"HTTP/1.1 101"));
        sockets.push(socket);
    }
    let tally = others.next(3.0).await?;
    assert!(tally.served > 0.97, "{tally:?}");
    assert_eq!(limiter.code(&by("ann")).await?, 429);
    sockets[0].write_u8(7).await?;
    assert_eq!(sockets[0].read_u8().await?, 7);
    drop((sockets, others));
    until("room for ann", async || limiter.code(&by("ann")).await, |code| *code == 200).await?;
    limiter.reaches(IN_FLIGHT, |count| count == 0).await.map(drop)
}

/// Returns a proxy whose one worker trapped with four of ann's requests in flight.
async fn trap_the_worker(failure_policy: &str) -> Result<(Proxy, Limiter)> {
    let config = merge(
        capped(4),
        json!({"rules": [{"name": "once", "match": {"path_prefix": "/once"}, "rate": "1/day"}]}),
    );
    let plugin = saboteur::rebuilt(Plugin::tidegate(config))
        .name("trapped")
        .with(json!({"failure_policy": failure_policy}));
    let mut proxy = saboteur::listen(Setup::new()?)
        .workers(1)
        .chain("trapped", [plugin.filter()])
        .start()
        .await?;
    proxy.may_trap = true;
    let limiter = proxy.limiter("trapped").await?;
    assert_eq!(limiter.spend(&by("ann").to("/once")).await?, 1);
    let _calls = limiter.begin(4, &held("headers"));
    limiter.reaches(IN_FLIGHT, |count| count == 4).await?;
    saboteur::order(&proxy, nobody().to("/trap")).await?;
    limiter.reaches(IN_FLIGHT, |count| count == 0).await?;
    limiter.reports("worker_lost", "trapped or hung").await?;
    Ok((proxy, limiter))
}

#[tokio::test]
async fn a_trapped_worker_fails_open_and_is_reported() -> Result<()> {
    let (_proxy, limiter) = trap_the_worker("FAIL_OPEN").await?;
    assert_eq!(limiter.spend(&by("ann").to("/once")).await?, 50);
    pause(1.0).await;
    assert_eq!(limiter.metric("workers_lost").await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_reloaded_worker_keeps_the_buckets_and_forgets_the_lost_requests() -> Result<()> {
    let (proxy, limiter) = trap_the_worker("FAIL_RELOAD").await?;
    until("room for ann", async || limiter.code(&by("ann")).await, |code| *code == 200).await?;
    has_room_for(&proxy, &limiter, 4).await?;
    assert_eq!(limiter.code(&by("ann").to("/once")).await?, 429);
    limiter.reaches("workers_lost", |count| count == 0).await.map(drop)
}

#[tokio::test]
async fn a_pause_of_all_of_envoy_leaves_no_worker_lost() -> Result<()> {
    let proxy = Setup::new()?.controller().limiter("paused", capped(4)).start().await?;
    let limiter = proxy.limiter("paused").await?;
    limiter.race(80, |index| by(index.to_string())).await?;
    limiter.is_run_by("service").await?;
    let envoy = Pid::from_raw(proxy.envoy.pid() as i32);
    kill(envoy, Signal::SIGSTOP)?;
    pause(6.0).await;
    kill(envoy, Signal::SIGCONT)?;
    let beats = limiter.metric("controller_heartbeats").await?;
    limiter.reaches("controller_heartbeats", |count| count >= beats + 2).await?;
    limiter.reaches("workers_lost", |count| count == 0).await.map(drop)
}

#[tokio::test]
async fn a_rules_cap_is_counted_apart_from_the_clients() -> Result<()> {
    let export = json!({"name": "export", "match": {"path_prefix": "/export"}, "max_in_flight": 2});
    let proxy = Setup::new()?
        .workers(4)
        .limiter("caps", merge(capped(5), json!({"rules": [export]})))
        .start()
        .await?;
    let limiter = proxy.limiter("caps").await?;
    let _racing = ["/export", "/"].map(|path| limiter.begin(20, &held("headers").to(path)));
    for (rule, refused) in [("export", 18), ("default", 15)] {
        limiter.counts(rule, "rejected", "client_in_flight", refused).await?;
    }
    proxy.holding(7).await
}
