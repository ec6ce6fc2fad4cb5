//! An idle limiter does little, and misses nothing for it.

use crate::runtime::tick;
use crate::testing::{ANN, Proxy, test};
use serde_json::json;

fn idle() -> Proxy {
    let proxy = Proxy::new(4, json!({"client": {"rate": "1/day", "burst": 8}}));
    proxy.start_service();
    proxy.burst(4, ANN);
    proxy.run(10.0);
    proxy
}

fn is_dormant(proxy: &Proxy, worker: usize) -> bool {
    proxy.roots[worker].filter.borrow().tick_period() == tick::DORMANT
}

#[test]
fn one_root_stays_awake_and_another_follows_it_in_time() {
    let mut proxy = idle();
    while proxy.roots.len() > 1 {
        let awake = Vec::from_iter((0..proxy.roots.len()).filter(|it| !is_dormant(&proxy, *it)));
        assert_eq!(awake.len(), 1);
        let (root, now) = (proxy.roots.remove(awake[0]), proxy.time());
        root.filter.borrow_mut().close(now);
        for _ in 0..100 {
            proxy.run(0.1);
            let status = proxy.status();
            assert!(status.controller.run_by == "service" && status.controller.age < 0.5);
        }
    }
    assert_eq!((proxy.faults("worker_lost"), proxy.burst(8, ANN)), (0, 4));
}

#[test]
fn a_resting_controller_sees_new_traffic_within_its_tick() {
    for step in 0..10 {
        let proxy = idle();
        proxy.run(f64::from(step) * 0.05);
        let _open = proxy.open(ANN);
        proxy.run((tick::BUSY * 2.0 + tick::CONTROLLING).0);
        assert_eq!(proxy.host.sum(".in_flight"), 1, "at step {step}");
    }
}

#[test]
fn a_root_with_sparse_traffic_takes_over_while_the_others_rest() {
    let mut proxy = Proxy::new(4, json!({"client": {"rate": 100}}));
    let trickle = |proxy: &Proxy, worker| {
        for _ in 0..40 {
            assert!(proxy.admits_on(worker, ANN));
            proxy.run(0.1);
        }
    };
    proxy.run(1.0);
    trickle(&proxy, 3);
    // The first to tick took the lease.
    let (leader, now) = (proxy.roots.remove(0), proxy.time());
    leader.filter.borrow_mut().close(now);
    trickle(&proxy, 2);
    let controller = proxy.status().controller;
    assert!(controller.run_by == "filter" && controller.age < 0.5, "{controller:?}");
}
