//! Learns how many requests from new ids are ordinary at an upstream, under every policy.

use super::Observation;
use crate::admit::gate::fair::EPISODE_GAP;
use crate::units::{RequestRate, Requests, Seconds, requests, seconds};

/// A spell is measured once it has lasted this long and seen this many outcomes.
const SPELL: (Seconds, Requests) = (seconds(1.0), requests(10.0));

#[derive(Default)]
pub struct UsualNewcomers {
    /// In the last few calm spells. Their median ignores the start of a flood.
    rates: [RequestRate; 5],
    newcomers: Requests,
    outcomes: Requests,
    spell: Seconds,
    calm_from: Seconds,
}

impl UsualNewcomers {
    pub fn starting_from(rate: RequestRate) -> Self {
        Self { rates: [rate; 5], ..Self::default() }
    }

    pub fn observe(&mut self, seen: &Observation) -> RequestRate {
        let counts = &seen.seen.totals.counts;
        if counts.refused() > Requests::ZERO || seen.waiting.iter().any(|waiting| *waiting > 0) {
            self.calm_from = seen.now + EPISODE_GAP;
        }
        self.newcomers += counts.newcomers;
        self.outcomes += counts.outcomes;
        self.spell += seen.elapsed;
        let long_enough = SPELL.0.max(seen.latency_p95.unwrap_or_default() * 4.0);
        let (complete, calm) =
            (self.spell >= long_enough && self.outcomes >= SPELL.1, seen.now > self.calm_from);
        if complete && calm {
            self.rates.rotate_right(1);
            self.rates[0] = self.newcomers.per(self.spell);
        }
        if complete || !calm {
            (self.newcomers, self.outcomes, self.spell) = Default::default();
        }
        let at_most_median =
            |rate: &RequestRate| self.rates.iter().filter(|other| *other >= rate).count() > 2;
        self.rates.into_iter().filter(at_most_median).fold(RequestRate::ZERO, RequestRate::max)
    }
}
