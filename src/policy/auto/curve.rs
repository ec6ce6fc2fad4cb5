//! What is believed of how some endpoints respond to load.
//!
//! Each number of workers, slowdown and way of sharing in the [`model`](super::model) has a
//! probability. Bayes' rule updates them from each reading, and at any time they may drift or jump.

use super::model::{Conditions, Forecast, SHARINGS, Sharing};
use super::reading::{Likelihood, Reading};
use super::tuning::*;
use crate::units::Seconds;

/// Neighbouring hypotheses differ by this much, in the logarithm.
const STEP: f64 = 0.08;
/// Slowdowns run from an eighth to 250-fold, and workers up to 20,000.
const COLUMNS: usize = 96;
const USUAL: usize = 26;
const ROWS: usize = 124;
/// As good as endless.
const PLENTY: f64 = 1e9;

/// A probability for each slowdown.
type Row = [f32; COLUMNS];

fn workers(row: usize) -> f64 {
    (STEP * (row + 1) as f64).exp() - 1.0
}

fn slowdown(column: f64) -> f64 {
    STEP * (column - USUAL as f64)
}

/// Only among proxies can one have less than a worker.
fn odds(workers: f64, sharing: Sharing, among: f32) -> f32 {
    match sharing {
        Sharing::QueueAmong => {
            if workers == PLENTY {
                1.0
            } else {
                among * f32::from(SHARE.0.contains(&workers))
            }
        }
        Sharing::Apart => f32::from(workers == PLENTY),
        _ if workers < 1.0 - 2.0 * STEP => JUMP_ODDS.0,
        _ => 1.0,
    }
}

fn total(row: &[f32]) -> f32 {
    row.iter().sum()
}

fn add(row: &mut [f32], other: &[f32], share: f32) {
    row.iter_mut().zip(other).for_each(|(it, other)| *it += other * share);
}

/// Slowdowns within about `doubt` of none.
fn near_usual(doubt: f64) -> Row {
    let mut row = [0.0; COLUMNS];
    for (column, it) in row.iter_mut().enumerate() {
        *it = (-(slowdown(column as f64) / doubt.max(STEP / 2.0)).powi(2) / 2.0).exp() as f32;
    }
    let sum = total(&row);
    row.map(|it| it / sum)
}

/// One number of workers and way of sharing them.
#[derive(Clone)]
struct Case {
    workers: f64,
    sharing: Sharing,
    slowdowns: Row,
}

/// By way of sharing, and then by workers. The last of each stands for all that load has not come near.
#[derive(Clone)]
pub struct Curve {
    cases: Vec<Case>,
    rows: usize,
    sharings: &'static [Sharing],
}

impl Curve {
    /// `doubt` is how far the usual times may be off, in the logarithm.
    pub fn new(doubt: f64, sharings: &'static [Sharing]) -> Self {
        let slowdowns = near_usual(doubt).map(|it| it + (MISTAKEN / COLUMNS as f64) as f32);
        let cases = sharings.iter().map(|&sharing| Case { workers: PLENTY, sharing, slowdowns });
        Self { cases: cases.collect(), rows: 0, sharings }
    }

    /// Multiplies the odds of each number of workers, of which those near `load` must be told apart.
    pub fn expect(&mut self, load: f64, odds: &dyn Fn(f64) -> f64) {
        self.make_room(load);
        for case in &mut self.cases {
            let odds = odds(case.workers) as f32;
            case.slowdowns.iter_mut().for_each(|it| *it *= odds);
        }
    }

    /// At first half the belief is that there is no knee at all, and the rest is even over the rows.
    fn make_room(&mut self, load: f64) {
        while workers(self.rows) < load * 3.0 + 2.0 && self.rows < ROWS {
            let (workers, share) = (workers(self.rows), 1.0 / (2 * ROWS - self.rows) as f32);
            for &sharing in
                self.sharings.iter().filter(|sharing| odds(workers, **sharing, 1.0) > 0.0)
            {
                let is_rest = |it: &&mut Case| it.sharing == sharing && it.workers == PLENTY;
                let found = self.cases.iter_mut().enumerate().find(|(_, it)| is_rest(it));
                let Some((index, rest)) = found else { continue };
                let slowdowns = rest.slowdowns.map(|it| it * share * odds(workers, sharing, 1.0));
                rest.slowdowns.iter_mut().for_each(|it| *it *= 1.0 - share);
                self.cases.insert(index, Case { workers, sharing, slowdowns });
            }
            self.rows += 1;
        }
    }

    pub fn rule_out(&mut self, sharing: Sharing) {
        self.cases.retain(|it| it.sharing != sharing);
    }

    pub fn pass(&mut self, time: Seconds, among: f32) {
        let chance = |rate: f64, most: f64| (time.0 * rate).min(most) as f32;
        self.shift(
            (chance(JUMPS.0, 0.1), chance(JUMPS.1, 0.1)),
            (chance(DRIFT.0.0, DRIFT.0.1), chance(DRIFT.1.0, DRIFT.1.1)),
            among,
        );
    }

