//! Proxies whose behaviour is known, through the named scenarios.

use tidegate_sim::model::{Score, catalog};
use tidegate_sim::{Contender, Trial};

fn trial(name: &str) -> Trial {
    Trial::new(catalog::named(name).unwrap(), 1)
}

fn score(name: &str, contender: Contender) -> Score {
    let trial = trial(name);
    trial.score(&contender.run(&trial))
}

/// The expected losses are those of Envoy 1.40.2's own filters under the same load.
#[test]
fn fixed_limits_lose_what_they_lose_in_envoy() {
    use Contender::{Breaker, Static};
    for (name, contender, in_envoy) in [
        ("steady", Static, 0.0),
        ("noisy", Static, 0.0),
        ("spike", Static, 0.15),
        ("slowdown", Static, 0.99),
        ("errors", Static, 0.11),
        ("retry-storm", Static, 1.0),
        ("poison", Static, 0.0),
        ("long-poll", Static, 0.0),
        ("rotating", Static, 0.31),
        ("long-poll", Breaker, 0.10),
    ] {
        let lost = score(name, contender).lost;
        assert!((lost - in_envoy).abs() < 0.03, "{name}, {contender:?}: {lost}");
    }
}

#[test]
fn admitting_everything_loses_nothing_where_throttling_cannot_help() {
    for name in [
        "slow-endpoint",
        "slow-endpoint-shared",
        "polls-majority",
        "polls-same-path",
        "always-slow",
        "turns-slow",
        "bad-deploy-30",
        "slower-release",
        "clumps",
        "batches",
        "load-95",
        "jump-10x",
        "pauses",
    ] {
        let lost = score(name, Contender::AdmitAll).lost;
        assert!(lost < 0.005, "{name}: {lost}");
    }
}

#[test]
fn admitting_everything_loses_much_where_the_reference_does_not() {
    for name in [
        "cache-slowdown",
        "slower-release-short",
        "flood-5",
        "load-110",
        "stall",
        "thrashing",
        "rate-limited",
        "cold-start",
    ] {
        let (lost, reference) =
            (score(name, Contender::AdmitAll).lost, trial(name).reference().lost);
        assert!(lost > 0.1 && reference < 0.03, "{name}: {lost}, {reference}");
    }
}

#[test]
fn the_reference_loses_little_in_the_standard_and_mixed_scenarios() {
    for scenario in [catalog::standard(), catalog::mixed()].concat() {
        let trial = Trial::new(scenario, 1);
        assert!(trial.reference().lost < 0.03, "{}", trial.scenario.name);
    }
}

#[test]
fn a_blind_limit_keeps_newcomers_out_during_a_flood() {
    assert!(score("flood-3", Contender::Breaker).newcomer_attempts.unwrap() > 3.0);
    assert_eq!(score("flood-3", Contender::AdmitAll).newcomer_attempts, Some(1.0));
}
