//! No input traps the VM. [`Proxy`] checks for traps when it is dropped.

use proptest::collection::vec;
use proptest::prelude::Strategy;
use proptest::sample::select;
use std::cell::Cell;
use std::net::SocketAddr;
use std::time::Duration;
use tidegate_lab::{Client, Protocol, jwt};
use tidegate_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Handle;

/// Reads every kind of key and tries every kind of match on each request.
fn inquisitive() -> Value {
    let sources = json!([
        {"jwt_claim": ["org", "id"]},
        {"unverified_jwt_claim": "sub"},
        {"peer_identity": true},
        {"all": [{"query": "key"}, {"cookie": "session"}], "show": true},
        {"header": KEY, "show": true},
        {"header": "authorization"},
        {"address": {}},
    ]);
    let rules = json!([
        {"name": "once", "match": {"path_prefix": "/once"}, "rate": "1/day"},
        {"name": "host", "match": {"host": "*.example.com"}},
        {"name": "header", "match": {"header": {"name": KEY, "value": "x"}}},
        {"name": "route", "match": {"route": "none"}},
        {"name": "range", "match": {"address": "10.0.0.0/8"}},
    ]);
    json!({
        "client": {"key": sources, "rate": 1000, "max_in_flight": 1000},
        "plans": {"from": [{"header": "x-plan"}], "terms": {"pro": {"weight": 2}}},
        "rules": rules,
        "adapt": {"policy": "off"},
    })
}

fn jumble() -> impl Strategy<Value = Vec<u8>> {
    let pieces: [&[u8]; 14] = [
        b"%", b"%00", b"%ff", b"\xff", b"\xc3", b"..", b"/", b";", b"=", b"\"", b",", b"&", b"\\",
        b"e30",
    ];
    vec(select(pieces.to_vec()), 1..9).prop_map(|pieces| pieces.concat())
}

fn extreme_values() -> Vec<Vec<u8>> {
    let mut values = vec![
        Vec::new(),
        vec![b'a'; 60_000],
        vec![0xff; 60_000],
        b"a,".repeat(30_000),
        b"99999999999999999999".into(),
    ];
    let deep = (0..100).fold(json!(1), |inner, _| json!([inner]));
    for claim in [json!(null), json!(true), json!(1e308), json!({"a": {}}), json!("\0\n"), deep] {
        values.push(jwt::bearer(&json!({"sub": claim, "org": {"id": claim}}))[7..].into());
        values.push(jwt::bearer(&json!({"org": {"id": claim}}))[7..].into());
    }
    values
}

/// Sends bytes on a new connection, and returns the status of the answer.
async fn raw(address: SocketAddr, request: &[u8]) -> Result<u16> {
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(request).await?;
    let mut start = [0; "HTTP/1.1 200".len()];
    socket.read_exact(&mut start).await?;
    Ok(str::from_utf8(&start[9..])?.parse()?)
}

