//! What Envoy's upstream stats add: trouble from traffic that bypasses the filter.
//!
//! Where the filter sees most of the traffic its own outcomes are better evidence, since stats
//! cannot tell a long poll from a queue, or one client's errors from everyone's.

use crate::config::Adapt;
use crate::host::Seconds;
use crate::policy::Observation;
use crate::policy::journal::{Cause, Signal};
use bytemuck::{Pod, Zeroable};

/// Saturation is a snapshot, so it must be seen this many times in a row.
const SATURATED_READINGS: f64 = 3.0;
const CUT: f64 = 0.7;
/// Latency comes once per stats flush, by default every 5 s.
const LATENCY_HOLD: Seconds = 6.0;
const HOLD: Seconds = 1.5;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Unseen {
    own_outcomes: f64,
    completed: f64,
    failed: f64,
    saturated: f64,
    /// The best p95 of late, which stands in for `latency_p95`.
    best_p95: Seconds,
    /// The ceiling before the current trouble.
    calm_ceiling: f64,
    hold: Seconds,
}

impl Unseen {
    /// Whether trouble was seen too lately for the ceiling to rise.
    pub fn is_holding(&self) -> bool {
        self.hold > 0.0
    }

    /// A lower ceiling, if the stats call for one. `admitted` is the filter's own rate.
    pub fn observe(
        &mut self,
        adapt: &Adapt,
        ceiling: f64,
        admitted: f64,
        seen: &Observation,
    ) -> Option<(f64, Cause)> {
        self.hold -= seen.elapsed;
        self.own_outcomes += seen.samples.counts.outcomes;
        let stats = seen.stats?;
        self.completed = self.completed / 2.0 + stats.completed as f64;
        self.failed = self.failed / 2.0 + stats.failed as f64;
        let bypassed = self.completed > 2.0 * self.own_outcomes + 5.0;
        self.own_outcomes /= 2.0;
        let from = match (bypassed, ceiling.is_finite()) {
            (true, true) => ceiling,
            (true, false) => admitted.max(stats.completed as f64 / stats.span.max(0.1)),
            (false, _) => ceiling.min(admitted),
        };
        if !self.is_holding() {
            self.calm_ceiling = from;
        }

        let saturation = stats.saturation.unwrap_or(0.0);
        // Requests that pass the filter are bounded by it already, or are polls that cost nothing.
        let filled_by_others = stats.in_flight as f64 > 2.0 * f64::from(seen.in_flight) + 2.0;
        self.saturated = if saturation > adapt.saturation()
            && (bypassed || filled_by_others && self.own_outcomes < 1.0)
        {
            self.saturated + 1.0
        } else {
            0.0
        };
        if let Some(p95) = stats.p95 {
            self.best_p95 = if self.best_p95 > 0.0 { p95.min(self.best_p95 * 1.05) } else { p95 };
        }
        let slow_after =
            adapt.latency_p95.map_or(2.5 * self.best_p95 + 0.15, |target| target.seconds());
        let error_rate = self.failed / self.completed.max(1.0);
        let (to, cause, hold) = match stats.p95 {
            Some(p95) if bypassed && p95 > slow_after => {
                (from * CUT, Signal::Latency.at(p95), LATENCY_HOLD)
            }
            _ if self.saturated >= SATURATED_READINGS => (
                from * (adapt.saturation() / saturation).max(CUT),
                Signal::Saturation.at(saturation),
                HOLD,
            ),
            // The cut is in proportion to the errors, so a few that never go away cost little.
            _ if bypassed && self.failed >= 5.0 && error_rate > adapt.error_rate() => {
                let to = (from * CUT).max(self.calm_ceiling * (1.0 - 3.0 * error_rate));
                (to, Signal::ErrorRate.at(error_rate), HOLD)
            }
            _ => return None,
        };
        self.hold = self.hold.max(hold);
        (to < ceiling).then_some((to, cause))
    }
}
