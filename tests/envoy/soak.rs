//! The long tests of memory, which `make soak` runs.

use std::time::Instant;
use tidegate_lab::config::ADMIN_CLUSTER;
use tidegate_lab::{Client, Protocol, jwt};
use tidegate_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MEGABYTE: u64 = 1 << 20;

/// Envoy's resident memory in bytes, the VMs' included.
fn resident(proxy: &Proxy) -> Result<u64> {
    let pid = proxy.envoy.pid().to_string();
    let output = std::process::Command::new("ps").args(["-o", "rss=", "-p", &pid]).output()?;
    Ok(str::from_utf8(&output.stdout)?.trim().parse::<u64>()? * 1024)
}

/// Uses each key once, four to a request and on bare sockets for speed. Each must be admitted.
async fn use_once(proxy: &Proxy, keys: std::ops::Range<u64>) -> Result<()> {
    const CONNECTIONS: u64 = 25;
    let connection = async |index| {
        let mut socket = TcpStream::connect(proxy.envoy.address("many")).await?;
        let mut reply = Vec::with_capacity(1024);
        for first in (keys.start + 4 * index..keys.end).step_by(4 * CONNECTIONS as usize) {
            let keys: String = (first..first + 4).map(|key| format!("{KEY}: {key}\r\n")).collect();
            socket.write_all(format!("GET / HTTP/1.1\r\nhost: a\r\n{keys}\r\n").as_bytes()).await?;
            reply.clear();
            while reply.len() < 12
                || reply.starts_with(b"HTTP/1.1 200") && !reply.ends_with(b"\r\n\r\n")
            {
                anyhow::ensure!(socket.read_buf(&mut reply).await? > 0, "Envoy hung up");
            }
            assert!(
                reply.starts_with(b"HTTP/1.1 200"),
                "a new client got {}",
                reply.escape_ascii()
            );
        }
        Ok(())
    };
    futures_util::future::try_join_all((0..CONNECTIONS).map(connection)).await.map(drop)
}

#[tokio::test]
#[ignore = "long"]
async fn five_million_keys_fill_the_table_and_no_more() -> Result<()> {
    let listener = Listener::new("many")
        .filters([filter("many", allowing(20))])
        .route(config::direct_route("/", 200));
    let proxy = Setup::new()?.listener(listener).start().await?;
    let limiter = proxy.limiter("many").await?;
    assert_eq!(limiter.spend(&by("debtor")).await?, 20);
    let empty = proxy.allocated().await?;
    use_once(&proxy, 0..250_000).await?;
    assert!(limiter.metric("table_evictions").await? <= 2);
    use_once(&proxy, 250_000..1_000_000).await?;
    let full = (proxy.allocated().await?, resident(&proxy)?);
    use_once(&proxy, 1_000_000..5_000_000).await?;
    let end = (proxy.allocated().await?, resident(&proxy)?);
    let held = limiter.metric("table_clients").await?;
    println!(
        "heap when empty: {empty}; heap and resident after 1 million keys: {full:?}; after 5 million: {end:?}; clients held: {held}"
    );
    assert!(end.0 < empty + 34 * MEGABYTE, "the table is over its size");
    assert!(end.0 < full.0 + 2 * MEGABYTE && end.1 < full.1 + 16 * MEGABYTE, "memory grew");
    assert_eq!(
        (limiter.spend(&by("debtor")).await?, limiter.spend(&by("newcomer")).await?),
        (0, 20)
    );
    assert!(limiter.metric("table_evictions").await? > 4_000_000);
    Ok(())
}

#[tokio::test]
#[ignore = "long"]
async fn mixed_traffic_leaves_no_drift() -> Result<()> {
    let seconds: f64 = std::env::var("SOAK_SECONDS")?.parse()?;
    let config = json!({
        "exempt_paths": ["/healthz"],
        "client": {"key": [{"jwt_claim": "sub"}, {"header": KEY}], "rate": 40, "windows": ["1000000/day"], "max_in_flight": 50},
        "rules": [{"name": "bulk", "match": {"path_prefix": "/bulk"}, "cost": 2, "priority": "sheddable"}],
        "adapt": {"upstream_stats": {"admin_cluster": ADMIN_CLUSTER}},
        "queue": {"max_wait": "200ms"},
        "table": {"clients": 1000},
    });
    let proxy = Setup::new()?
        .workers(4)
        .controller()
        .chain("soak", [jwt::filter("payload"), filter("soak", config)])
        .start()
        .await?;
    let limiter = proxy.limiter("soak").await?;
    let mut http2 = proxy.limiter("soak").await?;
    http2.client =
        Client::speaking(proxy.envoy.address("soak"), Protocol::Http2).connect(8).await?;
    let token = jwt::bearer(&json!({"sub": "ann"}));
    let mixed = move |index: usize| {
        let call = by((index % 23).to_string());
        match index % 20 {
            0 => call.with(script::RESET, "headers"),
            1 => call.with(script::RESET, "body"),
            2 => call.to("/poll").with(script::PAUSE, "headers"),
            3 => call.with(script::STREAM_MS, "1500"),
            4 => call.to("/healthz"),
            5 => call.with("content-type", "application/grpc"),
            6 | 7 => call.to("/bulk"),
            8 | 9 => by(fastrand::u64(..).to_le_bytes().map(|byte| byte | 0x80)),
            10..14 => call.with("authorization", &token),
            _ => call,
        }
    };
    let (began, mut memory, mut sent) = (Instant::now(), Vec::new(), 0);
    while began.elapsed().as_secs_f64() < seconds || memory.len() < 4 {
        let flows = [&limiter, &http2].map(|limiter| limiter.flow(250.0, mixed.clone()));
        for workers in [16, 3] {
            proxy.upstream.set(serving(workers, 20.0))?;
            pause(7.0).await;
        }
        sent += flows.iter().map(|flow| flow.sent()).sum::<usize>();
        drop(flows);
        limiter.shows("nothing in flight", |seen| seen.in_flight == 0 && seen.queued == 0).await?;
        memory.push(resident(&proxy)? / MEGABYTE);
    }
    println!(
        "{sent} requests in {:.0?}; resident megabytes after each round: {memory:?}",
        began.elapsed()
    );
    // The first rounds fill pools and the table.
    assert!(memory[memory.len() - 1] <= memory[memory.len() / 3] + 16, "memory grew");
    limiter.counts_at_least("default", "rejected", "quota", 1).await?;
    limiter.counts_at_least("default", "admitted", "queued", 1).await?;
    assert_eq!(limiter.faults().await?, [""; 0]);
    proxy.upstream.set(serving(16, 20.0))?;
    limiter.crowd(100.0, |call| call).settles("calm", |tally| tally.served == 1.0).await.map(drop)
}
