//! Bounds the requests in flight while the upstream is queueing.
//!
//! ```text
//! capacity   = recent load / recent latency
//! load limit = capacity × (normal latency + allowed delay)
//! ```
//!
//! Nothing is bounded while the gate is *open*. When a queue shows it is *watched*, under a bound
//! loose enough for bursts. If it stays, a [`Descent`] drains it and measures the normal latency
//! afresh. Then the gate *holds* a queue just long enough that the upstream never idles.

use super::descent::Descent;
use super::latency::Latency;
use super::margins::{BURST, Margins};
use super::pace::{HANDFUL, PAUSE, Pace};
use crate::admit::gate::Limits;
use crate::config::Config;
use crate::host::Seconds;
use crate::policy::Observation;
use bytemuck::{Pod, Zeroable};

const OPEN: u64 = 0;
const WATCH: u64 = 1;
const DESCEND: u64 = 2;
const HOLD: u64 = 3;

/// One request at work and one waiting, and a few more for clients under their share.
const LEAST_LOAD: f64 = 2.0;
const LEAST_BAND: f64 = 6.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Queueing {
    phase: u64,
    phase_span: Seconds,
    /// How long the queue has stood, or been absent if negative.
    standing: Seconds,
    /// The delay that the latest admission faces.
    pub predicted_delay: Seconds,
    pub capacity: f64,
    pub steady_capacity: f64,
    load: f64,
    since_shedding: Seconds,
    shedding_for: Seconds,
    /// The load when the overload's first descent began; zero once that has been looked into.
    peak_load: f64,
    pace: Pace,
    margins: Margins,
    descent: Descent,
}

impl Queueing {
    /// Whether the upstream is not, or not yet, taken to be overloaded.
    pub fn is_open(&self) -> bool {
        self.phase <= WATCH
    }

    /// Whether the limit is on its way down, and so says little of the upstream.
    pub fn is_measuring(&self) -> bool {
        self.phase == DESCEND
    }

    pub fn is_shedding(&self) -> bool {
        !self.is_open() && self.since_shedding < 0.1
    }

    fn enter(&mut self, phase: u64) {
        (self.phase, self.phase_span, self.standing) = (phase, 0.0, 0.0);
    }

    /// Also starts a new block of samples, as the old ones met another load.
    fn enter_afresh(&mut self, phase: u64, latency: &mut Latency) {
        self.enter(phase);
        latency.new_block();
    }

    /// Returns true if bounding has just been found not to help.
    pub fn observe(&mut self, config: &Config, latency: &mut Latency, seen: &Observation) -> bool {
        if latency.normal == 0.0 {
            *self = Self::zeroed();
            return false;
        }
        let budget = latency.budget(&config.adapt);
        self.track(latency, budget, seen);
        if !self.is_open() && self.has_passed(latency, budget, seen) {
            self.enter_afresh(OPEN, latency);
            self.margins.thrashing = 0.0;
        }
        let mut futile = false;
        match self.phase {
            OPEN | WATCH => self.watch(latency, budget, seen),
            DESCEND => futile = self.descend(config, latency, budget, seen),
            _ => self.hold(latency, budget, seen),
        }
        self.set_load(latency, budget, seen.elapsed, config.shadow);
        futile
    }

    fn track(&mut self, latency: &Latency, budget: Seconds, seen: &Observation) {
        let (elapsed, open) = (seen.elapsed, self.phase == OPEN);
        self.phase_span += elapsed;
        let shed = seen.samples.counts.shed_for_load > 0.0;
        self.since_shedding = if shed { 0.0 } else { self.since_shedding + elapsed };
        let goes_on = self.since_shedding < latency.normal.max(0.06);
        self.shedding_for = if goes_on { self.shedding_for + elapsed } else { 0.0 };

        if open
            && (self.phase_span > latency.normal.max(0.25) || self.pace.earlier_throughput == 0.0)
        {
            self.pace.remember_calm(latency);
        } else if self.phase == HOLD {
            self.pace.earlier_load = self.load;
        }
        self.pace.observe(latency, !open, self.phase == WATCH, seen);
        if self.phase != DESCEND || self.descent.is_in_backlog() {
            let broke_silence = self.pace.broke_silence(latency, seen);
            self.descent.note_shallow(&seen.samples.served, self.pace.earlier_load, broke_silence);
        }
        let throughput = if open { latency.throughput_now } else { self.pace.throughput(latency) };
        let delay = (seen.load - latency.phantom_load()) / throughput.max(1e-3) - latency.normal;
        self.predicted_delay = delay.clamp(0.0, 2.0 * seen.mean_age + 10.0 * budget);
    }

