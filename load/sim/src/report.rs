//! The table of results.

use crate::model::{Scenario, Score};
use crate::{Contender, Trial};
use rayon::prelude::*;
use std::io::{Result, Write};
use std::ops::Range;

pub const LEGEND: &str = "\
Columns, each for the seed that did worst against the scenario's target:
  target  ok or MISS, and the worst figure as a multiple of what the target allows
  lost    % of the max-min fair shares not served in time
  ref     the same for the reference, which is told each pool's size and users
  excess  lost less ref, in points
  quiet   % of quiet clients' requests not served in time, and then the reference's
  refused % of all attempts in the run
  p95     of admitted requests in ms, and aim: unloaded plus 100 ms or one service time";

/// One scenario's result, for its worst seed.
pub struct Row {
    pub scenario: Scenario,
    pub seed: u64,
    pub score: Score,
    pub reference: Score,
}

impl Row {
    pub fn new(scenario: &Scenario, contender: Contender, seed: u64) -> Self {
        let trial = Trial::new(scenario.clone(), seed);
        let score = trial.score(&contender.run(&trial));
        Self { reference: trial.reference(), scenario: trial.scenario, seed, score }
    }

    /// A row for each scenario, in order, using every core.
    pub fn measure(scenarios: &[Scenario], contender: Contender, seeds: &Range<u64>) -> Vec<Self> {
        let worst = |scenario| {
            let rows =
                seeds.clone().into_par_iter().map(|seed| Self::new(scenario, contender, seed));
            rows.max_by(|a, b| a.ratio().total_cmp(&b.ratio()))
        };
        scenarios.par_iter().with_max_len(1).filter_map(worst).collect()
    }

    pub fn excess(&self) -> f64 {
        self.score.lost - self.reference.lost
    }

    /// See [`Target::ratio`](crate::model::Target::ratio).
    pub fn ratio(&self) -> f64 {
        self.scenario.target.ratio(&self.score, &self.reference)
    }

    pub fn meets_target(&self) -> bool {
        self.ratio() <= 1.0
    }
}

/// The `top` worst rows, then how many of each kind met their target.
pub fn table(out: &mut impl Write, mut rows: Vec<Row>, top: usize) -> Result<()> {
    rows.sort_by(|a, b| b.ratio().total_cmp(&a.ratio()));
    writeln!(
        out,
        "scenario             seed     target  lost   ref excess quiet   ref refused   p95   aim"
    )?;
    for row in rows.iter().take(top) {
        let Row { scenario, seed, score, reference } = row;
        let verdict = if row.meets_target() { "ok" } else { "MISS" };
        write!(out, "{:<20} {seed:>4} {verdict:<4}{:>6.1}", scenario.name, row.ratio().min(999.0))?;
        let [lost, least, excess, quiet, least_quiet, refused] = [
            score.lost,
            reference.lost,
            row.excess(),
            score.quiet_failed,
            reference.quiet_failed,
            score.refused,
        ]
        .map(|share| share * 100.0);
        write!(out, "{lost:>6.1}{least:>6.1}{excess:>7.1}{quiet:>6.1}{least_quiet:>6.1}")?;
        let (p95, aim) = (milliseconds(score.p95), milliseconds(Some(score.p95_target)));
        writeln!(out, "{refused:>8.2}{p95}{aim}  {}", scenario.about)?;
    }
    writeln!(out)?;
    for (name, world, healthy) in [
        ("named healthy", false, true),
        ("named others", false, false),
        ("healthy worlds", true, true),
        ("overloaded worlds", true, false),
    ] {
        let of_kind = |row: &&Row| {
            row.scenario.name.starts_with("world-") == world && row.scenario.is_healthy() == healthy
        };
        summary(out, name, &rows.iter().filter(of_kind).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn summary(out: &mut impl Write, name: &str, rows: &[&Row]) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let mean = |value: fn(&Row) -> f64| {
        100.0 * rows.iter().map(|row| value(row)).sum::<f64>() / rows.len() as f64
    };
    writeln!(
        out,
        "{name}: {} of {} meet their target ({:.1}%); mean lost {:.2}, ref {:.2}, refused {:.2}",
        rows.iter().filter(|row| row.meets_target()).count(),
        rows.len(),
        mean(|row| row.meets_target().into()),
        mean(|row| row.score.lost),
        mean(|row| row.reference.lost),
        mean(|row| row.score.refused),
    )
}

pub(crate) fn milliseconds(time: Option<f64>) -> String {
    time.map_or("     -".into(), |time| format!(" {:>5.0}", time * 1e3))
}
