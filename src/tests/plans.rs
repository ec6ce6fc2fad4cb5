//! What a change of plan or config does to a client's buckets.

use crate::runtime::limiter::Action;
use crate::testing::{ID, Proxy, for_all, header, test};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::Strategy;
use proptest::sample::select;
use serde_json::{Value, json};

fn with_plans(free: Value, pro: Value) -> Value {
    json!({"client": free, "plans": {"from": [{"header": "x-plan"}], "terms": {"pro": pro}}})
}

fn on(plan: &str) -> [(&str, &str); 2] {
    [(ID, "ann"), ("x-plan", plan)]
}

#[test]
fn a_smaller_plan_starts_empty_and_refills_at_its_own_rate() {
    let plans = with_plans(json!({"rate": "10/day"}), json!({"rate": "5000/day"}));
    let proxy = Proxy::new(2, plans);
    assert_eq!(proxy.burst(200, &on("pro")), 200);
    assert_eq!(header(&proxy.rejection(&on("free")), "ratelimit"), Some(r#""default";r=0;t=8640"#));
    proxy.skip(8641.0);
    assert_eq!(proxy.burst(9, &on("free")), 1);
}

#[test]
fn a_visit_to_a_smaller_plan_refills_no_larger_one() {
    for pro in [json!({"rate": "100/day"}), json!({"burst": 100})] {
        let proxy = Proxy::new(2, with_plans(json!({"rate": "2/day"}), pro));
        assert_eq!(proxy.burst(60, &on("pro")), 60);
        assert_eq!(
            ["free", "pro", "free", "pro"].map(|plan| proxy.burst(99, &on(plan))),
            [0, 40, 0, 0]
        );
    }
}

#[test]
fn idle_time_counts_at_the_rate_of_the_plan_before() {
    let plans = with_plans(json!({"rate": 2, "burst": 20}), json!({"rate": 50, "burst": 200}));
    for reloaded in [false, true] {
        let mut proxy = Proxy::new(2, plans.clone());
        assert_eq!(proxy.burst(200, &on("pro")), 200);
        if reloaded {
            proxy.update(plans.clone());
        }
        proxy.skip(6.0);
        assert_eq!(proxy.burst(99, &on("free")), 20);
    }
}

/// A rate, a burst and perhaps an hourly window, with the seconds that the slowest takes to fill.
fn terms() -> impl Strategy<Value = (Value, f64)> {
    let rates = select(vec![0.001, 0.1, 5.0, 300.0]);
    (rates, select(vec![1u32, 3, 40, 900]), option::of(select(vec![2, 60, 5000]))).prop_map(
        |(rate, burst, hourly)| {
            let windows = Vec::from_iter(hourly.map(|count| format!("{count}/h")));
            let fill = (f64::from(burst) / rate).max(hourly.map_or(0.0, |_| 3600.0));
            (json!({"rate": rate, "burst": burst, "windows": windows}), fill)
        },
    )
}

#[test]
fn after_any_changes_a_wait_is_at_most_the_time_to_refill_and_is_enough() {
    let rest = select(vec![0.0, 0.5, 30.0, 5000.0]);
    let visit = (0..2usize, select(vec!["/", "/costly"]), 1..60usize, rest);
    for_all(120, vec((terms(), terms(), vec(visit, 1..5)), 1..4), |configs| {
        let mut proxy = Proxy::new(1, json!({}));
        for (free, pro, visits) in configs {
            let plans =
                json!({"from": [{"header": "x-plan"}], "terms": {"free": free.0, "pro": pro.0}});
            let costly = json!({"name": "costly", "match": {"path": "/costly"}, "cost": 25});
            proxy.update(json!({"plans": plans, "rules": [costly]}));
            for (plan, path, count, rest) in visits {
                let (plan, fill) = [("free", free.1), ("pro", pro.1)][plan];
                let fields = [&on(plan)[..], &[(":path", path)]].concat();
                proxy.burst(count, &fields);
                if let Action::Reject(reply) = proxy.open(&fields).action {
                    let limits = header(&reply, "ratelimit").unwrap().split(", ");
                    let waits =
                        limits.map(|limit| limit.rsplit_once("t=").unwrap().1.parse().unwrap());
                    let wait = waits.fold(0.0, f64::max);
                    assert!(wait <= fill.ceil(), "{wait} s, where {fill} s refill all");
                    if rest == 0.5 {
                        proxy.skip(wait + 0.01);
                        assert!(proxy.admits(&fields), "{wait} s was too short");
                    }
                }
                proxy.skip(rest);
            }
        }
    });
}
