//! The two numbers that fair shares take from the controller, under every policy.

use super::Observation;
use crate::admit::gate::{Limits, MIN_ALLOWANCE};
use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};

/// A client may run ahead of its fair share by this much time.
const ALLOWANCE_TIME: Seconds = 0.5;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ShareTuning {
    progress: f64,
    fair_rate: f64,
    /// The rate of new ids in the last few calm spells. The median ignores the start of a flood.
    newcomer_rates: [f64; 5],
    newcomers: f64,
    admitted: f64,
    spell: Seconds,
    since_shedding: Seconds,
}

impl ShareTuning {
    /// `progress` is how far virtual time has come.
    pub fn tune(&mut self, seen: &Observation, progress: f64, limits: &mut Limits) {
        let step = (progress - std::mem::replace(&mut self.progress, progress)).max(0.0);
        self.fair_rate = (self.fair_rate + step) / (1.0 + seen.elapsed);
        limits.allowance = (self.fair_rate * ALLOWANCE_TIME).max(MIN_ALLOWANCE);

        let counts = &seen.samples.counts;
        let shedding = counts.shed_for_load + counts.shed_for_rate > 0.0;
        self.since_shedding = if shedding { -2.0 } else { self.since_shedding + seen.elapsed };
        self.newcomers += counts.newcomers;
        self.admitted += counts.admitted;
        self.spell += seen.elapsed;
        let complete = self.spell >= (8.0 * seen.mean_age).max(1.0) && self.admitted >= 20.0;
        if complete && self.since_shedding > 0.0 {
            self.newcomer_rates.rotate_right(1);
            self.newcomer_rates[0] = self.newcomers / self.spell;
        }
        if complete || self.since_shedding <= 0.0 {
            (self.newcomers, self.admitted, self.spell) = (0.0, 0.0, 0.0);
        }
        let rates = self.newcomer_rates;
        let at_most_median =
            |rate: &f64| rates.iter().filter(|other| *other >= rate).count() > rates.len() / 2;
        limits.newcomer_rate = rates.into_iter().filter(at_most_median).fold(0.0, f64::max);
    }
}
