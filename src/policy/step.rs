//! The `step` policy.
//!
//! ```text
//! bad     = p95 > latency_p95  or  errors > error_rate  or  saturation > saturation
//! ceiling = ceiling × tighten   after a bad interval
//!           ceiling × relax     from the sixth healthy interval in a row
//! ```

use super::Observation;
use super::journal::{Cause, Signal};
use crate::config::Adapt;
use crate::host::Seconds;
use crate::measure::samples::{Counts, Histogram};
use bytemuck::{Pod, Zeroable};

/// Where relaxing stops when there is no `max`.
const HIGHEST_RATE: f64 = 1e9;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Interval {
    elapsed: Seconds,
    own: Counts,
    latencies: Histogram,
    stats_completed: f64,
    stats_failed: f64,
    /// The worst of the flush windows that ended in the interval; zero if there was none.
    stats_p95: Seconds,
    saturation_sum: f64,
    saturation_readings: f64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Step {
    interval: Interval,
    healthy_streak: u64,
}

impl Step {
    /// Whether a verdict is still to come.
    pub fn is_pending(&self) -> bool {
        self.interval.own.outcomes + self.interval.stats_completed > 0.0
    }

    /// The new ceiling, if an interval has ended and moved it.
    pub fn observe(
        &mut self,
        adapt: &Adapt,
        ceiling: f64,
        seen: &Observation,
    ) -> Option<(f64, Cause)> {
        self.interval.add(seen);
        // With no ceiling the first cut starts from the interval's rate, which idleness would lower.
        if ceiling.is_infinite() && self.interval.traffic() + self.interval.own.outcomes == 0.0 {
            self.interval.elapsed = 0.0;
        }
        if self.interval.elapsed < adapt.interval() {
            return None;
        }
        let interval = std::mem::replace(&mut self.interval, Interval::zeroed());
        // Carrying the overrun keeps intervals from drifting by a tick each.
        self.interval.elapsed = interval.elapsed % adapt.interval();
        match interval.judge(adapt)? {
            Err(cause) => {
                self.healthy_streak = 0;
                let from = if ceiling.is_finite() {
                    ceiling
                } else {
                    interval.traffic() / interval.elapsed
                };
                Some((from * adapt.tighten.unwrap_or(0.85), cause))
            }
            Ok(p95) => {
                self.healthy_streak += 1;
                let due = self.healthy_streak >= adapt.healthy_intervals.unwrap_or(6).into();
                let relaxed =
                    (ceiling * adapt.relax.unwrap_or(1.05)).min(HIGHEST_RATE).max(ceiling);
                due.then_some((relaxed, Signal::Healthy.at(p95)))
            }
        }
    }
}

impl Interval {
    fn add(&mut self, seen: &Observation) {
        self.elapsed += seen.elapsed;
        self.own.blend(1.0, &seen.samples.counts);
        self.latencies.blend(1.0, &seen.samples.latencies);
        if let Some(stats) = seen.stats {
            self.stats_completed += stats.completed as f64;
            self.stats_failed += stats.failed as f64;
            self.stats_p95 = self.stats_p95.max(stats.p95.unwrap_or(0.0));
            self.saturation_sum += stats.saturation.unwrap_or(0.0);
            self.saturation_readings += f64::from(stats.saturation.is_some());
        }
    }

    fn traffic(&self) -> f64 {
        self.own.admitted.max(self.stats_completed)
    }

    /// Healthy with its p95, or bad with its cause; `None` if too little is known.
    fn judge(&self, adapt: &Adapt) -> Option<Result<Seconds, Cause>> {
        let enough = |count: f64| count >= f64::from(adapt.min_samples.unwrap_or(20).max(1));
        let (by_stats, by_own) = (enough(self.stats_completed), enough(self.own.outcomes));
        let error_rate = match (by_stats, by_own) {
            (true, _) => self.stats_failed / self.stats_completed,
            (false, true) => self.own.error_rate()?,
            (false, false) => return None,
        };
        let limit = adapt.slow_after();
        // A flush window reaches back 5 s, so the filter's own outcomes are fresher where they
        // cover the traffic.
        let covered = by_own && self.own.outcomes >= 0.9 * self.stats_completed;
        let p95 = if by_stats && self.stats_p95 > 0.0 && !covered {
            Some(self.stats_p95)
        } else {
            // The count of slow outcomes is exact, where the histogram is not.
            let slow = self.own.slow * 20.0 > self.own.outcomes;
            let p95 = self.latencies.p95().filter(|_| by_own);
            p95.map(|p95| if slow { p95.max(limit + 0.001) } else { p95.min(limit) })
        };
        let saturation = self.saturation_sum / self.saturation_readings.max(1.0);
        match p95 {
            Some(p95) if p95 > limit => Some(Err(Signal::Latency.at(p95))),
            _ if error_rate > adapt.error_rate() => Some(Err(Signal::ErrorRate.at(error_rate))),
            _ if saturation > adapt.saturation() => Some(Err(Signal::Saturation.at(saturation))),
            p95 => p95.map(Ok),
        }
    }
}
