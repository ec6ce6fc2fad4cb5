//! One scenario through one set-up, as saved. A file for each lets separate runs add up to one report.

use super::setup::Setup;
use crate::output::{milliseconds, or_dash, percent};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::path::{Path, PathBuf};
use tidegate_lab::driver::Run;
use tidegate_lab::model::{Record, Role, Scenario, Step};
use tidegate_sim::Trial;

/// Seconds between the points of a timeline.
pub const STEP: f64 = 0.5;
/// A driver further behind than this was short of CPU, and so was Envoy.
const WORST_LAG: f64 = 0.02;
pub const MISSED: &str = "MISSED";

#[derive(Deserialize, Serialize)]
pub struct Scored {
    pub scenario: String,
    pub setup: Setup,
    /// The Envoy and the module that were run.
    pub build: String,
    /// The worst of the seeds played.
    pub seed: u64,
    /// See `Target::ratio`.
    pub target_ratio: f64,
    pub reference_lost: f64,
    pub reference_quiet_failed: f64,
    pub refused: f64,
    pub disturbed: Range<f64>,
    pub in_time: f64,
    pub lost: f64,
    pub quiet_failed: f64,
    pub quiet_failed_when_covered: f64,
    pub unscored_rejected: f64,
    pub p95: Option<f64>,
    pub unloaded_p95: f64,
    pub goodput: f64,
    /// Absent when it never recovered.
    pub p95_recovery: Option<f64>,
    pub service_recovery: Option<f64>,
    pub swing: Option<f64>,
    pub lag: f64,
    pub broken: usize,
    pub timeline: Vec<Point>,
}

#[derive(Deserialize, Serialize)]
pub struct Point {
    pub time: f64,
    pub offered: f64,
    pub capacity: f64,
    pub ceiling: Option<f64>,
    pub goodput: f64,
    pub quiet_failed: Option<f64>,
    pub p95: Option<f64>,
}

impl Scored {
    pub const COLUMNS: [&str; 16] = [
        "scenario",
        "set-up",
        "target",
        "lost",
        "ref. lost",
        "quiet failed",
        "ref. quiet",
        "refused",
        "if covered",
        "unscored rejected",
        "p95",
        "unloaded",
        "goodput",
        "p95 back",
        "95% served",
        "swing",
    ];

    /// `ceilings` has one entry for each [`STEP`].
    pub fn new(
        scenario: &Scenario,
        setup: Setup,
        build: String,
        seed: u64,
        run: &Run,
        ceilings: Vec<Option<f64>>,
    ) -> Self {
        let record = run.record();
        let score = record.score();
        let reference = Trial::new(scenario.clone(), seed).reference();
        let finite = |time: f64| time.is_finite().then_some(time);
        let timeline =
            record.timeline(STEP).into_iter().zip(ceilings).zip(quiet_timeline(scenario, run)).map(
                |((step, ceiling), quiet)| Point {
                    time: step.span.start.midpoint(step.span.end),
                    offered: step.offered,
                    capacity: step.capacity,
                    ceiling,
                    goodput: step.good,
                    quiet_failed: (quiet.demand > 0.0).then(|| 1.0 - quiet.served / quiet.demand),
                    p95: step.p95,
                },
            );
        Self {
            scenario: scenario.name.clone(),
            setup,
            build,
            seed,
            target_ratio: scenario.target.ratio(&score, &reference),
            reference_lost: reference.lost,
            reference_quiet_failed: reference.quiet_failed,
            refused: score.refused,
            disturbed: scenario.disturbed.clone(),
            in_time: scenario.scoring.in_time,
            lost: score.lost,
            quiet_failed: score.quiet_failed,
            quiet_failed_when_covered: score.quiet_failed_when_covered,
            unscored_rejected: score.unscored_rejected,
            p95: score.p95,
            unloaded_p95: score.unloaded_p95,
            goodput: score.goodput,
            p95_recovery: finite(score.timing.p95_recovery),
            service_recovery: finite(score.timing.service_recovery),
            swing: score.timing.swing,
            lag: run.lag(),
            broken: run.broken(),
            timeline: timeline.collect(),
        }
    }

    pub fn has_missed(&self) -> bool {
        let is_met = self.target_ratio <= 1.0;
        self.setup.has_targets() && !is_met
    }

    pub fn row(&self) -> [String; 16] {
        let verdict = if self.has_missed() { MISSED } else { "met" };
        let time = |time: Option<f64>| time.map_or("never".into(), |time| format!("{time:.2} s"));
        [
            self.scenario.clone(),
            self.setup.name(),
            or_dash(self.setup.has_targets().then_some(verdict), String::from),
            percent(self.lost),
            percent(self.reference_lost),
            percent(self.quiet_failed),
            percent(self.reference_quiet_failed),
            format!("{:.2}%", self.refused * 100.0),
            percent(self.quiet_failed_when_covered),
            percent(self.unscored_rejected),
            or_dash(self.p95, milliseconds),
            milliseconds(self.unloaded_p95),
            format!("{:.0}/s", self.goodput),
            time(self.p95_recovery),
            time(self.service_recovery),
            or_dash(self.swing, percent),
        ]
    }

    pub fn is_worse_than(&self, other: &Self) -> bool {
        let badness = |it: &Self| if it.setup.has_targets() { it.target_ratio } else { it.lost };
        badness(self) > badness(other)
    }

    /// Why these figures should not be trusted, if they should not.
    pub fn doubt(&self) -> Option<String> {
        let late = (self.lag > WORST_LAG)
            .then(|| format!("1% of requests left {} late or more", milliseconds(self.lag)));
        let broken = (self.broken > 0).then(|| format!("{} of its connections broke", self.broken));
        let why = Vec::from_iter(late.into_iter().chain(broken)).join(", and ");
        let (scenario, setup) = (&self.scenario, self.setup.name());
        (!why.is_empty())
            .then(|| format!("{scenario} with {setup}: {why}. Run it again on a quieter machine."))
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        std::fs::create_dir_all(dir)?;
        Ok(std::fs::write(path(dir, &self.scenario, self.setup), serde_json::to_vec(self)?)?)
    }

    pub fn load(dir: &Path, scenario: &str, setup: Setup) -> Result<Option<Self>> {
        let path = path(dir, scenario, setup);
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        path.exists().then(read).transpose().with_context(|| format!("reading {}", path.display()))
    }
}

/// The timeline with only the quiet clients scored.
fn quiet_timeline(scenario: &Scenario, run: &Run) -> Vec<Step> {
    let mut requests = run.requests().to_vec();
    for request in &mut requests {
        request.cancelled |= scenario.groups[request.group].role != Role::Quiet;
    }
    Record::new(scenario, &requests, run.attempts()).timeline(STEP)
}

fn path(dir: &Path, scenario: &str, setup: Setup) -> PathBuf {
    dir.join(format!("{scenario}.{}.json", setup.name()))
}
