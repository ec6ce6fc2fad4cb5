//! What the upstream can do over time.

use crate::Curve;
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Service {
    /// In order of `start`, the first at zero.
    pub phases: Vec<Phase>,
    /// Multiplies the service time.
    pub drift: Curve,
    /// Ordered spans in which every worker freezes, as in a garbage collection.
    pub pauses: Vec<Range<f64>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub start: f64,
    pub workers: usize,
    /// The mean of a log-normal time on a worker.
    pub service_time: f64,
    pub sigma: f64,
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
    pub const fn healthy(workers: usize, service_time: f64) -> Self {
        Self {
            start: 0.0,
            workers,
            service_time,
            sigma: 0.3,
            queue_bound: None,
            error_share: 0.0,
            delay: 0.0,
            thrash: 0.0,
            rate_limit: None,
        }
    }

    /// The multiple of the mean service time that lies `z` standard deviations up.
    pub fn spread(&self, z: f64) -> f64 {
        (self.sigma * (z - self.sigma / 2.0)).exp()
    }
}

impl Service {
    pub fn steady(phase: Phase) -> Self {
        Self { phases: vec![phase], drift: Curve::flat(1.0), pauses: Vec::new() }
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
        Phase { service_time: phase.service_time * self.drift.at(time), ..phase }
    }

    /// The most normal requests a second that the upstream could answer over `span`.
    pub fn capacity(&self, span: &Range<f64>) -> f64 {
        let paused: f64 = self
            .pauses
            .iter()
            .map(|pause| (pause.end.min(span.end) - pause.start.max(span.start)).max(0.0))
            .sum();
        let total: f64 = self
            .sample(span)
            .map(|phase| {
                let limit = phase.rate_limit.map_or(f64::INFINITY, |limit| limit.rate);
                limit.min(phase.workers as f64 / phase.service_time)
            })
            .sum();
        total / f64::from(SAMPLES) * (1.0 - paused / (span.end - span.start))
    }

    /// The p95 with no queue, at the slowest moment of `span`.
    pub fn unloaded_p95(&self, span: &Range<f64>) -> f64 {
        const Z_95: f64 = 1.645;
        self.sample(span)
            .map(|phase| phase.service_time * phase.spread(Z_95) + phase.delay)
            .fold(0.0, f64::max)
    }

    /// The longest mean service time in `span`.
    pub fn slowest(&self, span: &Range<f64>) -> f64 {
        self.sample(span).map(|phase| phase.service_time).fold(0.0, f64::max)
    }

    /// When `work` that a worker takes up at `start` is done, given the pauses.
    pub(crate) fn finish(&self, start: f64, work: f64) -> f64 {
        let ahead = self.pauses.partition_point(|pause| pause.end <= start);
        let mut finish = start + work;
        for pause in &self.pauses[ahead..] {
            if pause.start >= finish {
                break;
            }
            finish += pause.end - pause.start.max(start);
        }
        finish
    }

    fn sample(&self, span: &Range<f64>) -> impl Iterator<Item = Phase> {
        let (start, step) = (span.start, (span.end - span.start) / f64::from(SAMPLES));
        (0..SAMPLES).map(move |index| self.at(start + (f64::from(index) + 0.5) * step))
    }
}

/// Exact when phases change between spans; a change inside one is placed to within 0.25% of it.
const SAMPLES: u32 = 200;