    /// Whether there is nothing left to hold back, or nothing to measure by.
    fn has_passed(&self, latency: &Latency, budget: Seconds, seen: &Observation) -> bool {
        let a_while = (5.0 * latency.round_trip()).max(1.0);
        let drained = self.predicted_delay < 0.3 * budget || seen.load <= LEAST_LOAD;
        // An upstream that answers only 4xx is not stalled, though nothing succeeds.
        let counts = &seen.samples.counts;
        let declining = latency.silence > a_while
            && counts.declined > 0.0
            && seen.mean_age < latency.round_trip();
        drained && self.since_shedding.min(self.phase_span) > a_while || declining
    }

    fn watch(&mut self, latency: &mut Latency, budget: Seconds, seen: &Observation) {
        let normal = latency.normal;
        // In a steady flow the mean age is half the latency.
        let lateness = 2.0 * seen.mean_age - normal;
        // Requests that come straight back show that whatever is piling up is not a queue.
        let prompt = latency.latest(seen) < 1.6 * normal + 0.005;
        let delayed = self.predicted_delay.min(4.0 * lateness) > (0.3 * budget).max(1.2 * normal);
        let stands = !prompt && delayed && lateness > 0.5 * normal && seen.load > HANDFUL / 2.0;
        self.standing = match stands {
            true => self.standing.max(0.0) + seen.elapsed,
            false => self.standing.min(0.0) - seen.elapsed,
        };

        if self.phase == OPEN {
            if stands && seen.load > self.pace.ordinary_load(latency) || self.standing > budget {
                self.enter_afresh(WATCH, latency);
            }
        } else if stands && self.is_overloaded(latency, budget) {
            // An upstream that has become slower at any load may have shown it by now, at no cost.
            let unforced =
                self.phase_span > 1.5 * latency.recent.latency() && self.shedding_for == 0.0;
            match unforced && self.is_unqueued(latency) {
                true => self.enter_afresh(OPEN, latency),
                false => self.start_descent(latency, budget, seen),
            }
        } else if -self.standing > normal.max(0.1) || prompt {
            self.enter_afresh(OPEN, latency);
        }
        if self.phase == OPEN {
            latency.relearn();
        }
    }

    fn is_overloaded(&self, latency: &Latency, budget: Seconds) -> bool {
        let collapsed = self.pace.is_trickling(2.0) && self.predicted_delay > 1.3 * budget;
        let patience = if collapsed { 0.0 } else { latency.normal.max(0.8 * budget) };
        self.shedding_for > patience || self.standing > 2.0 * budget.max(latency.normal)
    }

    /// Takes the latency since the queue showed as normal, if it never moved with the load.
    fn is_unqueued(&self, latency: &mut Latency) -> bool {
        let most = self.descent.plausible(latency).max(1.5 * latency.normal);
        // Not even a queue of other proxies' making keeps latency this flat.
        let flat = |(elasticity, error): (f64, f64)| elasticity.abs() + 2.5 * error < 0.1;
        let credible =
            latency.block.latency() < most || latency.block.elasticity().is_some_and(flat);
        credible && latency.accept_if_unqueued(f64::INFINITY)
    }

    fn start_descent(&mut self, latency: &mut Latency, budget: Seconds, seen: &Observation) {
        (self.margins.slack, self.margins.band) = (0.0, BURST * budget);
        (self.peak_load, self.steady_capacity) = (seen.load, self.pace.throughput(latency));
        self.descent = self.descent.first(
            seen.load,
            self.steady_capacity,
            self.pace.earlier_throughput,
            latency,
        );
        self.enter(DESCEND);
        latency.forget_recent();
    }

