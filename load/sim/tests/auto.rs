//! The default policy, through the named scenarios.

use tidegate_model::{Scenario, Score, catalog};
use tidegate_sim::{Contender, Trial};

fn score(scenario: Scenario) -> Score {
    let trial = Trial::new(scenario, 1);
    trial.score(&Contender::Auto.run(&trial))
}

fn named(name: &str) -> Score {
    score(catalog::named(name).unwrap())
}

#[test]
fn the_standard_scenarios_lose_at_most_one_percent_and_keep_their_latency() {
    for scenario in catalog::standard() {
        let name = scenario.name.clone();
        let score = score(scenario);
        assert!(score.lost <= 0.01, "{name}: {score:?}");
        assert!(score.quiet_failed_when_covered <= 0.01, "{name}: {score:?}");
        assert!(score.p95 <= Some(score.p95_target), "{name}: {score:?}");
    }
}

#[test]
fn with_no_numbers_they_lose_at_most_three_percent() {
    for scenario in catalog::standard() {
        let name = scenario.name.clone();
        let score = score(Scenario { numbers: None, ..scenario });
        assert!(score.lost <= 0.03, "{name}: {score:?}");
    }
}

#[test]
fn nothing_is_shed_where_shedding_cannot_help() {
    for name in [
        "slow-endpoint-shared",
        "polls-start",
        "polls-majority",
        "polls-same-path",
        "always-slow",
        "bad-deploy-3",
        "slower-release",
        "jump-10x",
    ] {
        let score = named(name);
        assert!(score.lost < 0.001 && score.unscored_rejected < 0.001, "{name}: {score:?}");
    }
}

#[test]
fn a_flood_of_new_ids_starves_nobody_and_a_newcomer_gets_in_by_its_third_attempt() {
    for name in ["flood-1", "flood-3", "flood-10", "flood-5-spaced"] {
        let score = named(name);
        assert!(score.lost <= 0.01, "{name}: {score:?}");
        assert!(score.newcomer_attempts.unwrap() <= 3.0, "{name}: {score:?}");
    }
}

#[test]
fn harder_trouble_stays_a_brownout() {
    for name in [
        "cold-start",
        "three-proxies",
        "slowdown-10x",
        "turns-slow",
        "thrashing",
        "stall",
        "fast-failure",
    ] {
        let score = named(name);
        assert!(score.lost <= 0.05, "{name}: {score:?}");
    }
}
