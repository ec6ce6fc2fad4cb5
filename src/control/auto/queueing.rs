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
use crate::config::Config;
use crate::control::Observation;
use crate::gate::Limits;
use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};

const OPEN: u64 = 0;
const WATCH: u64 = 1;
const DESCEND: u64 = 2;
const HOLD: u64 = 3;

/// A silence this short, such as a garbage collection, is ridden out.
const PAUSE: Seconds = 0.12;
/// The part of the latency budget that a burst may fill before anyone is refused.
const BURST: f64 = 0.6;
/// So few requests at once, such as one page's, are never taken for a sudden overload.
const HANDFUL: f64 = 12.0;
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
    /// Successes, and the time they took, since the queue showed. Both fade.
    busy_count: f64,
    busy_span: Seconds,
    /// How much longer a silence that has just ended is still given the benefit of the doubt.
    resuming: Seconds,
    /// The throughput and the load before the queue showed.
    earlier_throughput: f64,
    usual_load: f64,
    pub capacity: f64,
    pub steady_capacity: f64,
    /// The delay allowed beyond the least that keeps the upstream busy.
    slack: Seconds,
    /// How much longer the most deserving request may queue.
    band: Seconds,
    load: f64,
    since_shedding: Seconds,
    since_idling: Seconds,
    /// How long shedding has gone on.
    shedding_for: Seconds,
    /// The load when the overload's first descent began; zero once that has been looked into.
    peak_load: f64,
    /// How sure it is, from 0 to 1, that a queue makes this upstream slower.
    thrashing: f64,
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

    /// Returns true if bounding has just been found not to help.
    pub fn observe(&mut self, config: &Config, latency: &mut Latency, seen: &Observation) -> bool {
        if latency.normal == 0.0 {
            *self = Self::zeroed();
            return false;
        }
        let budget = latency.budget(&config.adapt);
        self.track(latency, budget, seen);
        if self.phase != DESCEND || self.descent.is_in_backlog() {
            self.usual_load = if self.phase == HOLD {
                self.load
            } else {
                self.usual_load
            };

            let silence = Some(latency.silence_ended).filter(|gap| {
                self.is_silence(
                    *gap,
                    if *gap > 0.7 * seen.samples.served.latency() {
                        6.0
                    } else {
                        15.0
                    },
                )
            });
            self.descent.note_shallow(
                &seen.samples.served,
                self.usual_load,
                silence.unwrap_or(0.0),
            );
        }
        // A burst that has passed leaves nothing to measure or to hold back.
        let passed = self.since_shedding.min(self.phase_span)
            > (5.0 * latency.recent.latency().max(latency.normal)).max(1.0);
        if !self.is_open()
            && passed
            && (self.predicted_delay < 0.3 * budget || seen.load <= LEAST_LOAD)
        {
            self.enter(OPEN);
            self.thrashing = 0.0;
            latency.new_block();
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
        let elapsed = seen.elapsed;
        self.phase_span += elapsed;
        let shed = seen.samples.counts.shed_for_load > 0.0;
        self.since_shedding = if shed {
            0.0
        } else {
            self.since_shedding + elapsed
        };
        self.shedding_for = if self.since_shedding < latency.normal.max(0.06) {
            self.shedding_for + elapsed
        } else {
            0.0
        };
        if self.phase == OPEN
            && (self.phase_span > latency.normal.max(0.25) || self.earlier_throughput == 0.0)
        {
            self.earlier_throughput = latency.throughput_usual;
            self.usual_load = latency.throughput_usual * latency.normal + latency.phantom_load();
        }
        // What comes after a silence shows the upstream's pace; the silence itself does not.
        let resumed = self.phase == WATCH
            && seen.samples.served.count > 0.0
            && self.is_silence(latency.silence_ended, 6.0);
        self.resuming = if resumed {
            PAUSE
        } else {
            self.resuming - elapsed
        };
        let keep = if self.phase == OPEN || resumed {
            0.0
        } else {
            (-elapsed / latency.normal.max(0.1)).exp()
        };
        self.busy_count = self.busy_count * keep + seen.samples.served.count;
        self.busy_span = self.busy_span * keep + elapsed;
        let throughput = if self.phase == OPEN {
            latency.throughput_now
        } else {
            self.busy_throughput(latency)
        };
        let delay = (seen.load - latency.phantom_load()) / throughput.max(1e-3) - latency.normal;
        self.predicted_delay = delay.clamp(0.0, 2.0 * seen.mean_age + 10.0 * budget);
    }

    /// Whether so many answers would usually have come in a gap that chance cannot explain it.
    fn is_silence(&self, gap: Seconds, answers: f64) -> bool {
        gap >= 0.05 && gap * self.earlier_throughput > answers
    }

    /// Leans on the earlier throughput until a few requests have come back.
    fn busy_throughput(&self, latency: &Latency) -> f64 {
        let lean = (1.5 / self.earlier_throughput).min(1.5 * latency.normal);
        (self.busy_count + lean * self.earlier_throughput) / (self.busy_span + lean)
    }

    /// The most load that chance, or a release twice as slow, would explain.
    fn ordinary_load(&self, latency: &Latency) -> f64 {
        let usual = self.earlier_throughput * latency.normal;
        (2.0 * usual + 2.0 * usual.sqrt() + 3.0).max(HANDFUL) + latency.phantom_load()
    }

    fn watch(&mut self, latency: &mut Latency, budget: Seconds, seen: &Observation) {
        let normal = latency.normal;
        // In a steady flow the mean age is half the latency.
        let lateness = 2.0 * seen.mean_age - normal;
        // Requests that come straight back show that whatever is piling up is not a queue.
        let prompt = latency.latest(seen) < 1.6 * normal + 0.005;
        let delay = if prompt {
            0.0
        } else {
            self.predicted_delay.min(4.0 * lateness)
        };
        let standing_limit = (0.3 * budget).max(1.2 * normal);
        let stands = delay > standing_limit && lateness > 0.5 * normal && seen.load > HANDFUL / 2.0;
        self.standing = if stands {
            self.standing.max(0.0) + seen.elapsed
        } else {
            self.standing.min(0.0) - seen.elapsed
        };

        if self.phase == OPEN {
            if stands && seen.load > self.ordinary_load(latency) || self.standing > budget {
                self.enter(WATCH);

                latency.new_block();
            }
        } else if stands && self.is_overloaded(latency, budget) {
            // An upstream that has become slower at any load may have shown it by now, at no cost.
            if self.phase_span > 1.5 * latency.recent.latency()
                && self.shedding_for == 0.0
                && self.is_unqueued(latency)
            {
                self.enter(OPEN);
                latency.new_block();
            } else {
                self.start_descent(latency, budget, seen);
            }
            return;
        } else if -self.standing > normal.max(0.1) || prompt {
            self.enter(OPEN);
            latency.new_block();
        }
        if self.phase == OPEN {
            latency.relearn();
        }
    }

    fn is_overloaded(&self, latency: &Latency, budget: Seconds) -> bool {
        let collapsed =
            self.busy_count >= 2.0 && self.resuming <= 0.0 && self.predicted_delay > 1.3 * budget;
        let patience = if collapsed {
            0.0
        } else {
            latency.normal.max(0.8 * budget)
        };
        self.shedding_for > patience || self.standing > (2.0 * budget).max(2.0 * latency.normal)
    }

    /// Takes the latency since the queue showed as normal, if it never moved with the load.
    fn is_unqueued(&self, latency: &mut Latency) -> bool {
        let most = self.descent.plausible(latency).max(1.5 * latency.normal);
        // Not even a queue of other proxies' making keeps latency this flat.
        let beyond_doubt = latency
            .block
            .elasticity()
            .is_some_and(|(elasticity, error)| elasticity.abs() + 2.5 * error < 0.1);
        (latency.block.latency() < most || beyond_doubt)
            && latency.accept_if_unqueued(f64::INFINITY)
    }

    fn start_descent(&mut self, latency: &mut Latency, budget: Seconds, seen: &Observation) {
        (self.slack, self.band, self.peak_load) = (0.0, 0.6 * budget, seen.load);
        self.steady_capacity = self.busy_throughput(latency);
        self.descent = self
            .descent
            .first(seen.load, self.steady_capacity, self.earlier_throughput);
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
        // Light clients may fill the band themselves, and then only narrowing it lowers the load.
        let standing_in_band = latency.recent.load() > self.load + 0.1 * self.band_load()
            || latency.recent.count < 1.0;
        if standing_in_band {
            self.band *=
                (-seen.elapsed / (2.0 * latency.recent.latency().min(budget)).max(0.45)).exp();
        }
        // If latency never moved with the load there was no queue. That shows once the requests
        // that met the most load are through or, in shadow mode, in the long run.
        let long_run =
            config.shadow && latency.block_span > (10.0 * latency.recent.latency()).max(1.0);
        if seen.load < 0.3 * self.peak_load && latency.block.count >= 0.7 * self.peak_load
            || long_run
        {
            self.peak_load = 0.0;
            let futile = self.is_unqueued(latency);
            latency.new_block();
            if futile {
                self.enter(OPEN);
                latency.forget_recent();
                return true;
            }
        }
        if !config.shadow
            && self
                .descent
                .observe(latency, self.least_delay(latency), self.load, seen)
        {
            // An upstream that serves more now than behind the deep queue needs the shortest one.
            let gain = latency
                .capacity_of(&self.descent.deep)
                .map_or(1.0, |deep| self.descent.capacity / deep);
            self.thrashing = ((gain - 1.1) / 0.1).clamp(self.thrashing, 1.0);
            (self.band, self.steady_capacity) = (
                self.band.max(2.0 * self.least_delay(latency)),
                self.descent.capacity,
            );
            self.enter(HOLD);
            latency.new_block();
        }
        false
    }

    /// The least standing delay that keeps the upstream busy: a few requests, and some margin for
    /// error in `normal`. It shrinks as throughput grows, so proxies sharing an upstream converge.
    fn least_delay(&self, latency: &Latency) -> Seconds {
        let few_requests = 0.6 / self.capacity.max(1e-3).sqrt();
        let usual = few_requests
            .min((0.6 * latency.normal).max(0.06))
            .max(0.35 * latency.normal)
            .max(0.02);
        let tight = (3.0 / self.capacity.max(1e-3) + 0.12 * latency.normal).min(usual);
        usual + (tight - usual) * self.thrashing
    }

    fn hold(&mut self, latency: &mut Latency, budget: Seconds, seen: &Observation) {
        let (normal, elapsed) = (latency.normal, seen.elapsed);
        let least = self.least_delay(latency);
        let round_trip = latency.recent.latency().max(normal);
        let stalled = self.busy_throughput(latency) < 0.4 * self.capacity
            && 2.0 * seen.mean_age > round_trip + budget.min(PAUSE + normal);
        if stalled && self.predicted_delay > budget {
            self.earlier_throughput = self.steady_capacity;

            latency.new_block();
            self.start_descent(latency, budget, seen);
            return;
        }

        // Shedding while the upstream has idle workers means that arrivals need a longer queue.
        let delay = latency.delay().min(latency.latest(seen) - normal);
        let idling = seen.load - latency.phantom_load() < 0.7 * normal * self.capacity
            || delay < 0.25 * least;
        self.since_idling += elapsed;
        if idling
            && self.since_shedding < (2.0 * round_trip).max(0.25)
            && self.phase_span > 3.0 * normal
        {
            self.slack += (least + self.slack) * (elapsed / normal.max(0.1)).min(1.0);
            self.since_idling = 0.0;
        } else if self.since_idling > (2.0 * round_trip).max(0.3) {
            self.slack *= (-elapsed / (5.0 * round_trip).max(1.0)).exp();
        }
        self.slack = self.slack.min(BURST * budget - least).max(0.0);

        // With many light clients the queue stands in the band itself, which then has to narrow.
        let standing_in_band = latency.recent.load() > self.load + 2.0
            && latency.delay()
                > least + self.slack + (0.25 * normal).max(0.03) * (1.0 - 0.9 * self.thrashing);
        let change = elapsed / (3.0 * round_trip).max(0.6);
        let widest = (0.8 * budget - least - self.slack).max(0.2 * budget);
        self.band = (self.band * (if standing_in_band { -change } else { change }).exp())
            .min(widest)
            .max(0.5 * least);

        if self.descent.is_due(
            latency,
            self.steady_capacity,
            normal + least + self.slack,
            self.is_shedding(),
            seen,
        ) {
            self.descent = self
                .descent
                .again(self.capacity.min(self.steady_capacity), normal);
            self.enter(DESCEND);
        }
    }

    fn set_load(&mut self, latency: &Latency, budget: Seconds, elapsed: Seconds, shadow: bool) {
        let normal = latency.normal;
        if self.is_open() {
            self.capacity = self.busy_throughput(latency);
            self.band = (0.9 - BURST) * budget;
            // With nothing coming back it may be a pause. A trickle shows a real loss of capacity.
            let pause = if self.busy_count < 1.0 || self.resuming > 0.0 {
                self.earlier_throughput * PAUSE.min(budget)
            } else {
                0.0
            };
            self.load = (latency.phantom_load() + self.capacity * (normal + BURST * budget))
                .max(self.ordinary_load(latency) + pause);
            return;
        }
        // Shadow mode cannot lower the load, so it only keeps measuring.
        let target = if self.phase == DESCEND && !shadow {
            let silent = latency.recent.count < 0.5;
            self.capacity = if silent {
                self.busy_throughput(latency)
            } else {
                self.descent.capacity
            };
            self.descent.target(latency, budget)
        } else {
            self.capacity = latency.capacity().unwrap_or(self.busy_throughput(latency));
            normal + self.least_delay(latency) + self.slack
        };
        self.steady_capacity +=
            (self.capacity - self.steady_capacity) * (elapsed / (2.0 * normal).max(0.4)).min(1.0);
        self.load = latency.phantom_load()
            + (self.capacity * target).max(if self.phase == DESCEND {
                1.0
            } else {
                LEAST_LOAD
            });
    }

    fn band_load(&self) -> f64 {
        // A descent must be able to get down to a single request.
        let least = if self.phase == DESCEND {
            LEAST_BAND * (0.5 - self.phase_span / 6.0).max(0.0)
        } else {
            (self.capacity / 4.0).clamp(2.0, LEAST_BAND)
        };
        (self.capacity * self.band).max(least)
    }

    pub fn restrict(&self, limits: &mut Limits) {
        if self.phase != OPEN {
            (limits.load, limits.band) = (self.load, self.band_load());
        }
    }
}