/// Sends the value in each place of a request, and returns the share that reached the upstream.
async fn send_everywhere(address: SocketAddr, value: &[u8]) -> Result<f64> {
    let places = [
        ("GET /", " HTTP/1.1\r\nhost: a"),
        ("GET /?key=", " HTTP/1.1\r\nhost: a\r\ncookie: session=1"),
        ("GET / HTTP/1.1\r\nhost: ", ""),
        ("GET /?key=1 HTTP/1.1\r\nhost: a\r\ncookie: session=", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\nx-client-id: ", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\nx-plan: ", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\nauthorization: Bearer ", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\nauthorization: Bearer e30.", ".x"),
        ("GET / HTTP/1.1\r\nhost: a\r\nauthorization: Hawk mac=1,id=", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\nx-forwarded-for: ", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\nx-envoy-attempt-count: ", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\ncontent-type: application/grpc", ""),
        ("GET / HTTP/1.1\r\nhost: a\r\nx-lab-header: cache-control: ", ""),
    ];
    let mut reached = 0.0;
    for (before, after) in places {
        let request = [before.as_bytes(), value, after.as_bytes(), b"\r\n\r\n"].concat();
        let status = raw(address, &request).await?;
        assert!(status < 500, "{status} for {before:?} {:.80}", value.escape_ascii().to_string());
        reached += f64::from(status == 200);
    }
    Ok(reached / places.len() as f64)
}

#[tokio::test]
async fn no_request_traps_the_vm() -> Result<()> {
    let abort = json!({"abort": {"header_abort": {}, "percentage": {"numerator": 100}}});
    let listener = Listener::new("target")
        .filters([config::http_filter("fault", "HTTPFault", abort), jwt::filter("payload"), filter("target", inquisitive())])
        .route(json!({"match": {"connect_matcher": {}}, "route": {"cluster": UPSTREAM, "upgrade_configs": [{"upgrade_type": "CONNECT", "connect_config": {}}]}}))
        .with_manager(json!({
            "max_request_headers_kb": 96,
            "http_protocol_options": {"accept_http_10": true, "default_host_for_http_10": "localhost", "enable_trailers": true},
            "upgrade_configs": [{"upgrade_type": "websocket"}, {"upgrade_type": "CONNECT"}],
        }));
    let proxy = Setup::new()?.listener(listener).start().await?;
    let (limiter, address) = (proxy.limiter("target").await?, proxy.envoy.address("target"));

    let mut reached = 0.0;
    let extremes = extreme_values();
    for value in &extremes {
        reached += send_everywhere(address, value).await? / extremes.len() as f64;
    }
    let jumbles = tokio::task::spawn_blocking(move || {
        let reached = Cell::new(0.0);
        for_all(30, jumble(), |value| {
            let share = Handle::current().block_on(send_everywhere(address, &value)).unwrap();
            reached.set(reached.get() + share / 30.0);
        });
        reached.get()
    });
    let reached = reached.min(jumbles.await?);
    assert!(reached > 2.0 / 3.0, "only {reached} of the requests got past Envoy's own checks");

    let connect = format!("CONNECT {0} HTTP/1.1\r\nhost: {0}\r\n\r\n", proxy.upstream.address());
    let chunked = "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nx-sum: \u{e9}\r\n\r\n";
    for (request, status) in [
        ("GET / HTTP/1.0\r\n\r\n", 200),
        ("OPTIONS * HTTP/1.1\r\nhost: a\r\n\r\n", 404),
        ("HEAD /once HTTP/1.1\r\nhost: a\r\n\r\n", 200),
        ("HEAD /once HTTP/1.1\r\nhost: a\r\n\r\n", 429),
        ("POST /once HTTP/1.1\r\nhost: a\r\ncontent-length: 100\r\n\r\nunfinished", 429),
        (&chunked.replacen('/', "/once", 1), 429),
        (chunked, 200),
        (&connect, 200),
        ("GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n", 101),
        ("POST / HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 1\r\n\r\n", 100),
        ("GET / HTTP/1.1\r\nhost: a\r\nx-envoy-fault-abort-request: 418\r\n\r\n", 418),
    ] {
        assert_eq!(raw(address, request.as_bytes()).await?, status, "{request:?}");
    }

    // The client hangs up after each byte, and then either side does in each phase of the response.
    for length in 1..=chunked.len() {
        TcpStream::connect(address).await?.write_all(&chunked.as_bytes()[..length]).await?;
    }
    for protocol in [Protocol::Http1, Protocol::Http2] {
        for (step, phase) in [script::PAUSE, script::RESET]
            .into_iter()
            .flat_map(|step| [(step, "headers"), (step, "body")])
        {
            let (client, call) =
                (Client::speaking(address, protocol), by(b"\xff").with(step, phase));
            let reply =
                tokio::time::timeout(Duration::from_millis(200), client.send(call.request())).await;
            assert!(!matches!(reply, Ok(Ok(reply)) if reply.status() == 200));
        }
    }

    limiter
        .shows("nothing in flight", |seen| {
            seen.ceiling.is_none() && seen.state == "open" && seen.in_flight == 0
        })
        .await?;
    assert!(!limiter.status().await?.heaviest.is_empty());
    assert!(limiter.status_page().await?.body.len() < 20_000, "a long key is shown whole");
    assert_eq!(limiter.race(40, |_| by(b"\xff\xfe").to("/once")).await?, 1);
    Ok(())
}
