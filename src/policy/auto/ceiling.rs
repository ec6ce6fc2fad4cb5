//! The ceiling's rate under `auto`. Bounds do the protecting, so the rate mostly keeps out of their way.

use super::bypass::Bypass;
use super::tuning::*;
use crate::config::Config;
use crate::policy::Observation;
use crate::policy::journal::{Cause, Signal};
use crate::units::{Requests, Seconds, TokenRate, Tokens};

#[derive(Default)]
pub struct Ceiling {
    admitted: TokenRate,
    served: TokenRate,
    /// Now, and as it was before any trouble.
    demand: (TokenRate, TokenRate),
    /// The rate that the upstream delivers, with headroom, while it is overloaded.
    pub capacity: Option<(TokenRate, Cause)>,
    /// The rate before an overload in shadow mode lowered it.
    calm_rate: Option<TokenRate>,
    calm_for: Seconds,
    pub bypass: Bypass,
}

fn smooth(rate: TokenRate, amount: Tokens, elapsed: Seconds, memory: Seconds) -> TokenRate {
    (rate * memory + amount).per(memory + elapsed)
}

impl Ceiling {
    pub fn follow_demand(&mut self, is_calm: bool, seen: &Observation) {
        let follow =
            |rate, memory| smooth(rate, seen.seen.totals.counts.demanded, seen.elapsed, memory);
        self.demand.0 = follow(self.demand.0, BURST / 2.0);
        self.demand.1 = follow(self.demand.1, if is_calm { BURST * 2.0 } else { FORGET });
    }

    /// Then callers send less to an upstream that keeps them waiting, as least-request balancing does.
    pub fn has_demand_fallen(&self) -> bool {
        self.demand.0 < self.demand.1 * CUT
    }

    /// `overload` is the cause, while bounds hold the upstream at what it can deliver.
    pub fn step(
        &mut self,
        config: &Config,
        rate: TokenRate,
        overload: Option<Cause>,
        seen: &Observation,
    ) -> Option<(TokenRate, Cause)> {
        let (counts, latency) = (&seen.seen.totals.counts, seen.latency_p95.unwrap_or_default());
        self.admitted = smooth(self.admitted, counts.admitted, seen.elapsed, RATE_MEMORY);
        self.served = smooth(
            self.served,
            counts.served,
            seen.elapsed,
            RATE_MEMORY.max(latency).min(LONG_WAIT.1) * 2.0,
        );
        let delivered = self.served * HEADROOM;
        let is_near =
            |known: &TokenRate| *known < delivered * HEADROOM && *known * HEADROOM > delivered;
        let known = self.capacity.map(|(rate, _)| rate).filter(is_near);
        // Refusals come and go while a bound finds its level, and the figure must not.
        let lingering = self.capacity.filter(|_| self.calm_for < LONG_WAIT.1 && !config.shadow);
        self.capacity = overload.map(|cause| (known.unwrap_or(delivered), cause)).or(lingering);
        let troubled = self.bypass.is_troubled(seen.now);
        self.calm_for = if troubled || overload.is_some() {
            Seconds::ZERO
        } else {
            self.calm_for + seen.elapsed
        };

        let (start, healthy) = (config.bounds().start(), Signal::Healthy.at(latency.0));
        // In shadow mode no bound holds anything back, so the rate stands in to count what one would.
        if let Some((capacity, cause)) = self.capacity.filter(|_| config.shadow) {
            return Some((capacity.min(*self.calm_rate.get_or_insert(rate)), cause));
        }
        if let Some(calm_rate) = self.calm_rate.take() {
            return Some((calm_rate, healthy));
        }
        if let Some(moved) = self.bypass.step(&config.adapt, rate, self.admitted, seen) {
            return Some(moved);
        }
        if self.calm_for > FORGET && rate < start {
            return Some((start, Signal::Lapsed.at(self.calm_for.0)));
        }
        let in_use = seen.burst_used > IN_USE || counts.refused_by_ceiling > Requests::ZERO;
        let growth = if rate < start { GROWTH.0 } else { GROWTH.1 }.max(latency);
        let grown =
            (self.admitted * ROOM_TO_GROW).min(rate * (seen.elapsed / growth).min(1.0).exp());
        (in_use && !troubled && grown > rate && seen.latency_p95.is_some())
            .then_some((grown, healthy))
    }
}
