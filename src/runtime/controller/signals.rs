//! The last few seconds' readings of one upstream, for operators.

use crate::host::Seconds;
use crate::measure::samples::{Counts, Histogram};
use crate::policy::Observation;
use bytemuck::{Pod, Zeroable};

const WINDOW: Seconds = 2.0;
/// Two of Envoy's default flush intervals, and a little more.
const STATS_LAST: Seconds = 11.0;

/// A reading from upstream stats, and how long it stays current.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Fading {
    value: f64,
    time_left: Seconds,
}

impl Fading {
    fn update(&mut self, elapsed: Seconds, value: Option<f64>, lasts: Seconds) {
        self.time_left -= elapsed;
        if let Some(value) = value {
            *self = Self { value, time_left: lasts };
        }
    }

    fn get(&self) -> Option<f64> {
        (self.time_left > 0.0).then_some(self.value)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Signals {
    counts: Counts,
    latencies: Histogram,
    stats_p95: Fading,
    stats_errors: Fading,
    saturation: Fading,
}

impl Signals {
    pub fn observe(&mut self, seen: &Observation) {
        let keep = (-seen.elapsed / WINDOW).exp();
        self.counts.blend(keep, &seen.samples.counts);
        self.latencies.blend(keep, &seen.samples.latencies);
        let stats = seen.stats.unwrap_or_default();
        let errors = (stats.completed > 0).then(|| stats.failed as f64 / stats.completed as f64);
        self.stats_p95.update(seen.elapsed, stats.p95, STATS_LAST);
        self.stats_errors.update(seen.elapsed, errors, 2.0 * WINDOW);
        self.saturation.update(seen.elapsed, stats.saturation, 2.0 * WINDOW);
    }

    pub fn latency_p95(&self) -> Option<Seconds> {
        self.latencies.p95().filter(|_| self.counts.outcomes >= 1.0).or(self.stats_p95.get())
    }

    pub fn error_rate(&self) -> Option<f64> {
        self.counts.error_rate().or(self.stats_errors.get())
    }

    pub fn saturation(&self) -> Option<f64> {
        self.saturation.get()
    }
}
