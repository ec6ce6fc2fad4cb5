//! Limiters and clusters that are gone.

use crate::runtime::registry::{self, KEPT_FOR, MAX_LIMITERS};
use crate::testing::{ANN, ID, Proxy, test};
use serde_json::{Value, json};

fn remove_filters(proxy: &mut Proxy) {
    for root in std::mem::take(&mut proxy.roots) {
        root.filter.borrow_mut().close(proxy.now());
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
    for (absence, admitted) in [(KEPT_FOR - 60.0, 0), (KEPT_FOR, 3)] {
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
