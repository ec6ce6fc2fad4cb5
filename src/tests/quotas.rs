//! What one client may use.

use crate::testing::test;
use crate::testing::{ANN, BOB, ID, Proxy, assert_near};
use serde_json::json;

#[test]
fn rates_from_one_a_day_to_ten_million_a_second_are_accurate() {
    for (rate, per_second) in [
        (json!("1/day"), 1.0 / 86_400.0),
        (json!("7/h"), 7.0 / 3600.0),
        (json!(0.3), 0.3),
        (json!(50), 50.0),
        (json!(33_333), 33_333.0),
        (json!(10_000_000), 1e7),
    ] {
        for level in ["client", "ceiling"] {
            let proxy = Proxy::new(2, json!({level: {"rate": rate, "burst": 5}}));
            assert_eq!(proxy.burst(8, ANN), 5, "{level} at {rate}");
            let admitted = (0..350).map(|_| {
                proxy.skip(0.3 / per_second);
                proxy.burst(1, ANN)
            });
            assert_near(admitted.sum::<usize>() as f64, 104.5, 0.5);
        }
    }
}

#[test]
fn an_idle_client_saves_no_more_than_its_burst() {
    let proxy = Proxy::new(2, json!({"client": {"rate": 10, "burst": 20}}));
    assert_eq!(proxy.burst(30, ANN), 20);
    assert_eq!(proxy.burst(30, BOB), 20);
    proxy.skip(365.0 * 86_400.0);
    assert_eq!(proxy.burst(30, ANN), 20);
}

#[test]
fn a_wall_clock_jump_refills_nothing() {
    let proxy = Proxy::new(1, json!({"client": {"rate": "2/h"}}));
    assert_eq!(proxy.burst(3, ANN), 2);
    proxy.host.wall_clock.set(crate::units::seconds(2e9));
    assert!(!proxy.admits(ANN));
}

#[test]
fn windows_are_charged_all_or_nothing() {
    let proxy = Proxy::new(2, json!({"client": {"rate": 5, "windows": ["12/day"]}}));
    let seconds = [(); 4].map(|()| {
        proxy.skip(1.0);
        proxy.burst(50, ANN)
    });
    assert_eq!(seconds, [5, 5, 2, 0]);

    let config = json!({"client": {"rate": "1/day", "burst": 12, "windows": ["5/s"]}});
    let proxy = Proxy::new(2, config);
    let seconds = [(); 4].map(|()| {
        proxy.skip(1.0);
        proxy.burst(50, ANN)
    });
    assert_eq!(seconds, [5, 5, 2, 0]);
}

#[test]
fn requests_over_quota_take_nothing_from_the_ceiling() {
    let config = json!({
        "client": {"rate": 3}, "ceiling": {"rate": 10},
        "overrides": [{"key": "bob", "rate": 100}],
    });
    let proxy = Proxy::new(2, config);
    assert_eq!((proxy.burst(50, ANN), proxy.burst(50, BOB)), (3, 7));
}

#[test]
fn debt_is_kept_in_tokens_across_a_change_of_rate() {
    let mut proxy = Proxy::new(2, json!({"client": {"rate": 1, "burst": 100}}));
    assert_eq!(proxy.burst(100, ANN), 100);
    proxy.skip(10.0);
    proxy.update(json!({"client": {"rate": 20, "burst": 100}}));
    assert_eq!(proxy.burst(50, ANN), 10);
    proxy.skip(1.0);
    proxy.update(json!({"client": {"rate": "1/h", "burst": 100}}));
    proxy.skip(60.0);
    assert_eq!(proxy.burst(50, ANN), 20);
}

#[test]
fn debt_survives_a_table_resize() {
    let config = |clients| json!({"client": {"rate": "3/day"}, "table": {"clients": clients}});
    let mut proxy = Proxy::new(2, config(250_000));
    let keys: Vec<_> = (0..100).map(|key| key.to_string()).collect();
    let round = |proxy: &Proxy| keys.iter().filter(|key| proxy.admits(&[(ID, key)])).count();
    let mut rounds = vec![round(&proxy)];
    for clients in [1_000, 2_000_000, 5_000] {
        proxy.update(config(clients));
        rounds.push(round(&proxy));
    }
    assert_eq!(rounds, [100, 100, 100, 0]);
}