    fn descend(
        &mut self,
        config: &Config,
        latency: &mut Latency,
        budget: Seconds,
        seen: &Observation,
    ) -> bool {
        let recent = latency.recent;
        // Light clients may fill the band themselves, and then only narrowing it lowers the load.
        if recent.load() > self.load + 0.1 * self.band_load() || recent.count < 1.0 {
            let over = (2.0 * recent.latency().min(budget)).max(0.45);
            self.margins.band *= (-seen.elapsed / over).exp();
        }
        // If latency never moved with the load there was no queue. That shows once the requests
        // that met the most load are through or, in shadow mode, in the long run.
        let through =
            seen.load < 0.3 * self.peak_load && latency.block.count >= 0.7 * self.peak_load;
        if through || config.shadow && latency.block_span > (10.0 * recent.latency()).max(1.0) {
            self.peak_load = 0.0;
            if self.is_unqueued(latency) {
                self.enter_afresh(OPEN, latency);
                latency.forget_recent();
                return true;
            }
            latency.new_block();
        }
        let least = self.least_delay(latency);
        if !config.shadow && self.descent.observe(latency, least, self.load, seen) {
            if let Some(deep) = latency.capacity_of(&self.descent.deep) {
                self.margins.note_gain(self.descent.capacity / deep);
            }
            self.margins.band = self.margins.band.max(2.0 * self.least_delay(latency));
            self.steady_capacity = self.descent.capacity;
            self.enter_afresh(HOLD, latency);
        }
        false
    }

    fn least_delay(&self, latency: &Latency) -> Seconds {
        self.margins.least(latency.normal, self.capacity)
    }

    fn held_latency(&self, latency: &Latency) -> Seconds {
        latency.normal + self.least_delay(latency) + self.margins.slack
    }

    fn hold(&mut self, latency: &mut Latency, budget: Seconds, seen: &Observation) {
        let (normal, round_trip) = (latency.normal, latency.round_trip());
        let overdue = 2.0 * seen.mean_age > round_trip + budget.min(PAUSE + normal);
        if self.pace.throughput(latency) < 0.4 * self.capacity
            && overdue
            && self.predicted_delay > budget
        {
            self.pace.earlier_throughput = self.steady_capacity;
            latency.new_block();
            return self.start_descent(latency, budget, seen);
        }
        // A descent leaves workers idle on purpose, so what it shed does not count.
        let shed_lately =
            self.since_shedding < (2.0 * round_trip).max(0.25) && self.phase_span > 3.0 * normal;
        self.margins.adjust_slack(latency, self.capacity, budget, shed_lately, seen);
        self.margins.adjust_band(latency, self.capacity, budget, self.load, seen.elapsed);

        let (target, shedding) = (self.held_latency(latency), self.is_shedding());
        if self.descent.is_due(latency, self.steady_capacity, target, shedding, seen) {
            self.descent = self.descent.again(self.capacity.min(self.steady_capacity));
            self.enter(DESCEND);
        }
    }

    fn set_load(&mut self, latency: &Latency, budget: Seconds, elapsed: Seconds, shadow: bool) {
        let (normal, pace) = (latency.normal, self.pace.throughput(latency));
        if self.is_open() {
            (self.capacity, self.margins.band) = (pace, (0.9 - BURST) * budget);
            let pause = if self.pace.is_trickling(1.0) { 0.0 } else { PAUSE.min(budget) };
            let least = self.pace.ordinary_load(latency) + self.pace.earlier_throughput * pause;
            self.load = (latency.phantom_load() + pace * (normal + BURST * budget)).max(least);
            return;
        }
        // Shadow mode cannot lower the load, so it only keeps measuring.
        let (target, least) = if self.phase == DESCEND && !shadow {
            self.capacity = if latency.recent.count < 0.5 { pace } else { self.descent.capacity };
            (self.descent.target(latency, budget), 1.0)
        } else {
            self.capacity = latency.capacity().unwrap_or(pace);
            (self.held_latency(latency), LEAST_LOAD)
        };
        let weight = (elapsed / (2.0 * normal).max(0.4)).min(1.0);
        self.steady_capacity += (self.capacity - self.steady_capacity) * weight;
        self.load = latency.phantom_load() + (self.capacity * target).max(least);
    }

    fn band_load(&self) -> f64 {
        let least = match self.phase {
            // A descent must be able to get down to a single request.
            DESCEND => LEAST_BAND * (0.5 - self.phase_span / 6.0).max(0.0),
            _ => (self.capacity / 4.0).clamp(2.0, LEAST_BAND),
        };
        (self.capacity * self.margins.band).max(least)
    }

    pub fn restrict(&self, limits: &mut Limits) {
        if self.phase != OPEN {
            (limits.load, limits.band) = (self.load, self.band_load());
        }
    }
}
