//! The random worlds span the stated ranges, and are as healthy or overloaded as they claim.

use tidegate_sim::model::{Call, Scenario, catalog::world};
use tidegate_sim::{Contender, report::Row};

fn means(scenario: &Scenario) -> impl Iterator<Item = f64> {
    scenario.groups[0].calls.iter().map(|call: &Call| call.time.mean)
}

#[test]
fn worlds_reach_both_ends_of_each_range_and_stay_inside() {
    let worlds: Vec<_> = (0..2000).map(world).collect();
    let spans = |name: &str, low: f64, high: f64, value: fn(&Scenario) -> f64| {
        let least = worlds.iter().map(value).fold(f64::MAX, f64::min);
        let most = worlds.iter().map(value).fold(0.0, f64::max);
        assert!((low * 0.999..=low * 1.2).contains(&least), "{name} from {least}");
        assert!((high * 0.8..=high * 1.001).contains(&most), "{name} to {most}");
    };
    spans("endpoints", 1.0, 30.0, |it| it.groups[0].calls.len() as f64);
    spans("pools", 0.0, 3.0, |it| it.pools.len() as f64);
    spans("proxies", 1.0, 10.0, |it| it.proxies as f64);
    spans("duration", 36.0, 600.0, |it| it.duration);
    let times = || worlds.iter().flat_map(means);
    assert!(times().all(|time| (0.001..=10.0).contains(&time)));
    assert!(times().any(|time| time < 0.0012) && times().any(|time| time > 8.0));
}

#[test]
fn healthy_services_are_under_half_busy_and_overloaded_ones_ask_too_much() {
    let named =
        [tidegate_sim::model::catalog::healthy(), tidegate_sim::model::catalog::mixed()].concat();
    for it in (0..2000).map(world).chain(named) {
        let busiest = |time| {
            let load = |index: usize| {
                let phase = it.pools[index].at(time);
                it.demand_on(index, time) * phase.slowdown / phase.workers as f64
            };
            (0..it.pools.len()).map(load).fold(0.0, f64::max)
        };
        let most =
            (0..72).map(|nth| busiest(f64::from(nth) * it.duration / 72.0)).fold(0.0, f64::max);
        assert!(if it.is_healthy() { most <= 0.5 } else { most > 1.2 }, "{}: {most}", it.name);
    }
}

#[test]
fn no_limiter_is_needed_in_a_healthy_world_and_the_reference_helps_in_the_others() {
    let worlds: Vec<_> = (0..20).map(world).collect();
    for row in Row::measure(&worlds, Contender::AdmitAll, &(1..2)) {
        assert_eq!(row.meets_target(), row.scenario.is_healthy(), "{}", row.scenario.name);
    }
}
