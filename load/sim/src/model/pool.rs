//! A pool of the upstream's workers, and what it can do over time.

use crate::model::Curve;
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Pool {
    pub order: Order,
    /// In order of `start`, the first at zero.
    pub phases: Vec<Phase>,
    /// Multiplies each phase's slowdown.
    pub drift: Curve,
    /// Ordered spans in which every worker freezes, as in a garbage collection.
    pub pauses: Vec<Range<f64>>,
}

/// Who is served when there are more requests than workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Fifo,
    Random,
    /// All at once, each more slowly. The workers are cores.
    SharedCpu,
}

#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub start: f64,
    pub workers: usize,
    /// Multiplies the time of work that starts in this phase.
    pub slowdown: f64,
    /// A request that finds this many waiting is answered 503 at once.
    pub queue_bound: Option<usize>,
    /// This share of requests does its work and is answered 500.
    pub error_share: f64,
    /// Added to each answer that a worker gives, without keeping the worker.
    pub delay: f64,
    /// Work takes this much longer (0.1 is 10%) for each request waiting per worker.
    pub thrash: f64,
    pub rate_limit: Option<RateLimit>,
}

/// A token bucket ahead of the queue, which answers 503 when empty.
#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    pub rate: f64,
    pub burst: f64,
}

impl Phase {
    pub const fn healthy(workers: usize) -> Self {
        Self {
            start: 0.0,
            workers,
            slowdown: 1.0,
            queue_bound: None,
            error_share: 0.0,
            delay: 0.0,
            thrash: 0.0,
            rate_limit: None,
        }
    }

    /// The seconds of healthy work done in a second, when a request is `mean_work` of them.
    pub fn capacity(&self, mean_work: f64) -> f64 {
        let limit = self.rate_limit.map_or(f64::INFINITY, |limit| limit.rate * mean_work);
        limit.min(self.workers as f64 / self.slowdown)
    }
}

impl Pool {
    pub fn of(workers: usize) -> Self {
        Self::steady(Phase::healthy(workers))
    }

    pub fn steady(phase: Phase) -> Self {
        Self { order: Order::Fifo, phases: vec![phase], drift: Curve::flat(1.0), pauses: vec![] }
    }

    /// `inside` during `span`, and `outside` before and after.
    pub fn pulse(outside: Phase, inside: Phase, span: &Range<f64>) -> Self {
        let phases = vec![
            outside,
            Phase { start: span.start, ..inside },
            Phase { start: span.end, ..outside },
        ];
        Self { phases, ..Self::steady(outside) }
    }

    /// The phase in force, with drift applied.
    pub fn at(&self, time: f64) -> Phase {
        let begun = self.phases.partition_point(|phase| phase.start <= time);
        let phase = self.phases[begun.saturating_sub(1)];
        Phase { slowdown: phase.slowdown * self.drift.at(time), ..phase }
    }

    /// The mean of [`Phase::capacity`] over `span`, less the pauses.
    pub fn capacity(&self, span: &Range<f64>, mean_work: f64) -> f64 {
        let paused: f64 = self
            .pauses
            .iter()
            .map(|pause| (pause.end.min(span.end) - pause.start.max(span.start)).max(0.0))
            .sum();
        let total: f64 = self.sample(span).map(|phase| phase.capacity(mean_work)).sum();
        total / f64::from(SAMPLES) * (1.0 - paused / (span.end - span.start))
    }

    /// The phases at even steps through `span`.
    pub(super) fn sample(&self, span: &Range<f64>) -> impl Iterator<Item = Phase> {
        let (start, step) = (span.start, (span.end - span.start) / f64::from(SAMPLES));
        (0..SAMPLES).map(move |index| self.at(start + (f64::from(index) + 0.5) * step))
    }

    pub(super) fn is_paused(&self, time: f64) -> bool {
        self.pause_ahead(time).is_some_and(|pause| pause.start <= time)
    }

    /// When a phase next begins, or a pause begins or ends.
    pub(super) fn next_change(&self, time: f64) -> f64 {
        let pause = self.pause_ahead(time).into_iter().flat_map(|pause| [pause.start, pause.end]);
        let changes = self.phases.iter().map(|phase| phase.start).chain(pause);
        changes.filter(|&at| at > time).fold(f64::INFINITY, f64::min)
    }

    fn pause_ahead(&self, time: f64) -> Option<&Range<f64>> {
        self.pauses.get(self.pauses.partition_point(|pause| pause.end <= time))
    }
}

/// Exact when phases change between spans; a change inside one is placed to within 0.25% of it.
const SAMPLES: u32 = 200;
