//! Limiters and clusters that are gone.

use crate::runtime::controller::IDLE_GATE_KEPT;
use crate::runtime::gate_list::{CROWDED, MAX_GATES, MAX_OWN_NAMES};
use crate::runtime::registry::{self, KEPT_FOR, MAX_LIMITERS};
use crate::testing::{ANN, ID, Proxy, test};
use serde_json::{Value, json};

fn remove_filters(proxy: &mut Proxy) {
    for root in std::mem::take(&mut proxy.roots) {
        root.filter.borrow_mut().close(proxy.time());
    }
}

fn daily(name: &str) -> Value {
    json!({"name": name, "client": {"rate": "3/day"}})
}

#[test]
fn the_service_syncs_a_limiter_only_while_it_has_filters() {
    let mut proxy = Proxy::default();
    proxy.host.env.borrow_mut().insert("TIDEGATE_SECRET".into(), b"a secret for this test".into());
    proxy.start_service();
    let syncs_in_a_while = |proxy: &Proxy| {
        let before = proxy.host.calls.borrow().len();
        proxy.run(10.0);
        proxy.host.calls.borrow().len() - before
    };
    for _ in 0..2 {
        proxy.configure(2, json!({"fleet": {"cluster": "redis"}}));
        assert!(syncs_in_a_while(&proxy) > 0);
        assert_eq!(proxy.status().controller.run_by, "service");
        remove_filters(&mut proxy);
        proxy.run(4.0);
        assert_eq!(syncs_in_a_while(&proxy), 0);
    }
}

#[test]
fn a_removed_limiter_keeps_its_quotas_for_a_while_and_then_frees_them() {
    let mut proxy = Proxy::new(1, daily("old"));
    assert_eq!(proxy.burst(5, ANN), 3);
    (0..5000).for_each(|client| _ = proxy.admits(&[(ID, &client.to_string())]));
    for (absence, admitted) in [(KEPT_FOR.0 - 60.0, 0), (KEPT_FOR.0, 3)] {
        proxy.run(2.0);
        remove_filters(&mut proxy);
        let values = |proxy: &Proxy| -> usize {
            proxy.host.data.borrow().values().map(|(value, _)| value.len()).sum()
        };
        let before = values(&proxy);
        proxy.skip(absence);
        proxy.configure(1, daily("other"));
        proxy.run(10.0);
        assert_eq!(values(&proxy) < before / 3, admitted > 0);
        remove_filters(&mut proxy);
        proxy.configure(1, daily("old"));
        assert_eq!(proxy.burst(5, ANN), admitted);
    }
    assert_eq!(proxy.faults("corrupt_record"), 0);
}

#[test]
fn a_full_registry_makes_room_for_new_limiters() {
    let mut proxy = Proxy::default();
    for index in 0..MAX_LIMITERS {
        proxy.configure(1, daily(&index.to_string()));
        proxy.run(0.11);
        remove_filters(&mut proxy);
    }
    proxy.start_service();
    proxy.configure(1, daily("new"));
    proxy.run(12.0);
    let status = proxy.status();
    assert_eq!((status.name.as_str(), status.controller.run_by.as_str()), ("new", "service"));
    assert!(registry::names(&(proxy.host.clone() as _)).len() <= MAX_LIMITERS);
}

/// Each cluster's ceiling admits two requests, and no more within a test.
fn gateway() -> Proxy {
    Proxy::new(1, json!({"ceiling": {"rate": "2/day"}}))
}

fn admitted(proxy: &Proxy, cluster: &str, count: usize) -> usize {
    proxy.set_property("xds/cluster_name", cluster);
    proxy.burst(count, ANN)
}

#[test]
fn an_idle_cluster_is_released_but_its_ceiling_is_not_refilled() {
    let proxy = gateway();
    assert_eq!(admitted(&proxy, "gone", 3), 2);
    for (wait, listed) in [(IDLE_GATE_KEPT.0 - 60.0, 1), (120.0, 0)] {
        proxy.run(wait);
        assert_eq!(proxy.status().upstreams.len(), listed);
        assert_eq!(proxy.host.sum("upstream.gone.ceiling"), listed as u64);
    }
    assert_eq!(admitted(&proxy, "gone", 3), 0);
    proxy.run(2.0);
    assert_eq!(proxy.upstream().cluster, "gone");
}

#[test]
fn a_removed_limiters_gauges_fall_to_zero() {
    let mut proxy = gateway();
    proxy.start_service();
    admitted(&proxy, "orders", 1);
    proxy.run(2.0);
    assert_eq!(proxy.host.sum("upstream.orders.ceiling"), 1);
    remove_filters(&mut proxy);
    proxy.run(70.0);
    assert_eq!(proxy.host.sum("upstream.orders."), 0);
}

#[test]
#[cfg_attr(target_arch = "wasm32", ignore = "slow")]
fn endless_new_clusters_each_get_a_ceiling_in_bounded_memory() {
    let proxy = gateway();
    assert_eq!(admitted(&proxy, "busy", 3), 2);
    let mut names = (0..).map(|number: u32| number.to_string());
    let mut churn = |clusters: usize| {
        for _ in 0..clusters / 100 {
            for name in names.by_ref().take(MAX_GATES - CROWDED - 1) {
                assert_eq!(admitted(&proxy, &name, 3), 2, "cluster {name}");
            }
            assert_eq!(admitted(&proxy, "busy", 1), 0);
            proxy.run(1.5);
        }
        (proxy.host.data.borrow().len(), proxy.host.metric_count())
    };
    let (keys, metrics) = churn(MAX_OWN_NAMES as usize + MAX_GATES + 300);
    assert_eq!(churn(500), (keys, metrics));
    assert_eq!(proxy.faults("too_many_clusters"), 0);
}

#[test]
fn clusters_that_found_no_room_get_their_own_ceilings_once_there_is_some() {
    let proxy = gateway();
    (0..MAX_GATES).for_each(|number| _ = admitted(&proxy, &number.to_string(), 1));
    assert_eq!(["a", "b"].map(|cluster| admitted(&proxy, cluster, 3)), [2, 0]);
    assert!(proxy.faults("too_many_clusters") > 0);
    proxy.run(12.0);
    assert_eq!(["a", "b"].map(|cluster| admitted(&proxy, cluster, 3)), [2, 2]);
}
