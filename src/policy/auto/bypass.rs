//! What Envoy's upstream stats add: trouble from traffic that bypasses the filter.
//!
//! Where the filter sees most of the traffic its own outcomes are better evidence, since stats
//! cannot tell a long poll from a queue, or one client's errors from everyone's. Stats say nothing
//! of single requests, so here the experiment is made on the ceiling's rate.

use super::tuning::*;
use crate::config::Adapt;
use crate::policy::Observation;
use crate::policy::journal::{Cause, Signal};
use crate::units::{Seconds, TokenRate, tokens};

/// Whether a measure of trouble has fallen by enough to matter, given the share of the load that is left.
fn has_helped(before: f64, after: f64, load_left: f64) -> bool {
    after < before * load_left.max(0.5).sqrt()
}

/// The pause before something is tried again, which doubles each time.
#[derive(Clone, Copy, Default)]
pub struct Backoff {
    pub pause: Seconds,
    pub until: Seconds,
}

impl Backoff {
    /// An experiment that took `length` has changed nothing.
    pub fn lengthen(&mut self, length: Seconds, now: Seconds) {
        // One that was not called for again for a long time starts afresh.
        let last =
            if now - self.until > self.pause * 4.0 + FORGET { Seconds::ZERO } else { self.pause };
        self.pause = (last * 2.0).max(length * BACKOFF.1).within(BACKOFF.0, LONGEST_BACKOFF);
        self.until = now + self.pause;
    }
}

/// Where a run of cuts began.
#[derive(Clone, Copy)]
struct Before {
    rate: TokenRate,
    admitted: TokenRate,
    reading: f64,
    at: Seconds,
}

#[derive(Default)]
pub struct Bypass {
    /// Counts that halve with each reading.
    own_outcomes: f64,
    completed: f64,
    failed: f64,
    saturated: u32,
    best_p95: Option<Seconds>,
    troubled_until: Seconds,
    before: Option<Before>,
    /// The rate that the last cut began from.
    last_cut: TokenRate,
    pub backoff: Backoff,
}

impl Bypass {
    /// Whether trouble was seen too lately for the ceiling to rise.
    pub fn is_troubled(&self, now: Seconds) -> bool {
        now < self.troubled_until
    }

    /// Another rate, if the stats call for one. `admitted` is the filter's own.
    pub fn step(
        &mut self,
        adapt: &Adapt,
        rate: TokenRate,
        admitted: TokenRate,
        seen: &Observation,
    ) -> Option<(TokenRate, Cause)> {
        let now = seen.now;
        self.before = self.before.filter(|_| self.is_troubled(now));
        let (signal, reading, hold) =
            self.trouble(adapt, seen).filter(|_| now >= self.backoff.until)?;
        let before = *self.before.get_or_insert(Before { rate, admitted, reading, at: now });
        let load_left = admitted / before.admitted;
        let is_at_floor = now > before.at && rate >= self.last_cut;
        self.last_cut = rate;
        if (load_left < CUT * CUT || is_at_floor) && !has_helped(before.reading, reading, load_left)
        {
            self.troubled_until = now;
            self.backoff.lengthen(now - before.at, now);
            return Some((
                before.rate,
                Signal::NoEffect.at(seen.latency_p95.unwrap_or_default().0),
            ));
        }
        self.troubled_until = self.troubled_until.max(now + hold);
        let stats = seen.stats?;
        let all = tokens(stats.completed as f64).per(stats.span.max(RATE_MEMORY));
        let from = if rate.is_finite() { rate } else { admitted.max(all) };
        Some((from * CUT, signal.at(reading)))
    }

    /// The signal that is over its threshold, its reading, and how long that stands.
    fn trouble(&mut self, adapt: &Adapt, seen: &Observation) -> Option<(Signal, f64, Seconds)> {
        self.own_outcomes += seen.seen.totals.counts.outcomes.0;
        let stats = seen.stats?;
        self.completed = self.completed / 2.0 + stats.completed as f64;
        self.failed = self.failed / 2.0 + stats.failed as f64;
        let bypassed = self.completed > 2.0 * self.own_outcomes + FAILURES;
        self.own_outcomes /= 2.0;
        // Requests that pass the filter are bounded by it already, or are polls that cost nothing.
        let filled_by_others =
            stats.in_flight > 2 * u64::from(seen.seen.unanswered()) + 2 && self.own_outcomes < 1.0;
        let saturation = stats
            .saturation
            .filter(|it| *it > adapt.saturation() && (bypassed || filled_by_others));
        self.saturated = saturation.map_or(0, |_| self.saturated + 1);
        let p95 = stats.p95;
        self.best_p95 =
            p95.map(|p95| self.best_p95.map_or(p95, |best| p95.min(best * 1.05))).or(self.best_p95);
        let learned = self.best_p95.unwrap_or_default() * SLOW_STATS + PATIENCE;
        let slow_after = adapt.latency_p95.map_or(learned, |target| target.seconds());
        let error_rate = self.failed / self.completed.max(1.0);
        match (p95, saturation) {
            (Some(p95), _) if bypassed && p95 > slow_after => {
                Some((Signal::Latency, p95.0, STATS_HOLD.1))
            }
            (_, Some(saturation)) if self.saturated >= SATURATED_READINGS => {
                Some((Signal::Saturation, saturation, STATS_HOLD.0))
            }
            _ if bypassed && self.failed >= FAILURES && error_rate > adapt.error_rate() => {
                Some((Signal::ErrorRate, error_rate, STATS_HOLD.0))
            }
            _ => None,
        }
    }
}