#[test]
fn an_override_wins_over_a_plan_and_a_plan_over_the_default() {
    let config = json!({
        "client": {"rate": 2},
        "plans": {"from": [{"header": "x-plan"}], "terms": {"pro": {"rate": 5}}},
        "overrides": [
            {"key": "big", "source": {"header": ID}, "rate": 9},
            {"key": "barred", "source": {"header": ID}, "burst": 0},
        ],
    });
    let proxy = Proxy::new(2, config);
    let admitted = [("a", "free"), ("b", "pro"), ("big", "pro"), ("barred", "pro")]
        .map(|(key, plan)| proxy.burst(20, &[(ID, key), ("x-plan", plan)]));
    assert_eq!(admitted, [2, 5, 9, 0]);
}

#[test]
fn a_rule_with_a_rate_has_its_own_buckets_and_one_with_a_cost_spends_the_clients() {
    let config = json!({"client": {"rate": 10}, "rules": [
        {"name": "login", "match": {"path_prefix": "/login"}, "rate": 2},
        {"name": "export", "match": {"path_prefix": "/export"}, "cost": 4},
    ]});
    let proxy = Proxy::new(2, config);
    let admitted =
        ["/login", "/export", "/"].map(|path| proxy.burst(20, &[(ID, "ann"), (":path", path)]));
    assert_eq!(admitted, [2, 2, 2]);
}

#[test]
fn shadow_mode_counts_what_it_would_refuse() {
    let config = json!({"shadow": true, "client": {"rate": 4}, "ceiling": {"rate": 6}});
    let proxy = Proxy::new(2, config);
    assert_eq!((proxy.burst(10, ANN), proxy.burst(4, BOB)), (10, 4));
    let shadowed = |reason| proxy.host.sum(&format!("decision.shadowed.reason.{reason}"));
    assert_eq!((shadowed("quota"), shadowed("ceiling")), (6, 2));
}

#[test]
fn a_place_in_flight_is_held_for_as_long_as_its_request_and_no_longer() {
    let proxy = Proxy::new(2, json!({"client": {"max_in_flight": 2}}));
    let (first, second) = (proxy.open(ANN), proxy.open(ANN));
    for _ in 0..20 {
        let reply = proxy.rejection(ANN);
        assert_eq!(reply.details, "tidegate_rejected_client_in_flight");
        assert!(proxy.admits(BOB));
        proxy.run(1.3);
    }
    proxy.answer(&first, &[]);
    proxy.hang_up(&second);
    let reopened = [(); 3].map(|()| proxy.open(ANN).admitted());
    assert_eq!(reopened, [true, true, false]);
}

#[test]
fn a_trapped_workers_requests_stop_counting() {
    let mut proxy = Proxy::new(2, json!({"client": {"max_in_flight": 2}}));
    assert!(proxy.open_on(0, ANN).admitted() && proxy.open_on(1, ANN).admitted());
    proxy.run(1.0);
    assert_eq!(proxy.upstream().in_flight, 2);
    proxy.roots.remove(0);
    assert!(!proxy.admits(ANN));
    proxy.run(10.0);
    assert_eq!(proxy.upstream().in_flight, 1);
    assert_eq!(proxy.faults("worker_lost"), 1);
    assert_eq!([(); 2].map(|()| proxy.open(ANN).admitted()), [true, false]);
}

#[test]
fn a_second_update_refills_nothing_at_a_rate_that_is_long_gone() {
    let mut proxy = Proxy::new(1, json!({"client": {"rate": 10}}));
    assert_eq!(proxy.burst(10, ANN), 10);
    proxy.update(json!({"client": {"rate": "1/h", "burst": 10}}));
    proxy.skip(2.0);
    assert!(!proxy.admits(ANN));
    proxy.update(json!({"client": {"rate": "1/h", "burst": 10}, "exempt_paths": ["/up"]}));
    assert_eq!(proxy.burst(10, ANN), 0);
}

#[test]
fn a_rule_in_shadow_mode_lets_no_blocked_client_in() {
    let config = json!({
        "overrides": [{"key": "ann", "burst": 0}],
        "rules": [{"name": "trial", "rate": 1, "shadow": true}],
    });
    let proxy = Proxy::new(1, config);
    assert_eq!((proxy.burst(5, ANN), proxy.burst(5, BOB)), (0, 5));
}

#[test]
fn a_rule_in_shadow_mode_leaves_the_clients_quota_in_force() {
    let trial = json!({"name": "trial", "rate": 1, "max_in_flight": 1, "shadow": true});
    let proxy = Proxy::new(1, json!({"client": {"rate": 5}, "rules": [trial]}));
    assert_eq!(proxy.burst(9, ANN), 5);
    let count = |name| proxy.host.sum(name);
    assert_eq!(count("rule.trial.decision.admitted"), 1);
    assert_eq!(count("rule.trial.decision.shadowed.reason.quota"), 4);
    assert_eq!(count("rule.default.decision.rejected"), 4);
}
