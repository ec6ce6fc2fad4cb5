//! The random worlds span the stated ranges, and stay cheap to run.

use tidegate_model::Scenario;
use tidegate_sim::{Contender, Trial, world};

fn rate(scenario: &Scenario, time: f64) -> f64 {
    scenario.groups.iter().map(|group| group.clients as f64 * group.rate.at(time)).sum()
}

fn expected_requests(scenario: &Scenario) -> f64 {
    let window = scenario.scoring.window;
    (0..9).map(|nth| rate(scenario, (f64::from(nth) + 0.5) * window) * window).sum()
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
    spans("service time", 0.001, 2.0, |it| it.service.phases[0].service_time);
    spans("rate", 5.0, 50_000.0, |it| rate(it, it.disturbed.start));
    spans("proxy workers", 1.0, 32.0, |it| it.workers_per_proxy as f64);
    spans("proxies", 1.0, 5.0, |it| it.proxies as f64);
    spans("requests", 1800.0, 300_000.0, expected_requests);
    spans("clients", 1.0, 10_000.0, |it| {
        let usual = it.groups.iter().filter(|group| group.rate.at(0.0) > 0.0);
        usual.map(|group| group.clients as f64).sum()
    });
}

#[test]
fn a_window_is_long_enough_to_react_in_and_calm_demand_fits() {
    for scenario in (0..2000).map(world) {
        let calm = 0.0..scenario.disturbed.start;
        assert!(scenario.scoring.window >= 1.99 * scenario.scoring.in_time, "{}", scenario.about);
        assert!(
            rate(&scenario, 0.0) <= 0.85 * scenario.service.capacity(&calm),
            "{}",
            scenario.about
        );
    }
}

#[test]
fn the_reference_loses_far_less_than_a_fixed_limit() {
    let (mut reference, mut fixed) = (0.0, 0.0);
    for scenario in (0..).map(world).filter(|it| expected_requests(it) < 10_000.0).take(25) {
        let trial = Trial::new(scenario, 1);
        reference += trial.reference_loss();
        fixed += trial.score(&Contender::Static.run(&trial)).lost;
    }
    assert!(reference < fixed / 4.0, "{reference} against {fixed}");
}
