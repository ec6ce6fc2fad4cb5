//! How much queueing is allowed while an upstream is overloaded.

use super::latency::Latency;
use crate::host::Seconds;
use crate::policy::Observation;
use bytemuck::{Pod, Zeroable};

/// The part of the latency budget that a burst may fill before anyone is refused.
pub const BURST: f64 = 0.6;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Margins {
    /// The delay allowed beyond the least that keeps the upstream busy.
    pub slack: Seconds,
    /// How much longer the most deserving request may queue.
    pub band: Seconds,
    since_idling: Seconds,
    /// How sure it is, from 0 to 1, that a queue makes this upstream slower.
    pub thrashing: f64,
}

impl Margins {
    /// The least standing delay that keeps the upstream busy: a few requests, and some margin for
    /// error in `normal`. It shrinks as throughput grows, so proxies sharing an upstream converge.
    pub fn least(&self, normal: Seconds, capacity: f64) -> Seconds {
        let capacity = capacity.max(1e-3);
        let few_requests = 0.6 / capacity.sqrt();
        let usual = few_requests.min((0.6 * normal).max(0.06)).max(0.35 * normal).max(0.02);
        let tight = (3.0 / capacity + 0.12 * normal).min(usual);
        usual + (tight - usual) * self.thrashing
    }

    /// An upstream that serves `gain` times more now than behind a deep queue needs the shortest.
    pub fn note_gain(&mut self, gain: f64) {
        self.thrashing = ((gain - 1.1) / 0.1).clamp(self.thrashing, 1.0);
    }

    /// Shedding while the upstream has idle workers means that arrivals need a longer queue.
    pub fn adjust_slack(
        &mut self,
        latency: &Latency,
        capacity: f64,
        budget: Seconds,
        shed_lately: bool,
        seen: &Observation,
    ) {
        let (normal, round_trip) = (latency.normal, latency.round_trip());
        let least = self.least(normal, capacity);
        let delay = latency.delay().min(latency.latest(seen) - normal);
        let idling =
            seen.load - latency.phantom_load() < 0.7 * normal * capacity || delay < 0.05 * least;
        self.since_idling += seen.elapsed;
        if idling && shed_lately {
            self.slack += (least + self.slack) * (seen.elapsed / normal.max(0.1)).min(1.0);
            self.since_idling = 0.0;
        } else if self.since_idling > (2.0 * round_trip).max(0.3) {
            self.slack *= (-seen.elapsed / (5.0 * round_trip).max(1.0)).exp();
        }
        self.slack = self.slack.min(BURST * budget - least).max(0.0);
    }

    /// With many light clients the queue stands in the band itself, which then has to narrow.
    pub fn adjust_band(
        &mut self,
        latency: &Latency,
        capacity: f64,
        budget: Seconds,
        load_limit: f64,
        elapsed: Seconds,
    ) {
        let least = self.least(latency.normal, capacity);
        let tolerance = (0.25 * latency.normal).max(0.03) * (1.0 - 0.9 * self.thrashing);
        let stands = latency.recent.load() > load_limit + 2.0
            && latency.delay() > least + self.slack + tolerance;
        let change = elapsed / (3.0 * latency.round_trip()).max(0.6);
        let widest = (0.8 * budget - least - self.slack).max(0.2 * budget);
        self.band *= (if stands { -change } else { change }).exp();
        self.band = self.band.min(widest).max(0.5 * least);
    }
}
