//! The `auto` policy.
//!
//! The bound on requests in flight does the quick work; see [`queueing`] and [`errors`]. The
//! ceiling follows what the upstream is seen to deliver:
//!
//! ```text
//! in trouble            ceiling = 1.15 × capacity, at once
//! healthy and in use    ceiling grows towards 1.25 × the admitted rate
//! ```

mod descent;
mod errors;
mod latency;
mod margins;
mod pace;
mod queueing;
mod unseen;

use super::Condition;
use super::Observation;
use super::journal::{Cause, Signal};
use crate::admit::gate::Limits;
use crate::config::Config;
use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};
use errors::Errors;
use latency::{Latency, smooth_rate};
use queueing::Queueing;
use unseen::Unseen;

const HEADROOM: f64 = 1.15;
/// The ceiling moves only when it is off by this factor.
const HYSTERESIS: f64 = 1.12;
/// The time in which the ceiling grows by a factor of e: back to a rate that the upstream has
/// served, and beyond it.
const REGAIN: Seconds = 0.15;
const EXPLORE: Seconds = 1.5;
/// A ceiling that nobody configured must not refuse one page's requests to a quiet service.
const LEAST_BURST: f64 = 100.0;
/// After this long without trouble, a lowered ceiling goes back to its start.
const FORGET: Seconds = 120.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Auto {
    latency: Latency,
    queueing: Queueing,
    errors: Errors,
    unseen: Unseen,
    /// Tokens admitted per second.
    admitted: f64,
    /// The ceiling and the admitted rate when all was last well.
    calm_ceiling: f64,
    proven: f64,
    calm_for: Seconds,
    /// Whether the upstream has served nothing at some point in the current trouble.
    outage: u64,
}

impl Auto {
    pub fn condition(&self) -> Option<Condition> {
        let overloaded = !self.queueing.is_open() || self.unseen.is_holding();
        self.errors
            .is_capping()
            .then_some(Condition::Failing)
            .or(overloaded.then_some(Condition::Overloaded))
    }

    pub fn normal_latency(&self) -> Option<Seconds> {
        Some(self.latency.normal).filter(|normal| *normal > 0.0)
    }

    /// The new ceiling, if it should move.
    pub fn observe(
        &mut self,
        config: &Config,
        ceiling: f64,
        seen: &Observation,
    ) -> Option<(f64, Cause)> {
        self.latency.observe(seen);
        smooth_rate(
            &mut self.admitted,
            seen.samples.counts.admitted,
            seen.elapsed,
            self.latency.normal.max(0.2),
        );
        if self.condition().is_none() {
            self.calm_ceiling = ceiling;
            self.proven = self
                .latency
                .throughput_usual
                .min(ceiling)
                .max(self.proven * (-seen.elapsed / 30.0).exp());
            self.calm_for += seen.elapsed;
        } else {
            self.calm_for = 0.0;
        }

        if self.errors.is_capping() {
            self.latency.follow_draining(seen);
        }
        let mut futile = self.queueing.observe(config, &mut self.latency, seen);
        if !self.queueing.is_measuring() {
            futile |= self.errors.observe(&config.adapt, &self.latency, self.least_rate(), seen);
        }
        let by_stats = self.unseen.observe(&config.adapt, ceiling, self.admitted, seen);
        let start = config.bounds().start();
        let calm = self.condition().is_none();
        let silent = self.latency.silence > (5.0 * self.latency.normal).max(0.5)
            && self.queueing.is_shedding();
        self.outage |= u64::from(silent || self.errors.is_capping() && self.errors.is_down());
        // An outage says nothing of capacity, so a ceiling that only it brought about goes with it.
        let outage_over =
            calm && std::mem::take(&mut self.outage) != 0 && self.calm_ceiling.is_infinite();
        if outage_over && ceiling.is_finite() {
            Some((self.calm_ceiling, self.healthy()))
        } else if futile && calm && ceiling < self.calm_ceiling {
            Some((self.calm_ceiling, Signal::NoEffect.at(self.latency.normal)))
        } else if self.calm_for > FORGET && ceiling < start {
            Some((start, Signal::Lapsed.at(self.calm_for)))
        } else {
            by_stats
                .or_else(|| self.tighten(config, ceiling))
                .or_else(|| self.relax(config, ceiling, start, seen))
        }
    }

