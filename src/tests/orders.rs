//! An operator's orders in one proxy. tests/ runs the commands against real ones.

use crate::admit::orders::MAX_ORDERS;
use crate::host::Host;
use crate::request::digest::Secret;
use crate::runtime::operator::{self, Answer, Command, TOKEN_VARIABLE};
use crate::testing::{ANN, BOB, ID, Proxy, test};
use serde_json::json;
use std::rc::Rc;

fn proxy() -> Proxy {
    let mut proxy = Proxy::default();
    for name in [TOKEN_VARIABLE, "TIDEGATE_SECRET"] {
        proxy.host.env.borrow_mut().insert(name.into(), b"secret".into());
    }
    proxy.configure(2, json!({"client": {"rate": "1/day", "burst": 3}}));
    proxy.run(1.0);
    proxy
}

fn send(proxy: &Proxy, text: &[u8]) -> (u16, Vec<u8>) {
    operator::respond(&(proxy.host.clone() as Rc<dyn Host>), text, b"Bearer secret", proxy.time())
}

/// Returns the error, if any.
fn order(proxy: &Proxy, action: &str, key: &str, amount: f64, lasts: f64) -> Option<String> {
    ask(proxy, action, key, amount, lasts).error
}

fn ask(proxy: &Proxy, action: &str, key: &str, amount: f64, lasts: f64) -> Answer {
    let text = serde_json::to_vec(&Command {
        id: proxy.host.random(),
        action: action.into(),
        limiter: "api".into(),
        source: format!("header:{ID}"),
        digest: Secret::new(b"secret").digest(key.as_bytes()).0,
        limit: String::new(),
        amount,
        lasts,
    });
    let text = text.unwrap();
    assert_eq!([send(proxy, &text).0, send(proxy, &text).0], [202, 202]);
    proxy.run(0.95);
    serde_json::from_slice::<Answer>(&send(proxy, &text).1).unwrap()
}

#[test]
fn a_dormant_worker_knows_of_a_block_at_its_first_request() {
    for step in 0..8 {
        let proxy = proxy();
        proxy.run(5.0 + f64::from(step) * 0.25);
        assert_eq!(order(&proxy, "block", "ann", 0.0, 60.0), None);
        assert!(!proxy.admits_on(0, ANN) && !proxy.admits_on(1, ANN), "at step {step}");
    }
}

#[test]
fn a_block_reaches_idle_workers_within_a_second_and_outlasts_a_config_update() {
    let mut proxy = proxy();
    assert_eq!(order(&proxy, "block", "ann", 0.0, 60.0), None);
    assert_eq!([proxy.burst(4, ANN), proxy.burst(4, BOB)], [0, 3]);
    proxy.update(json!({"client": {"rate": "1/day", "burst": 5}}));
    assert_eq!(proxy.burst(4, ANN), 0);
    proxy.run(60.0);
    assert_eq!(proxy.burst(9, ANN), 5);
}

#[test]
fn each_grant_is_worth_its_tokens_once_and_only_while_it_lasts() {
    let proxy = proxy();
    for (own, spent) in [(3, 4), (0, 4), (0, 1)] {
        assert_eq!(order(&proxy, "grant", "ann", 4.0, 60.0), None);
        assert_eq!(proxy.burst(if spent == 4 { 20 } else { spent }, ANN), own + spent);
        proxy.run(61.0);
        assert_eq!(proxy.burst(9, ANN), 0);
    }
}

#[test]
fn orders_and_commands_are_bounded() {
    let proxy = proxy();
    for key in 0..MAX_ORDERS {
        assert_eq!(order(&proxy, "block", &key.to_string(), 0.0, 86_400.0), None);
    }
    assert!(order(&proxy, "block", "ann", 0.0, 60.0).unwrap().contains("limit of 1000"));
    assert!(proxy.admits(ANN));
    assert_eq!(order(&proxy, "block", "7", 0.0, 0.0), None);
    assert_eq!(order(&proxy, "block", "ann", 0.0, 60.0), None);
    assert!(!proxy.admits(ANN));
    assert_eq!([send(&proxy, &[b' '; 2049]).0, send(&proxy, &[b'['; 2048]).0], [431, 400]);
}

#[test]
fn the_plan_shown_is_that_of_the_last_request_or_is_not_known() {
    let mut proxy = proxy();
    let terms = json!({
        "twin": {},
        "windowed": {"windows": ["9/day"]},
        "suspended": {"burst": 0},
    });
    let config = |from: &str| {
        let org =
            json!({"name": "org", "match": {"path": "/org"}, "rate": 1, "plans": {"large": {}}});
        let plans = json!({"from": [{"header": from}], "terms": terms});
        json!({"client": {"rate": "1/day", "burst": 3}, "plans": plans, "limits": [org]})
    };
    let shown = |proxy: &Proxy| {
        let report = ask(proxy, "show", "ann", 0.0, 0.0).client;
        report.plan_is_known.then_some(report.plan)
    };
    proxy.update(config("x-plan"));
    assert_eq!(shown(&proxy), None);
    // From the fourth on, the requests are refused.
    for (named, plan) in [
        ("windowed", Some("windowed")),
        ("twin", Some("twin")),
        ("", Some("")),
        ("suspended", Some("suspended")),
        ("large", Some("large")),
        ("unlisted", Some("")),
        ("twin,windowed", None),
        ("twin", Some("twin")),
    ] {
        proxy.admits(&[(ID, "ann"), ("x-plan", named)]);
        assert_eq!(shown(&proxy).as_deref(), plan, "{named}");
    }
    proxy.update(config("x-tier"));
    assert_eq!(shown(&proxy), None);
}

#[test]
fn a_grant_that_paid_a_reservation_pays_the_cost() {
    let mut proxy = proxy();
    let cost = json!({"from": {"header": "x-cost"}, "estimate": 10});
    proxy.update(json!({"limits": [{"name": "spend", "windows": ["100/day"], "cost": cost}]}));
    proxy.run(1.0);
    let spend = || {
        let sent = proxy.open(ANN);
        proxy.answer(&sent, &[("x-cost", "50")]);
        sent.admitted()
    };
    assert_eq!((0..9).filter(|_| spend()).count(), 2);
    assert_eq!(order(&proxy, "grant", "ann", 150.0, 3600.0), None);
    assert_eq!((0..9).filter(|_| spend()).count(), 3);
    proxy.skip(86_400.0);
    assert_eq!((0..9).filter(|_| spend()).count(), 2);
}

#[test]
fn only_the_config_in_force_answers_a_command() {
    for step in 0..8 {
        let mut proxy = proxy();
        proxy.configure(2, json!({"client": {"rate": "1/day", "burst": 5}}));
        proxy.run(2.0 + f64::from(step) * 0.1);
        assert_eq!(ask(&proxy, "show", "ann", 0.0, 0.0).client.limits[0].size, 5.0, "{step}");
    }
}

#[test]
fn a_grant_names_a_limit_whose_period_differs_by_plan() {
    let mut proxy = proxy();
    let plans = json!({"pro": {"windows": ["3/month"]}});
    let limit = json!({"name": "calls", "windows": ["2/day"], "plans": plans});
    proxy.update(json!({"plans": {"from": [{"header": "x-plan"}]}, "limits": [limit]}));
    proxy.run(1.0);
    for (key, plan, own) in [("ann", "pro", 3), ("bob", "free", 2)] {
        assert_eq!(order(&proxy, "grant", key, 4.0, 60.0), None);
        assert_eq!(proxy.burst(20, &[(ID, key), ("x-plan", plan)]), own + 4);
    }
}
