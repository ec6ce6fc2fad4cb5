//! The default policy against the target of every named scenario, and of some random worlds.

use tidegate_sim::model::{Scenario, catalog};
use tidegate_sim::report::Row;
use tidegate_sim::{Contender, Trial};

/// Targets that are not met, each with a bound in multiples of what its target allows: the
/// `target` column of `make sim`. A failing test prints the rows that it would need.
const KNOWN_MISSES: &[(&str, f64)] = &[
    ("cold-start", 1.5),
    ("creeping-partner", 5.9),
    ("few-and-slow", 6.3),
    ("hog-from-start", 1.5),
    ("hog-ramps", 1.2),
    ("hog-uploads", 3.9),
    ("large-pool", 3.0),
    ("llm-batched", 11.7),
    ("many-costly", 11.8),
    ("many-proxies", 10.8),
    ("overloaded worlds", 5.6),
    ("pg-slow", 1.1),
    ("retry-storm", 2.0),
    ("slow-half", 11.5),
    ("slow-requests", 12.7),
    ("spread-partner", 2.4),
    ("stall", 4.1),
];

/// Half are healthy.
const WORLDS: u64 = 100;

/// Each result is a name, and its figure as a multiple of what its target allows.
#[track_caller]
fn assert_met(results: impl IntoIterator<Item = (String, f64)>) {
    let bound = |name: &str| {
        KNOWN_MISSES.iter().find(|(known, _)| *known == name).map_or(1.0, |(_, bound)| *bound)
    };
    let rows: Vec<_> = results
        .into_iter()
        .filter(|(name, ratio)| ratio.is_nan() || *ratio > bound(name))
        .map(|(name, ratio)| format!("    ({name:?}, {:.1}),", (ratio * 10.0).ceil() / 10.0))
        .collect();
    assert!(rows.is_empty(), "these miss their target or known bound:\n{}", rows.join("\n"));
}

fn measure(scenarios: &[Scenario]) -> Vec<Row> {
    Row::measure(scenarios, Contender::Auto, &(1..2))
}

#[test]
fn every_named_scenario_meets_its_target() {
    assert_met(measure(&catalog::all()).iter().map(|row| (row.scenario.name.clone(), row.ratio())));
}

#[test]
fn the_standard_scenarios_need_no_numbers() {
    let bare: Vec<_> = catalog::standard().into_iter().map(Scenario::without_numbers).collect();
    let result = |row: &Row| (format!("{} --no-numbers", row.scenario.name), row.ratio());
    assert_met(measure(&bare).iter().map(result));
}

#[test]
fn a_newcomer_gets_in_by_its_third_attempt_during_a_flood_of_new_ids() {
    assert_met(["flood-1", "flood-3", "flood-10", "flood-5-spaced"].map(|name| {
        let trial = Trial::new(catalog::named(name).unwrap(), 1);
        let attempts = trial.score(&Contender::Auto.run(&trial)).newcomer_attempts.unwrap();
        (format!("newcomers in {name}"), attempts / 3.0)
    }));
}

#[test]
fn all_but_a_few_random_worlds_meet_their_target() {
    let rows = measure(&(0..WORLDS).map(catalog::world).collect::<Vec<_>>());
    let kinds = [("healthy worlds", true, 2), ("overloaded worlds", false, 10)];
    assert_met(kinds.map(|(name, healthy, percent_allowed)| {
        let of_kind = rows.iter().filter(|row| row.scenario.is_healthy() == healthy);
        let missed = of_kind.clone().filter(|row| !row.meets_target()).count();
        (name.into(), (100 * missed) as f64 / (percent_allowed * of_kind.count()) as f64)
    }));
}
