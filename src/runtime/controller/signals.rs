//! The last few seconds' readings of one upstream, for operators and their targets.

use crate::measure::samples::Totals;
use crate::measure::upstream_stats::Reading;
use crate::units::{Seconds, requests, seconds};

const WINDOW: Seconds = seconds(2.0);
/// Two of Envoy's default flush intervals, and a little more.
const STATS_LAST: Seconds = seconds(11.0);

/// A reading from upstream stats, and how long it stays current.
#[derive(Default)]
struct Fading {
    value: Option<f64>,
    time_left: Seconds,
}

impl Fading {
    fn update(&mut self, elapsed: Seconds, value: Option<f64>, lasts: Seconds) {
        self.time_left = if value.is_some() { lasts } else { self.time_left - elapsed };
        self.value = value.or(self.value).filter(|_| self.time_left > Seconds::ZERO);
    }
}

#[derive(Default)]
pub struct Signals {
    own: Totals,
    stats_p95: Fading,
    stats_errors: Fading,
    saturation: Fading,
}

impl Signals {
    pub fn observe(&mut self, own: &Totals, stats: Option<Reading>, elapsed: Seconds) {
        self.own.blend((-(elapsed / WINDOW)).exp(), own);
        let stats = stats.unwrap_or_default();
        let errors = (stats.completed > 0).then(|| stats.failed as f64 / stats.completed as f64);
        self.stats_p95.update(elapsed, stats.p95.map(|p95| p95.0), STATS_LAST);
        self.stats_errors.update(elapsed, errors, WINDOW * 2.0);
        self.saturation.update(elapsed, stats.saturation, WINDOW * 2.0);
    }

    pub fn latency_p95(&self) -> Option<Seconds> {
        let own = self.own.latencies.p95().filter(|_| self.own.counts.outcomes >= requests(1.0));
        own.or(self.stats_p95.value.map(seconds))
    }

    pub fn error_rate(&self) -> Option<f64> {
        self.own.counts.error_rate().or(self.stats_errors.value)
    }

    pub fn saturation(&self) -> Option<f64> {
        self.saturation.value
    }
}
