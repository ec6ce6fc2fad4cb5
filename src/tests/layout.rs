//! What a release stored in shared data must open whole in every later one.
//!
//! `format-1.txt` is the shared data of a proxy in format 1. If a change to a record breaks this
//! test, the change needs a new format byte and a migration; the file itself never changes.
//! To record a further format: `cargo test -p tidegate record_format -- --ignored --nocapture`.

use crate::testing::{BOB, Proxy};

use crate::request::digest::SECRET_VARIABLE;
use crate::testing::test;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

const CAROL: &[(&str, &str)] = &[("x-client-id", "carol")];

fn proxy() -> Proxy {
    let proxy = Proxy::default();
    proxy.host.env.borrow_mut().insert(SECRET_VARIABLE.into(), b"a secret for this test".into());
    proxy
}

/// It uses every kind of record and of meter.
fn configure(proxy: &mut Proxy) {
    let limited =
        |key| json!({"key": key, "rate": "10/h", "windows": ["8/day"], "max_in_flight": 1});
    let config = json!({
        "overrides": [limited("bob"), limited("carol")],
        "ceiling": {"rate": 500, "burst": 100, "scope": "replica"},
        "adapt": {"policy": "step"},
        "queue": {},
        "fleet": {"cluster": "redis"},
    });
    proxy.configure(2, config);
}

#[cfg(not(target_arch = "wasm32"))]
#[test]
#[ignore = "prints a fixture"]
fn record_format() {
    use super::step::{SLOW, play};
    use crate::testing::ANN;
    let mut proxy = proxy();
    configure(&mut proxy);
    proxy.admits(ANN);
    proxy.run(1.0);
    play(&proxy, SLOW);
    proxy.burst(5, BOB);
    proxy.open(CAROL);
    proxy.run(1.1);
    (0..100).for_each(|_| _ = proxy.open(ANN));
    let data = proxy.host.data.borrow();
    let line =
        |key, value| format!("{} {}", BASE64_STANDARD.encode(key), BASE64_STANDARD.encode(value));
    let lines: std::collections::BTreeSet<_> =
        data.iter().map(|(key, (value, _))| line(key, value)).collect();
    lines.iter().for_each(|line| println!("{line}"));
}

#[test]
fn format_1_opens_whole() {
    let mut proxy = proxy();
    for line in include_str!("format-1.txt").lines() {
        let (key, value) = line.split_once(' ').unwrap();
        let [key, value] = [key, value].map(|text| BASE64_STANDARD.decode(text).unwrap());
        proxy.host.data.borrow_mut().insert(key, (value, u32::MAX - 1));
    }
    proxy.skip(12.1);
    proxy.host.seed.set(1000);

    let upstream = proxy.upstream();
    assert_eq!(upstream.ceiling, Some(425.0));
    assert_eq!((upstream.changes[0].from, upstream.changes[0].to), (Some(500.0), Some(425.0)));
    assert!(upstream.changes[0].reason.starts_with("latency_p95"));
    assert_eq!(proxy.status().heaviest.len(), 3);

    configure(&mut proxy);
    proxy.run(1.5);
    assert_eq!(proxy.upstream().ceiling, Some(425.0));
    assert_eq!(proxy.burst(10, BOB), 3);
    assert_eq!(proxy.rejection(CAROL).details, "tidegate_rejected_client_in_flight");
    assert_eq!(proxy.faults("corrupt_record") + proxy.faults("newer_record"), 0);
}