    /// Enough to notice a recovery at once, and to climb back from in under a second.
    fn least_rate(&self) -> f64 {
        (0.1 * self.proven).max(2.0)
    }

    fn tighten(&self, config: &Config, ceiling: f64) -> Option<(f64, Cause)> {
        let errors = Signal::ErrorRate.at(self.errors.error_rate);
        let queueing =
            Signal::QueueDelay.at(self.queueing.predicted_delay.max(self.latency.delay()));
        let delivered = self.latency.capacity().unwrap_or(0.0).max(self.latency.throughput_now);
        let (capacity, cause) = if let Some(rate) = self.rate_cap(config) {
            return (rate != ceiling)
                .then_some((rate, if rate < ceiling { errors } else { self.healthy() }));
        } else if self.errors.is_capping() {
            (delivered, errors)
        } else if self.queueing.is_shedding() || config.shadow && !self.queueing.is_open() {
            (self.queueing.capacity.max(self.queueing.steady_capacity), queueing)
        } else {
            return None;
        };
        // In shadow mode nothing relieves the upstream, so its silence says nothing of its capacity.
        if config.shadow && self.latency.recent.count < 6.0 {
            return None;
        }
        let wanted = (HEADROOM * capacity)
            .max(self.admitted * f64::from(!config.shadow))
            .max(self.least_rate());
        (wanted * HYSTERESIS < ceiling).then_some((wanted, cause))
    }

    /// In shadow mode no cap relieves anything, so it would only fall and fall.
    fn rate_cap(&self, config: &Config) -> Option<f64> {
        self.errors.rate_cap().filter(|_| !config.shadow)
    }

    fn healthy(&self) -> Cause {
        Signal::Healthy.at(self.latency.recent.latency())
    }

    fn relax(
        &self,
        config: &Config,
        ceiling: f64,
        start: f64,
        seen: &Observation,
    ) -> Option<(f64, Cause)> {
        let latency = &self.latency;
        if self.unseen.is_holding() || self.rate_cap(config).is_some() {
            return None;
        }
        let unqueued = if self.condition().is_none() {
            (0.5 * latency.normal).max(0.1)
        } else {
            0.3 * latency.normal + 0.005
        };
        let wanted = match latency.delay() < unqueued {
            true if seen.samples.counts.shed_for_rate > 0.0 && ceiling < start => {
                2.0 * self.admitted
            }
            true => 1.25 * self.admitted,
            false => (HEADROOM * latency.capacity()?).min(1.25 * self.admitted),
        };
        let over = if ceiling < self.proven || ceiling < start && start.is_finite() {
            REGAIN
        } else if start.is_infinite() {
            3.0 * REGAIN
        } else {
            EXPLORE
        }
        .max(latency.normal);
        let in_use = seen.burst_used > 0.2 || seen.samples.counts.shed_for_rate > 0.0;
        let answered = latency.recent.count >= 0.5;
        let to = wanted.min(ceiling * (seen.elapsed.min(0.1) / over).exp());
        (to > ceiling && answered && in_use).then(|| (to, self.healthy()))
    }

    pub fn restrict(&self, config: &Config, limits: &mut Limits) {
        limits.horizon = self.latency.horizon();

        let initial = Limits::initial(config).burst;
        if initial.is_infinite() && config.queue.is_none() && config.bounds().burst.is_none() {
            // Enough to serve a recovery while the ceiling climbs back.
            limits.burst = limits.burst.max(0.5 * self.proven).max(LEAST_BURST);
        }
        limits.burst = limits.burst.min(initial);
        if self.rate_cap(config).is_some() {
            limits.burst = limits.burst.min(4.0 + 0.1 * limits.rate);
        }
        // Shadow mode sheds nothing, so the load would pass any bound and say nothing.
        if config.shadow {
            return;
        }
        self.queueing.restrict(limits);
        if let Some(cap) = self.errors.load_cap().filter(|cap| *cap < limits.load) {
            (limits.load, limits.band) = (cap, cap * 1.4);
        }
        limits.probe_every = self.latency.probe_every();
    }
}
