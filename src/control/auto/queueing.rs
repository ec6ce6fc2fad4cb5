//! Bounds the requests in flight while the upstream is queueing.
//!
//! ```text
//! load limit = recent load + capacity × (normal latency + allowed delay − recent latency)
//! ```
//!
//! Nothing is bounded until a queue shows. Then it *drains*, which reveals whether latency moves
//! with load at all; *dips* below the queue to measure the normal latency afresh; and *holds* a
//! queue just long enough that the upstream never idles.

use super::latency::Latency;
use crate::config::Config;
use crate::control::Observation;
use crate::gate::Limits;
use crate::gate::samples::Moments;
use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};

const OPEN: u64 = 0;
const DRAIN: u64 = 1;
const DIP: u64 = 2;
const HOLD: u64 = 3;

/// A pause this short, such as a garbage collection, is ridden out.
const PAUSE: Seconds = 0.12;
/// The requests that a dip measures: about 10% of error.
const DIP_SAMPLES: f64 = 10.0;
/// The share of traffic that routine dips may cost.
const DIP_COST: f64 = 0.002;
const LEAST_LOAD: f64 = 2.0;
const LEAST_BAND: f64 = 3.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Queueing {
    phase: u64,
    phase_span: Seconds,
    /// How long a queue has stood without a break, while open.
    standing: Seconds,
    /// The delay that the latest admission faces.
    pub predicted_delay: Seconds,
    pub capacity: f64,
    pub steady_capacity: f64,
    /// The delay allowed beyond the least that keeps the upstream busy.
    slack: Seconds,
    /// How much longer the most deserving request may queue.
    band: Seconds,
    load: f64,
    since_shedding: Seconds,
    shed_in_drain: f64,
    dip: Dip,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Dip {
    load: f64,
    capacity: f64,
    sent: f64,
    results: Moments,
}

/// The least standing delay that keeps the upstream busy: a few requests, and some margin for
/// error in `normal`. It shrinks as throughput grows, so proxies that share an upstream converge.
fn least_delay(normal: Seconds, capacity: f64) -> Seconds {
    (0.6 / capacity.max(1e-3).sqrt())
        .min((0.6 * normal).max(0.06))
        .max(0.35 * normal)
        .max(0.02)
}

impl Queueing {
    pub fn is_open(&self) -> bool {
        self.phase == OPEN
    }

    /// Whether the limit is passing through a drain or a dip, and so says little of the upstream.
    pub fn is_measuring(&self) -> bool {
        self.phase == DRAIN || self.phase == DIP
    }

    pub fn is_shedding(&self) -> bool {
        !self.is_open() && self.since_shedding < 0.1
    }

    fn enter(&mut self, phase: u64) {
        (self.phase, self.phase_span, self.standing) = (phase, 0.0, 0.0);
    }

    /// Returns true if bounding has just been found not to help.
    pub fn observe(&mut self, config: &Config, latency: &mut Latency, seen: &Observation) -> bool {
        if latency.normal == 0.0 {
            *self = Self::zeroed();
            return false;
        }
        let shed = seen.samples.counts.shed_for_load;
        self.phase_span += seen.elapsed;
        self.since_shedding = if shed > 0.0 {
            0.0
        } else {
            self.since_shedding + seen.elapsed
        };
        let budget = latency.budget(&config.adapt);
        self.predicted_delay = (seen.load / latency.throughput_now.max(1e-3) - latency.normal)
            .clamp(0.0, 2.0 * seen.mean_age + 10.0 * budget);

        let collapsed = self.phase != DRAIN && latency.throughput_now < 0.5 * self.capacity;
        if (self.is_open() || collapsed) && self.queue_shows(latency, budget, seen) {
            *self = Self {
                band: budget * 0.6,
                steady_capacity: latency.throughput_now,
                ..Self::zeroed()
            };
            self.enter(DRAIN);
            latency.forget_recent();
        }
        let mut futile = false;
        match self.phase {
            OPEN if latency.block_span > (10.0 * latency.normal).max(1.0)
                && latency.block.count >= 30.0 =>
            {
                if latency.accept_if_unqueued()
                    || latency.block_span > (50.0 * latency.normal).max(5.0)
                {
                    latency.new_block();
                }
            }
            DRAIN => futile = self.drain(config, latency, seen),
            DIP => self.measure_dip(latency, seen),
            HOLD => self.hold(config, latency, budget, seen),
            _ => {}
        }
        self.set_load(latency, seen.elapsed);
        futile
    }

    fn queue_shows(&mut self, latency: &Latency, budget: Seconds, seen: &Observation) -> bool {
        let normal = latency.normal;
        // Requests that come straight back show that whatever is piling up is not a queue.
        let served = &seen.samples.served;
        let prompt = served.count > 0.0 && served.latency() < 1.3 * normal + 0.01;
        // In a steady flow the mean age is half the latency.
        let lateness = 2.0 * seen.mean_age - normal;
        let usual = latency.throughput_usual * normal;
        let piled_up = |time: Seconds| {
            seen.load > 2.0 * usual + latency.throughput_usual * time + 2.0 * usual.sqrt() + 3.0
        };

        let standing_limit = (0.4 * budget).max(1.25 * normal);
        let stands =
            self.predicted_delay.min(lateness) > standing_limit && !prompt && seen.load > 4.0;
        self.standing = if stands {
            self.standing + seen.elapsed
        } else {
            0.0
        };
        let wait_for = (0.08 * budget / self.predicted_delay).max(0.03).max(normal);
        let sudden = self.predicted_delay > budget
            && lateness > wait_for
            && !prompt
            && piled_up(PAUSE.min(budget));
        sudden || self.standing > (1.5 * budget).max(2.0 * normal)
    }

    fn drain(&mut self, config: &Config, latency: &mut Latency, seen: &Observation) -> bool {
        self.shed_in_drain += seen.samples.counts.shed_for_load;
        let drained = seen.load <= self.load + 0.3 * self.band_load();
        let overdue = latency.block_span > (3.0 * latency.block.latency()).max(0.5)
            && latency.block.count >= 10.0;
        if !(drained && latency.block.count >= 1.0 || overdue) {
            return false;
        }
        let futile = latency.accept_if_unqueued();
        if futile || drained && self.shed_in_drain == 0.0 && latency.block.load() > 2.0 * seen.load
        {
            self.enter(OPEN);
            latency.forget_recent();
        } else if !config.shadow {
            self.start_dip(latency);
        }
        latency.new_block();
        futile
    }

    fn start_dip(&mut self, latency: &Latency) {
        let target = latency.normal + least_delay(latency.normal, self.capacity);
        let load = (self.load_for(latency, 0.5 * target)).max(1.0).round();
        self.dip = Dip {
            load,
            capacity: self.capacity,
            ..Dip::zeroed()
        };
        self.enter(DIP);
    }

    fn measure_dip(&mut self, latency: &mut Latency, seen: &Observation) {
        let dip = &mut self.dip;
        dip.sent += seen.samples.counts.dipped;
        dip.results.blend(1.0, &seen.samples.dipped);
        let patience = (6.0 * latency.recent.latency()).max(0.6);
        let complete = dip.sent >= DIP_SAMPLES && dip.results.count >= 0.9 * dip.sent;
        if !complete && self.phase_span < patience {
            return;
        }
        if dip.results.count >= 2.0 {
            // Behind a queue, latency is load over capacity. Anything well above that is service time.
            let (measured, if_queued) = (dip.results.latency(), dip.results.load() / dip.capacity);
            latency.normal = if measured > 1.2 * if_queued {
                measured
            } else {
                latency.normal.min(measured)
            };
        }
        dip.capacity = 0.0;
        self.enter(HOLD);
    }

    fn hold(
        &mut self,
        config: &Config,
        latency: &mut Latency,
        budget: Seconds,
        seen: &Observation,
    ) {
        let (normal, elapsed) = (latency.normal, seen.elapsed);
        let least = least_delay(normal, self.capacity);
        let round_trip = latency.recent.latency().max(normal);

        // Shedding while the upstream has idle workers means that arrivals need a longer queue.
        let idling =
            seen.load < self.load_for(latency, 0.7 * normal) || latency.delay() < 0.25 * least;
        if idling && self.since_shedding < (2.0 * round_trip).max(0.25) {
            self.slack += (least + self.slack) * (elapsed / round_trip.max(0.06)).min(1.0);
        } else {
            self.slack *= (-elapsed / (5.0 * round_trip).max(1.0)).exp();
        }
        self.slack = self.slack.min(budget - least).max(0.0);

        // With many light clients the queue stands in the band itself, which then has to narrow.
        let standing_in_band = latency.delay() > least + self.slack + (0.25 * normal).max(0.025);
        let change = elapsed / (3.0 * round_trip).max(0.4);
        self.band = (self.band
            * (if standing_in_band {
                -change
            } else {
                0.3 * change
            })
            .exp())
        .min(0.6 * budget)
        .max(0.02 * budget);

        let settled = self.phase_span > (5.0 * round_trip).max(1.0);
        if settled && self.dip.capacity == 0.0 {
            self.dip.capacity = self.steady_capacity;
        }
        if self.since_shedding > (5.0 * round_trip).max(1.0) && self.predicted_delay < 0.4 * budget
        {
            self.enter(OPEN);
            latency.new_block();
        } else if settled
            && self.is_shedding()
            && !config.shadow
            && self.dip_is_due(round_trip, seen)
        {
            self.start_dip(latency);
        }
    }

    /// Routine dips start on the wall clock, so that proxies that share an upstream dip together.
    fn dip_is_due(&self, round_trip: Seconds, seen: &Observation) -> bool {
        let changed = !(0.75..1.4).contains(&(self.steady_capacity / self.dip.capacity));
        let cost = DIP_SAMPLES.max(0.25 * self.load);
        let period = ((cost / DIP_COST / self.capacity)
            .max(20.0 * round_trip)
            .clamp(8.0, 512.0) as u64)
            .next_power_of_two() as f64;
        let slot = |time: Seconds| (time / period).floor();
        changed
            || slot(seen.wall_clock) != slot(seen.wall_clock - seen.elapsed)
                && self.phase_span > period / 4.0
    }

    /// The load at which latency would be `target`.
    fn load_for(&self, latency: &Latency, target: Seconds) -> f64 {
        match latency.capacity() {
            Some(_) => latency.recent.load() + self.capacity * (target - latency.recent.latency()),
            None => self.capacity * target,
        }
    }

    fn set_load(&mut self, latency: &Latency, elapsed: Seconds) {
        if self.is_open() {
            self.capacity = 0.0;
            return;
        }
        self.capacity = latency.capacity().unwrap_or(latency.throughput_now);
        self.steady_capacity += (self.capacity - self.steady_capacity)
            * (elapsed / (2.0 * latency.normal).max(0.4)).min(1.0);
        let target = latency.normal + least_delay(latency.normal, self.capacity) + self.slack;
        self.load = self.load_for(latency, target).max(LEAST_LOAD);
    }

    fn band_load(&self) -> f64 {
        (self.capacity * self.band).max(LEAST_BAND)
    }

    pub fn restrict(&self, limits: &mut Limits) {
        if self.is_open() {
            return;
        }
        (limits.load, limits.band) = (self.load, self.band_load());
        if self.phase == DIP && self.dip.sent < DIP_SAMPLES {
            (limits.load, limits.dip) = (self.dip.load, self.dip.load);
            // Light clients pass at first. Only if they alone keep the load up are they held back too.
            limits.band *= (1.0 - self.phase_span / 0.4).max(0.0).powi(2);
        }
    }
}
