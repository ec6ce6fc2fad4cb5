//! What needs no store. tests/fleet runs the scripts in real ones.

use super::outbox;
use super::portion::share;
use crate::host::Host;
use crate::runtime::limiter::Action;
use crate::store::Store;
use crate::testing::test;
use crate::testing::{ANN, ID, Proxy, assert_near, for_all};
use proptest::collection::vec;
use proptest::prelude::{Just, Strategy, prop_oneof};
use proptest::sample::select;
use serde_json::json;
use std::cell::Cell;

fn in_fleet(env: &[(&str, &str)]) -> Proxy {
    let mut proxy = Proxy::default();
    for (name, value) in [("TIDEGATE_SECRET", "secret")].iter().chain(env) {
        proxy.host.env.borrow_mut().insert((*name).into(), value.as_bytes().into());
    }
    let ceiling = json!({"scope": "fleet", "rate": 1e6});
    proxy.configure(
        1,
        json!({"client": {"rate": 50}, "ceiling": ceiling, "fleet": {"cluster": "redis"}}),
    );
    proxy.run(0.5);
    proxy
}

fn answer(proxy: &Proxy, body: &[u8]) {
    let token = proxy.host.calls.borrow().len() as u32 - 1;
    let mut filter = proxy.roots[0].filter.borrow_mut();
    assert!(filter.controller.reply(token, Some(200), body, proxy.time()));
}

#[test]
fn shares_add_up_to_one_and_cover_any_demand_that_fits() {
    let demands = vec(prop_oneof![1 => Just(0.0), 2 => 0.0..400.0], 1..20);
    for_all(500, (demands, select(vec![1.0, 500.0, 5000.0, f64::INFINITY])), |(demands, rate)| {
        let (members, demand) = (demands.len() as f64, demands.iter().sum::<f64>());
        let shares = demands.iter().map(|own| share(*own, members, demand, rate));
        assert_near(shares.clone().sum(), 1.0, 1e-4);
        assert!(
            rate < 1.05 * demand || shares.zip(&demands).all(|(share, own)| share * rate >= *own)
        );
    });
}

fn strange_reply() -> impl Strategy<Value = Vec<u8>> {
    let numbers = vec![0.0, -1.0, 1.0, 3.0, 1e300, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    let odd: [&[u8]; 6] = [
        b"$-7\r\n",
        b"$99999999999\r\n",
        b":1\r\n",
        b"-\xff\r\n",
        b"HTTP/1.1 200 OK\r\n",
        b"*1\r\n*1\r\n",
    ];
    let bulk = vec(select(numbers), 0..14).prop_map(|values| {
        let bytes: &[u8] = bytemuck::cast_slice(&values);
        [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
    });
    prop_oneof![3 => bulk, 1 => select(odd.map(Vec::from).to_vec())]
}

#[test]
fn no_reply_however_strange_stops_the_limiter() {
    let accepted = Cell::new(0);
    for_all(80, vec(vec(strange_reply(), 3), 4), |syncs| {
        let proxy = in_fleet(&[]);
        for replies in syncs {
            proxy.admits(ANN);
            proxy.run(0.5);
            answer(&proxy, &replies.concat());
        }
        proxy.run(0.5);
        let ceiling = proxy.upstream().ceiling.unwrap();
        assert!(ceiling > 0.0 && ceiling <= 1e6, "{ceiling}");
        accepted.set(accepted.get() + proxy.host.sum("fleet_syncs"));
    });
    assert!((20..300).contains(&accepted.get()), "{accepted:?}");
}

#[test]
fn an_error_that_quotes_the_password_is_not_repeated() {
    let proxy = in_fleet(&[("TIDEGATE_REDIS_PASSWORD", "hunter2\n")]);
    assert!(
        proxy.host.calls.borrow()[0].body.starts_with(b"*2\r\n$4\r\nAUTH\r\n$7\r\nhunter2\r\n")
    );
    answer(&proxy, &b"-ERR unknown command, with args beginning with: 'hunter2'\r\n".repeat(3));
    assert_eq!(proxy.status().fleet.unwrap().problem.unwrap(), "an unexpected reply");
}

#[test]
fn reports_that_nobody_collects_are_bounded_and_counted() {
    let proxy = in_fleet(&[]);
    let filter = &proxy.roots[0].filter;
    for client in 0..12_000 {
        assert!(proxy.admits(&[(ID, &client.to_string())]));
        if client % 1_000 == 999 {
            filter.borrow_mut().limiter.tick(&mut Vec::new(), proxy.time());
        }
    }
    let outbox = proxy.host.get(b"tidegate\0api\0fleet_outbox\0").unwrap().0;
    assert!(outbox.len() < 400_000);
    assert!(proxy.host.sum("fleet_dropped_reports") > 3_000);
}

#[test]
fn leaving_the_fleet_ends_the_calls() {
    let mut proxy = in_fleet(&[]);
    proxy.update(json!({"client": {"rate": 50}}));
    proxy.run(2.0);
    proxy.host.calls.borrow_mut().clear();
    assert_eq!(proxy.burst(60, ANN), 50);
    proxy.run(5.0);
    assert!(proxy.host.calls.borrow().is_empty() && proxy.status().fleet.is_none());
}

#[test]
fn only_requests_that_go_upstream_are_reported_and_for_every_client_they_name() {
    let mut proxy = in_fleet(&[]);
    let ceiling = json!({"scope": "replica", "rate": 10, "burst": 2});
    proxy.update(json!({"client": {"rate": 50}, "ceiling": ceiling, "queue": {"max_length": 2}, "fleet": {"cluster": "redis"}}));
    proxy.run(2.0);
    let sent: Vec<_> = (0..10).map(|_| proxy.open(&[(ID, "ann"), (ID, "bob")])).collect();
    let mut admitted = sent.iter().filter(|sent| sent.admitted()).count();
    let limiter = &mut proxy.roots[0].filter.borrow_mut().limiter;
    for _ in 0..4 {
        proxy.skip(0.1);
        let resolved = limiter.serve_queues(proxy.time());
        admitted +=
            resolved.iter().filter(|(_, action)| matches!(action, Action::Continue(_))).count();
    }
    limiter.tick(&mut Vec::new(), proxy.time());
    let mut spent = Vec::new();
    outbox::drain(&Store::new(proxy.host.clone(), "api"), &mut |spend| spent.push(spend.spent));
    assert!(sent.iter().any(|sent| sent.action == Action::Pause) && admitted < 10);
    assert_eq!(spent, [crate::units::tokens(admitted as f64); 2]);
}

#[test]
fn the_controller_knows_the_costs_of_the_config_in_force_even_after_a_rollback() {
    let mut proxy = in_fleet(&[]);
    let limit = json!({"name": "guesses", "rate": 5, "cost": {"only_status": [401]}});
    proxy.configure(1, json!({"limits": [limit], "fleet": {"cluster": "redis"}}));
    for (connection, (root, metered)) in (1u64..).zip([(1, 1), (0, 0), (1, 1)]) {
        proxy.set_property("connection/id", connection.to_le_bytes());
        for _ in 0..30 {
            proxy.admits_on(root, ANN);
            proxy.run(0.1);
        }
        let known = super::profile::metered(&Store::new(proxy.host.clone(), "api"));
        assert_eq!(known.len(), metered, "on connection {connection}");
    }
}
