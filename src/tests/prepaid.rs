//! Ceiling tokens that a worker holds to spend without asking.

use crate::testing::test;
use crate::testing::{ANN, Proxy, for_all};
use proptest::collection::vec;
use serde_json::json;

#[test]
fn no_span_of_time_admits_more_than_the_burst_and_its_refill() {
    const WORKERS: usize = 5;
    // A pause, then a clump of requests, each to some worker. Most pauses and clumps are small.
    let step = (0.0..1.0f64, 0.0..1.0f64, vec(0..WORKERS, 1..8));
    let cases = (50..2000u32, 10..200u32, 1..=WORKERS, vec(step, 40..60));
    for_all(12, cases, |(rate, burst, workers, steps)| {
        let proxy = Proxy::new(workers, json!({"ceiling": {"rate": rate, "burst": burst}}));
        // One bucket with nothing prepaid, which must be able to pay for every admission.
        let (mut tokens, mut admitted) = (f64::from(burst), 0);
        for (pause, clump, order) in steps {
            let pause = pause.powi(3) * 0.3;
            proxy.run(pause);
            tokens = (tokens + pause * f64::from(rate)).min(burst.into());
            let clump = (clump.powi(4) * 1.5 * f64::from(burst)) as usize + 1;
            for worker in order.iter().cycle().take(clump) {
                if proxy.admits_on(worker % workers, ANN) {
                    (tokens, admitted) = (tokens - 1.0, admitted + 1);
                    assert!(tokens > -1e-6, "overdrew by {}", -tokens);
                }
            }
        }
        assert!(admitted > burst, "admitted only {admitted}");
    });
}

fn after_a_request_on_the_first_of_two_workers() -> Proxy {
    let proxy = Proxy::new(2, json!({"ceiling": {"rate": 1000, "burst": 200}}));
    proxy.run(1.0);
    assert!(proxy.admits_on(0, ANN));
    proxy
}

fn burst_on_last_worker(proxy: &Proxy) -> usize {
    let last = proxy.roots.len() - 1;
    (0..250).filter(|_| proxy.admits_on(last, ANN)).count()
}

#[test]
fn unused_tokens_return_within_100_ms() {
    let proxy = after_a_request_on_the_first_of_two_workers();
    proxy.run(0.1);
    assert_eq!(burst_on_last_worker(&proxy), 200);
}

#[test]
fn a_trapped_workers_tokens_return() {
    let mut proxy = after_a_request_on_the_first_of_two_workers();
    proxy.roots.remove(0);
    proxy.run(3.0);
    assert_eq!(burst_on_last_worker(&proxy), 200);
}

#[test]
fn a_closing_root_returns_its_tokens_at_once() {
    let proxy = after_a_request_on_the_first_of_two_workers();
    proxy.roots[0].filter.borrow_mut().close(proxy.time());
    assert_eq!(burst_on_last_worker(&proxy), 199);
}

#[test]
fn each_cluster_has_a_ceiling_unless_they_are_told_to_share() {
    for (per, second) in [("cluster", 10), ("limiter", 0)] {
        let proxy = Proxy::new(2, json!({"ceiling": {"rate": 10, "per": per}}));
        let admitted = ["orders", "search"].map(|cluster| {
            proxy.set_property("xds/cluster_name", cluster);
            proxy.burst(20, ANN)
        });
        assert_eq!(admitted, [10, second]);
    }
}
