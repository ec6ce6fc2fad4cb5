//! The `step` policy's arithmetic, with its default numbers.

use crate::testing::test;
use crate::testing::{ANN, Proxy, assert_near};
use serde_json::json;

/// What the upstream does in one interval.
#[derive(Clone, Copy)]
pub struct Interval {
    requests: usize,
    slow: usize,
    failed: usize,
}

const HEALTHY: Interval = Interval { requests: 100, slow: 0, failed: 0 };
pub const SLOW: Interval = Interval { slow: 100, ..HEALTHY };

pub fn stepping() -> serde_json::Value {
    json!({
        "ceiling": {"rate": 500, "burst": 800, "min": 300, "max": 560},
        "adapt": {"policy": "step"},
    })
}

/// A proxy that is a second into its first interval.
pub fn started() -> Proxy {
    let proxy = Proxy::new(2, stepping());
    proxy.start_service();
    // An interval starts afresh when the service takes over from a filter.
    proxy.run(1.0);
    assert!(proxy.admits(ANN));
    proxy.run(1.0);
    proxy
}

/// Plays ten seconds, and returns the ceiling after them.
pub fn play(proxy: &Proxy, interval: Interval) -> f64 {
    let sent: Vec<_> = (0..interval.requests).map(|_| proxy.open(ANN)).collect();
    let (slow, prompt) = sent.split_at(interval.slow);
    proxy.run(0.299);
    for (index, request) in prompt.iter().enumerate() {
        let failed = index < interval.failed;
        proxy.answer(request, &[(":status", if failed { "503" } else { "200" })]);
    }
    proxy.run(0.002);
    for request in slow {
        proxy.answer(request, &[]);
    }
    proxy.run(9.699);
    proxy.upstream().ceiling.unwrap()
}

#[track_caller]
fn assert_ceilings(proxy: &Proxy, interval: Interval, expected: &[f64]) {
    for ceiling in expected {
        assert_near(play(proxy, interval), *ceiling, 0.006);
    }
}

#[test]
fn bad_intervals_multiply_by_085_down_to_the_floor() {
    let proxy = started();
    assert_ceilings(&proxy, SLOW, &[425.0, 361.25, 307.0625]);
    assert_eq!(proxy.host.sum(".at_floor"), 0);
    assert_ceilings(&proxy, SLOW, &[300.0, 300.0]);
    assert_eq!(proxy.host.sum(".at_floor"), 1);
    assert_eq!(proxy.host.sum("upstream.default.ceiling"), 300);
    let changes = proxy.upstream().changes;
    assert_eq!((changes[0].from, changes[0].to), (Some(500.0), Some(300.0)));
    assert!(changes[0].reason.starts_with("latency_p95 3"));
}

#[test]
fn from_the_sixth_healthy_interval_each_multiplies_by_105_up_to_the_max() {
    let proxy = started();
    assert_ceilings(&proxy, HEALTHY, &[500.0; 5]);
    assert_ceilings(&proxy, HEALTHY, &[525.0, 551.25, 560.0, 560.0]);
}

#[test]
fn a_bad_interval_resets_the_streak_and_a_thin_one_changes_nothing() {
    let proxy = started();
    assert_ceilings(&proxy, HEALTHY, &[500.0; 4]);
    assert_ceilings(&proxy, SLOW, &[425.0]);
    assert_ceilings(&proxy, HEALTHY, &[425.0; 5]);
    let thin = Interval { requests: 19, slow: 19, failed: 0 };
    assert_ceilings(&proxy, thin, &[425.0]);
    assert_ceilings(&proxy, HEALTHY, &[446.25]);
}

#[test]
fn a_signal_must_exceed_its_threshold() {
    // With the request of `started`, these make 100 outcomes, or 20.
    for (requests, slow, failed, ceiling) in [
        (99, 5, 0, 500.0),
        (99, 6, 0, 425.0),
        (99, 0, 1, 500.0),
        (99, 0, 2, 425.0),
        (18, 18, 0, 500.0),
        (19, 19, 0, 425.0),
    ] {
        let interval = Interval { requests, slow, failed };
        assert_ceilings(&started(), interval, &[ceiling]);
    }
}

#[test]
fn the_burst_scales_with_the_ceiling_and_our_own_rejections_are_no_samples() {
    let proxy = started();
    assert_ceilings(&proxy, SLOW, &[425.0]);
    assert_eq!(proxy.burst(1000, ANN), 680);
    proxy.run(10.0);
    assert_eq!(proxy.upstream().ceiling, Some(425.0));
}