    /// The workers and the slowdown each jump with one chance, and move a step with another.
    pub fn shift(&mut self, jumps: (f32, f32), steps: (f32, f32), among: f32) {
        let (old, usual) = (self.cases.clone(), near_usual(0.0));
        let mut anew = [0.0; COLUMNS];
        old.iter().for_each(|case| add(&mut anew, &case.slowdowns, 1.0));
        let scale = 1.0 / total(&anew);
        let both = JUMP_ODDS.0 / scale;
        anew.iter_mut()
            .zip(usual)
            .for_each(|(it, usual)| *it += both * (usual + 1.0 / COLUMNS as f32));

        for (index, (new, own)) in self.cases.iter_mut().zip(&old).enumerate() {
            let is_among = own.sharing == Sharing::QueueAmong;
            let step = steps.0 * if is_among { among.max(1.0).min(SHARE.1) } else { 1.0 };
            let beside = |other: usize| {
                let is_near =
                    |it: &&Case| it.sharing == own.sharing && it.workers + own.workers < PLENTY;
                &old.get(other).filter(is_near).unwrap_or(own).slowdowns
            };
            let rows = if own.workers < PLENTY { self.rows as f32 } else { 1.0 };
            let lands = jumps.0 * odds(own.workers, own.sharing, among)
                / (2 * self.sharings.len()) as f32
                / rows;
            // A slowdown often ends, but is seldom followed by another.
            let all = total(&own.slowdowns);
            let none = total(own.slowdowns.get(USUAL - 3..=USUAL + 3).unwrap_or_default());
            let anywhere = jumps.1 * (none + all * JUMP_ODDS.2) / COLUMNS as f32;
            let stays = (1.0 - jumps.0 - jumps.1 - 2.0 * (step + steps.1)).max(0.0);
            let (below, above) = (beside(index.wrapping_sub(1)), beside(index + 1));
            let ends = jumps.1 * all * JUMP_ODDS.1;
            let mut previous = 0.0;
            for (column, new) in new.slowdowns.iter_mut().enumerate() {
                let at = |row: &Row| row.get(column).copied().unwrap_or(0.0);
                let next = own.slowdowns.get(column + 1).copied().unwrap_or(0.0);
                let moved = (at(below) + at(above)) * step + (previous + next) * steps.1;
                let jumped = at(&anew) * lands + at(&usual) * ends + anywhere;
                (previous, *new) = (*new, (*new * stays + moved + jumped) * scale);
            }
        }
    }

    /// `believed` is the slowdown that was last thought likeliest.
    pub fn update(&mut self, reading: &Reading, met: &Conditions, believed: f64) {
        self.make_room(met.most());
        let likelihood = Likelihood::new(reading, met.noise(reading, believed), 0.0);
        for case in &mut self.cases {
            let forecast = met.forecast(case.workers, slowdown(0.0), case.sharing);
            let queues = forecast.delay.0 + forecast.stretch > 1e-9;
            let presumed =
                if !queues && reading.expired > reading.served { INNOCENCE } else { 1.0 };
            let mut miss = (forecast.expect(reading).0 - reading.value) as f32;
            let step = (STEP * forecast.part_of_slowdown(reading)) as f32;
            for it in &mut case.slowdowns {
                *it *= likelihood.at(miss) * presumed;
                miss += step;
            }
        }
    }

    pub fn belief(&self) -> Belief {
        let summarise = |case: &Case| {
            let (mut share, mut moment) = (0.0, 0.0);
            for it in case.slowdowns.iter().rev() {
                (moment, share) = (moment + share, share + it);
            }
            let (share, column) =
                (f64::from(share), f64::from(moment / share.max(f32::MIN_POSITIVE)));
            (
                share,
                Hypothesis {
                    workers: case.workers,
                    slowdown: slowdown(column),
                    sharing: case.sharing,
                },
            )
        };
        let mut cases: Vec<_> = self.cases.iter().map(summarise).collect();
        let sum: f64 = cases.iter().map(|(share, _)| share).sum();
        cases.iter_mut().for_each(|(share, _)| *share /= sum);
        Belief(cases)
    }
}

#[derive(Clone, Copy)]
pub struct Hypothesis {
    pub workers: f64,
    /// The mean of the logarithm, given the rest.
    pub slowdown: f64,
    pub sharing: Sharing,
}

/// A curve in brief: hypotheses with their probabilities.
#[derive(Default)]
pub struct Belief(Vec<(f64, Hypothesis)>);

impl Belief {
    pub fn mean(&self, value: &dyn Fn(&Hypothesis) -> f64) -> f64 {
        let likely = self.0.iter().filter(|(share, _)| *share > 1e-5);
        likely.map(|(share, it)| share * value(it)).sum()
    }

    /// The probability that there are fewer workers than this.
    pub fn under(&self, load: f64) -> f64 {
        self.mean(&|it| f64::from(it.workers < load))
    }

    /// The workers that there are at most, with this probability.
    pub fn quantile(&self, share: f64) -> f64 {
        let (mut low, mut high) = (0, ROWS);
        while low < high {
            let row = (low + high) / 2;
            if self.under(workers(row) + 1e-6) > share { high = row } else { low = row + 1 }
        }
        if low < ROWS { workers(low) } else { PLENTY }
    }

    /// At the median of the workers: for each way of sharing, its probability and what it expects.
    pub fn forecasts(&self, met: &Conditions) -> [(f64, Forecast); SHARINGS.len()] {
        let workers = self.quantile(0.5);
        let median = || self.0.iter().filter(move |(_, it)| it.workers == workers);
        let all: f64 = median().map(|(share, _)| share).sum();
        SHARINGS.map(|sharing| match median().find(|(_, it)| it.sharing == sharing) {
            Some((share, it)) => (share / all, met.forecast(workers, it.slowdown, sharing)),
            None => Default::default(),
        })
    }
}
