//! Who runs the controller, and whose config it follows.

use super::step::{SLOW, play, started, stepping};
use crate::testing::test;
use crate::testing::{ANN, Proxy};
use serde_json::{Value, json};

fn fixed(rate: u32) -> Value {
    json!({"ceiling": {"rate": rate}})
}

/// Three seconds in which each listed root gets new connections, numbered from `connection`.
fn serve(proxy: &Proxy, roots: &[usize], connection: u64) {
    for step in 0..30u64 {
        proxy.set_property("connection/id", (connection + step).to_le_bytes());
        for root in roots {
            proxy.admits_on(*root, ANN);
        }
        proxy.run(0.1);
    }
}

#[test]
fn a_filter_takes_over_from_a_dead_service_and_hands_back() {
    let proxy = started();
    assert_eq!(play(&proxy, SLOW), 425.0);
    assert_eq!(proxy.status().controller.run_by, "service");

    proxy.service.take();
    assert_eq!(play(&proxy, SLOW), 361.25);
    let controller = proxy.status().controller;
    assert_eq!(controller.run_by, "filter");
    assert!(controller.age < 0.5);
    assert_eq!(proxy.faults("service_lost"), 1);

    proxy.start_service();
    assert_eq!(play(&proxy, SLOW), 307.06);
    assert_eq!(proxy.status().controller.run_by, "service");
}

#[test]
fn with_no_service_one_root_controls_and_another_follows_it() {
    let mut proxy = Proxy::new(4, fixed(100));
    while !proxy.roots.is_empty() {
        proxy.run(2.0);
        let roots = proxy.roots.len();
        proxy.roots.retain(|root| !root.filter.borrow().controller.holds_lease());
        assert_eq!(proxy.roots.len(), roots - 1);
    }
    assert_eq!(proxy.faults("service_lost"), 0);
}

#[test]
fn an_update_keeps_the_learned_ceiling_within_its_new_bounds() {
    let mut proxy = started();
    assert_eq!(play(&proxy, SLOW), 425.0);
    let mut config = stepping();
    config["client"] = json!({"rate": 1000});
    proxy.update(config.clone());
    proxy.run(2.0);
    assert_eq!(proxy.upstream().ceiling, Some(425.0));
    config["ceiling"]["min"] = json!(450);
    proxy.update(config);
    proxy.run(2.0);
    assert_eq!(proxy.upstream().ceiling, Some(450.0));
}

#[test]
fn turning_the_policy_off_pins_the_ceiling_at_its_rate() {
    let mut proxy = started();
    assert_eq!(play(&proxy, SLOW), 425.0);
    proxy.update(fixed(480));
    assert_eq!(play(&proxy, SLOW), 480.0);
}

#[test]
fn the_newest_config_wins_while_the_old_listener_drains_and_a_rollback_is_newer_still() {
    for service in [false, true] {
        let mut proxy = Proxy::new(1, fixed(100));
        if service {
            proxy.start_service();
        }
        serve(&proxy, &[0], 0);
        for (root, rate) in [(1, 200), (2, 100)] {
            proxy.configure(1, fixed(rate));
            serve(&proxy, &[root], 100 * root as u64);
            assert_eq!(proxy.upstream().ceiling, Some(rate.into()));
        }
    }
}

#[test]
fn a_rollback_that_revives_the_old_root_wins() {
    let mut proxy = Proxy::new(1, fixed(100));
    serve(&proxy, &[0], 0);
    proxy.configure(1, fixed(200));
    serve(&proxy, &[1], 100);
    assert_eq!(proxy.upstream().ceiling, Some(200.0));
    serve(&proxy, &[0], 200);
    assert_eq!(proxy.upstream().ceiling, Some(100.0));
    assert_eq!(proxy.faults("name_shared"), 0);
}

#[test]
fn a_config_that_is_only_validated_or_warming_changes_nothing() {
    let mut proxy = Proxy::new(1, fixed(100));
    serve(&proxy, &[0], 0);
    proxy.configure(2, fixed(7));
    let validated = proxy.roots.pop().unwrap();
    validated.filter.borrow_mut().close(proxy.time());
    serve(&proxy, &[0], 100);
    assert_eq!(proxy.upstream().ceiling, Some(100.0));
}

#[test]
fn a_low_ceiling_that_no_controller_renews_lapses() {
    let proxy = started();
    assert_eq!(play(&proxy, SLOW), 425.0);
    proxy.skip(20.0);
    assert!(proxy.admits(ANN));
    proxy.skip(2.0);
    assert_eq!(proxy.burst(1000, ANN), 800);
}

#[test]
fn updates_do_not_grow_shared_data() {
    let mut proxy = Proxy::new(2, fixed(100));
    let sizes = [100..110, 110..200].map(|rates| {
        for rate in rates {
            proxy.update(fixed(rate));
            proxy.burst(4, ANN);
            proxy.run(1.5);
        }
        proxy.host.stored_bytes()
    });
    assert_eq!(sizes[0], sizes[1]);
    assert_eq!(proxy.faults("worker_lost"), 0);
}

#[test]
fn limiters_share_state_only_by_name() {
    let mut proxy = Proxy::default();
    for name in ["a", "b", "a"] {
        proxy.configure(1, json!({"name": name, "client": {"rate": "1/h"}}));
    }
    let admitted = [0, 1, 2].map(|root| proxy.admits_on(root, ANN));
    assert_eq!(admitted, [true, true, false]);
    proxy.run(1.0);
    assert_eq!(proxy.limiters().len(), 2);
}
