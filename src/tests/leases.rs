//! Ceiling tokens that a worker holds to spend without asking.

use crate::testing::test;
use crate::testing::{ANN, Proxy};
use serde_json::json;

#[test]
fn no_span_of_time_admits_more_than_the_burst_and_its_refill() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (rate, burst, workers) = (rng.u32(50..2000), rng.u32(10..200), rng.usize(1..6));
        let proxy = Proxy::new(workers, json!({"ceiling": {"rate": rate, "burst": burst}}));
        // One bucket with no leases, which must be able to pay for every admission.
        let (mut tokens, mut admitted) = (f64::from(burst), 0);
        for _ in 0..60 {
            let pause = rng.f64().powi(3) * 0.3;
            proxy.run(pause);
            tokens = (tokens + pause * f64::from(rate)).min(burst.into());
            for _ in 0..(rng.f64().powi(4) * 1.5 * f64::from(burst)) as u32 + 1 {
                if proxy.admits_on(rng.usize(..workers), ANN) {
                    (tokens, admitted) = (tokens - 1.0, admitted + 1);
                    assert!(tokens > -1e-6, "seed {seed} overdrew by {}", -tokens);
                }
            }
        }
        assert!(admitted > 3 * burst, "seed {seed} admitted only {admitted}");
    }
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
fn an_unused_lease_returns_within_100_ms() {
    let proxy = after_a_request_on_the_first_of_two_workers();
    proxy.run(0.1);
    assert_eq!(burst_on_last_worker(&proxy), 200);
}

#[test]
fn a_trapped_workers_lease_returns() {
    let mut proxy = after_a_request_on_the_first_of_two_workers();
    proxy.roots.remove(0);
    proxy.run(3.0);
    assert_eq!(burst_on_last_worker(&proxy), 200);
}

#[test]
fn a_closing_root_returns_its_lease_at_once() {
    let proxy = after_a_request_on_the_first_of_two_workers();
    proxy.roots[0].filter.borrow_mut().close(proxy.now());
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
