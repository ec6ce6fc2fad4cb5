//! How an upstream behaves at one level of load.
//!
//! ```text
//! ratio = latency / usual time        1 with no queue
//! busy  = requests in flight / ratio  the upstream's busy workers, by Little's law
//! ```

use super::estimate::{Lateness, Timing};
use super::tuning::*;
use crate::units::{Requests, Seconds, requests, seconds};

/// A weighted mean, with its standard error.
#[derive(Clone, Copy, Default)]
struct Mean {
    weight: f64,
    sum: f64,
    variance: f64,
}

impl Mean {
    fn add(&mut self, value: f64, deviation: f64, weight: f64) {
        self.weight += weight;
        self.sum += weight * value;
        self.variance += (weight * deviation).powi(2);
    }

    fn get(&self) -> (f64, f64) {
        let weight = self.weight.max(f64::MIN_POSITIVE);
        (self.sum / weight, self.variance.sqrt() / weight)
    }
}

/// Sums over requests, from which a [`Level`] is worked out.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub outcomes: f64,
    pub served: f64,
    pub expired: f64,
    /// Beyond the usual.
    pub failures: f64,
    failure_variance: f64,
    /// The usual times of the requests that were served.
    pub work: Seconds,
    load: Mean,
    latency: Mean,
    usual: Mean,
    /// Three measures of lateness: over all time in flight, as one delay, and as one stretch.
    ratio: Mean,
    delay: Mean,
    stretch: Mean,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub load: Requests,
    pub busy: Requests,
    pub ratio: f64,
    /// The standard error of the ratio.
    pub error: f64,
    pub lateness: Lateness,
    pub latency: Seconds,
    pub usual: Seconds,
    /// The share of requests that failed, beyond the usual.
    pub failing: f64,
}

impl Tally {
    pub fn add(&mut self, timing: &Timing, weight: f64) {
        let latency = timing.sample.latency;
        self.outcomes += weight;
        self.served += weight * f64::from(timing.is_served());
        self.expired += weight * f64::from(timing.expired);
        self.failures += weight * timing.failure;
        self.failure_variance += weight * timing.failure_variance;
        if timing.sample.load > Requests::ZERO {
            self.load.add(timing.sample.load.0, 0.0, weight);
        }
        if timing.is_served() || timing.expired {
            self.latency.add(latency.0, 0.0, weight);
        }
        let Some((usual, deviation)) = timing.usual else {
            self.work += latency * weight * f64::from(timing.is_served());
            return;
        };
        self.work += usual * weight * f64::from(timing.is_served());
        self.usual.add(usual.0, 0.0, weight);
        self.ratio.add(latency / usual, deviation / usual, weight * usual.0);
        self.stretch.add(latency / usual, deviation / usual, weight);
        let precision = 1.0 / (deviation.0.powi(2) + JITTER.0.powi(2));
        self.delay.add((latency - usual).0, deviation.0, weight * precision);
    }

    /// The requests whose times count.
    pub fn timed(&self) -> f64 {
        self.usual.weight
    }

    pub fn latency(&self) -> Seconds {
        seconds(self.latency.get().0)
    }

    /// Whether more has failed than is tolerated, and than chance explains.
    pub fn is_failing(&self, tolerated: f64) -> bool {
        self.failures >= FAILURES + SURE * self.failure_variance.sqrt()
            && self.failures > tolerated * self.outcomes
    }

    /// `limit` stands in for the load if no request met a bound.
    pub fn level(&self, limit: Requests) -> Level {
        let usual = seconds(self.usual.get().0);
        let (all, error) = self.ratio.get();
        let ((delay, delay_error), stretch) = (self.delay.get(), self.stretch.get());
        // Slow requests dominate the first measure, and are few. A queue for workers delays every
        // request alike, and a shared CPU stretches every one alike; either is measured far more
        // exactly by the many quick ones. So take the one that agrees with the first.
        let delayed = (1.0 + delay / usual.0, delay_error / usual.0);
        let nearer =
            if (delayed.0 - all).abs() <= (stretch.0 - all).abs() { delayed } else { stretch };
        let agrees = (nearer.0 - all).abs() <= LIKELY * error * all.max(1.0);
        let (ratio, error) = match (self.timed() > 0.0, agrees) {
            (false, _) => (1.0, 1.0),
            (true, true) => nearer,
            (true, false) => (all, error),
        };
        let ratio = ratio.max(0.01);
        let load = if self.load.weight > 0.0 { requests(self.load.get().0) } else { limit };
        Level {
            load,
            busy: load / ratio,
            ratio,
            error,
            lateness: Lateness { delay: seconds(delay), stretch: stretch.0 - 1.0 },
            latency: self.latency(),
            usual,
            failing: self.failures / self.outcomes.max(1.0),
        }
    }
}

impl Level {
    /// The requests in flight that keep `busy` workers busy, with a short queue before them.
    pub fn full(&self, busy: Requests) -> Requests {
        let usual = self.usual.max(JITTER / 100.0);
        busy * (1.0 + (usual * SLACK.0).within(JITTER, SLACK.1) / usual) + SLACK.2
    }

    pub fn is_quicker_than_usual(&self) -> bool {
        self.ratio < 1.0 - SURE * self.error
    }

    pub fn is_slower_than_usual(&self) -> bool {
        self.ratio > 1.0 + LIKELY * self.error
            && self.lateness.delay.max(self.latency - self.usual) > JITTER / 2.0
    }
}

impl std::fmt::Display for Level {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "[load {:.1} busy {:.1} ratio {:.2}±{:.2} D {:.0} L {:.0} u {:.0} f {:.2}]",
            self.load.0,
            self.busy.0,
            self.ratio,
            self.error,
            self.lateness.delay.0 * 1e3,
            self.latency.0 * 1e3,
            self.usual.0 * 1e3,
            self.failing
        )
    }
} // TEMPORARY
