//! A dip: a few requests admitted at half the usual load, to measure the latency with no queue.

use super::latency::Latency;
use crate::control::Observation;
use crate::gate::Limits;
use crate::gate::samples::Moments;
use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};

/// About 10% of error on a typical service.
const SAMPLES: f64 = 10.0;
/// The share of traffic that routine dips may cost.
const COST: f64 = 0.002;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Dip {
    /// Zero when no dip is running.
    load: f64,
    /// The capacity when this dip began or, between dips, soon after the last.
    capacity: f64,
    sent: f64,
    results: Moments,
    /// Since this dip began, or the last one ended.
    span: Seconds,
    /// The time, in units of patience, for which no request has been admitted at the dip's load.
    stuck: f64,
    /// How long the capacity has differed from what it was.
    changed_for: Seconds,
    /// The requests that the upstream was last believed to handle at once; zero if unknown.
    concurrency: f64,
    /// Whether the last dip measured more than it could believe.
    doubtful: u64,
}

impl Dip {
    pub fn is_running(&self) -> bool {
        self.load > 0.0
    }

    /// The time since the last dip, or since holding began.
    pub fn since(&self) -> Seconds {
        self.span
    }

    pub fn start(&mut self, load: f64, capacity: f64) {
        *self = Self {
            load: load.round().max(1.0),
            capacity,
            concurrency: self.concurrency,
            ..Self::zeroed()
        };
    }

    pub fn measure(&mut self, latency: &mut Latency, seen: &Observation) {
        let patience = (3.0 * latency.recent.latency()).max(0.6);
        let sent = seen.samples.counts.dipped;
        self.span += seen.elapsed;
        self.stuck += if sent > 0.0 {
            0.0
        } else {
            seen.elapsed / patience
        };
        self.sent += sent;
        self.results.blend(1.0, &seen.samples.dipped);
        if !(self.has_enough() && self.results.count >= 0.9 * self.sent)
            && self.span < 3.0 * patience
        {
            return;
        }
        let mut doubtful = false;
        if self.results.count >= 2.0 {
            // Behind a queue, latency is load over capacity. Anything well above that is service time.
            let if_queued = (self.results.load() - latency.phantom_load()) / self.capacity;
            let measured = self.results.latency();
            let normal = if measured > 1.2 * if_queued {
                measured
            } else {
                latency.normal.min(measured)
            };
            // Another proxy's queue looks like service time too. A slower upstream has no more
            // workers than before, so a claim that it has is believed only by degrees.
            let most = if self.concurrency > 0.0 {
                1.15 * self.concurrency / self.capacity
            } else {
                normal
            };
            doubtful = normal > most.max(latency.normal);
            latency.measured(normal.min(most.max(latency.normal)));
        }
        latency.assume_full(self.capacity);
        *self = Self {
            concurrency: latency.normal * self.capacity,
            doubtful: doubtful.into(),
            ..Self::zeroed()
        };
    }

    /// A small load takes long to gather samples, and leaves most of the upstream idle meanwhile.
    fn has_enough(&self) -> bool {
        self.sent >= SAMPLES.min(2.0 + 2.0 * self.load)
    }

    /// A change of capacity calls for a dip. Routine ones start on the wall clock, so that proxies
    /// that share an upstream dip together.
    pub fn is_due(
        &mut self,
        capacity: f64,
        load: f64,
        latency: &Latency,
        shedding: bool,
        seen: &Observation,
    ) -> bool {
        let (normal, round_trip) = (latency.normal, latency.recent.latency().max(latency.normal));
        self.span += seen.elapsed;
        if self.span < (2.0 * round_trip).max(0.3) {
            self.capacity = capacity;
            self.concurrency = self.concurrency.max(normal * capacity);
            return false;
        }
        let ratio = capacity / self.capacity;
        self.changed_for = if (0.75..1.4).contains(&ratio) || !shedding {
            0.0
        } else {
            self.changed_for + seen.elapsed
        };
        // A rise may be a recovery, which a dip would only delay.
        let changed = self.changed_for
            > if ratio < 1.0 {
                round_trip
            } else {
                (5.0 * round_trip).max(1.5)
            };
        let period = (SAMPLES.max(0.25 * load) / COST / capacity)
            .max(20.0 * round_trip)
            .clamp(8.0, 512.0);
        let period = if self.doubtful != 0 {
            (10.0 * round_trip).max(2.0)
        } else {
            period
        };
        let period = (period as u64).next_power_of_two() as f64;
        let slot = |time: Seconds| (time / period).floor();
        let routine = slot(seen.wall_clock) != slot(seen.wall_clock - seen.elapsed)
            && self.span > period / 4.0;
        changed || routine && shedding
    }

    pub fn restrict(&self, limits: &mut Limits) {
        if self.is_running() && !self.has_enough() {
            (limits.load, limits.dip) = (self.load, self.load);
            // Light clients pass at first. Only if they alone keep the load up are they held back too.
            limits.band *= (2.0 - self.stuck).clamp(0.0, 1.0).powi(3);
        }
    }
}
