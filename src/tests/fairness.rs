//! Max-min fair shares of a fixed ceiling.

use crate::testing::test;
use crate::testing::{Fields, ID, Proxy, assert_near, for_all};
use proptest::prelude::any;
use serde_json::{Value, json};

const CEILING: f64 = 200.0;
const SETTLE: f64 = 4.0;
const MEASURE: f64 = 10.0;
/// Stands for a new id on every request.
const FLOOD: &str = "flood";

/// Offers each flow's rate at random times, and returns the rates admitted and refused.
fn offer(seed: u64, mut config: Value, flows: &[(&str, Fields, f64)]) -> Vec<(f64, f64)> {
    config["ceiling"] = json!({"rate": CEILING});
    let proxy = Proxy::new(3, config);
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut arrivals = Vec::new();
    for (flow, (_, _, rate)) in flows.iter().enumerate() {
        let count = (rate * (SETTLE + MEASURE)) as u32;
        arrivals.extend((0..count).map(|turn| ((f64::from(turn) + rng.f64()) / rate, flow)));
    }
    arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (start, mut rates) = (proxy.now(), vec![(0.0, 0.0); flows.len()]);
    for (at, flow) in arrivals {
        proxy.run(start + at - proxy.now());
        let (key, fields, _) = flows[flow];
        let fresh = rng.u64(..).to_string();
        let key = [(ID, if key == FLOOD { &fresh } else { key })];
        let admitted = proxy.admits_on(rng.usize(..3), &[&key, fields].concat());
        let (served, refused) = &mut rates[flow];
        *(if admitted { served } else { refused }) += f64::from(at >= SETTLE) / MEASURE;
    }
    rates
}

/// Water-filling: the max-min shares of clients given as (demand, weight).
fn fair_shares(clients: &[(f64, f64)]) -> Vec<f64> {
    let shares = |level: f64| clients.iter().map(move |(wants, weight)| wants.min(level * weight));
    let levels = (0..20_000).map(|step| f64::from(step) / 100.0);
    let level = levels.take_while(|level| shares(*level).sum::<f64>() <= CEILING);
    shares(level.last().unwrap()).collect()
}

#[test]
fn clients_get_their_weighted_max_min_shares() {
    let names = ["a", "b", "c", "d", "e"];
    let clients = [3.0, 10.0, 50.0, 120.0, 200.0].map(|least| (least..2.0 * least, 1..4u8));
    for_all(5, (any::<u64>(), clients), |(seed, clients)| {
        let clients = clients.map(|(wants, weight)| (wants, f64::from(weight)));
        let overrides: Vec<_> = (names.iter().zip(clients))
            .map(|(key, (_, weight))| json!({"key": key, "weight": weight}))
            .collect();
        let flows: Vec<(_, Fields, _)> =
            (names.iter().zip(clients)).map(|(key, (wants, _))| (*key, &[][..], wants)).collect();
        let rates = offer(seed, json!({"overrides": overrides}), &flows);
        assert_near(rates.iter().map(|rate| rate.0).sum(), CEILING, 4.0);
        assert_eq!(rates[0].1, 0.0, "the quietest client was refused");
        for ((served, _), share) in rates.iter().zip(fair_shares(&clients)) {
            assert_near(*served, share, 0.5 + share * 0.1);
        }
    });
}

#[test]
fn a_lone_client_gets_the_whole_ceiling() {
    assert_near(offer(1, json!({}), &[("a", &[], 500.0)])[0].0, CEILING, 1.0);
}

#[test]
fn critical_traffic_is_shed_last_and_sheddable_first() {
    let config = json!({"overrides": [
        {"key": "critical", "priority": "critical"},
        {"key": "sheddable", "priority": "sheddable"},
    ]});
    let flows: [(_, Fields, _); 3] =
        [("critical", &[], 140.0), ("normal", &[], 230.0), ("sheddable", &[], 230.0)];
    let rates = offer(1, config, &flows);
    assert_eq!(rates[0].1, 0.0);
    assert_near(rates[1].0, 60.0, 3.0);
    assert_near(rates[2].0, 0.0, 1.0);
}

#[test]
fn retries_are_shed_before_first_attempts() {
    let retry: Fields = &[("x-envoy-attempt-count", "2")];
    let rates = offer(1, json!({}), &[("a", &[], 160.0), ("b", retry, 160.0)]);
    assert_near(rates[0].1, 0.0, 1.0);
    assert_near(rates[1].0, 40.0, 4.0);
}

#[test]
fn a_flood_of_new_ids_cannot_starve_an_established_client() {
    let rates = offer(1, json!({}), &[("a", &[], 40.0), (FLOOD, &[], 600.0)]);
    assert_eq!(rates[0].1, 0.0);
    assert_near(rates[1].0, 160.0, 4.0);
}
