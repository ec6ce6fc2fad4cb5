//! The `step` policy.
//!
//! ```text
//! bad     = p95 > latency_p95  or  errors > error_rate  or  saturation > saturation
//! ceiling = ceiling × tighten   after a bad interval
//!           ceiling × relax     from the sixth healthy interval in a row
//! ```

use super::journal::{Cause, Signal};
use super::{Observation, Policy, Report};
use crate::config::{Adapt, Config};
use crate::measure::samples::Totals;
use crate::units::{Requests, Seconds, TokenRate, Tokens, requests, seconds, tokens};

/// Where relaxing stops when there is no `max`.
const HIGHEST_RATE: TokenRate = TokenRate::new(1e9);

#[derive(Default)]
struct Interval {
    elapsed: Seconds,
    own: Totals,
    stats_completed: Requests,
    stats_failed: Requests,
    /// The worst of the flush windows that ended in the interval.
    stats_p95: Option<Seconds>,
    saturation_sum: f64,
    saturation_readings: f64,
}

#[derive(Default)]
pub struct Step {
    interval: Interval,
    healthy_streak: u32,
}

impl Policy for Step {
    fn step(
        &mut self,
        config: &Config,
        rate: TokenRate,
        seen: &Observation,
    ) -> Option<(TokenRate, Cause)> {
        let (adapt, length) = (&config.adapt, config.adapt.interval());
        self.interval.add(seen);
        // With no ceiling the first cut starts from the interval's rate, which idleness would lower.
        if !rate.is_finite() && self.interval.traffic() == Tokens::ZERO && !self.report().pending {
            self.interval.elapsed = Seconds::ZERO;
        }
        if self.interval.elapsed < length {
            return None;
        }
        let interval = std::mem::take(&mut self.interval);
        // Carrying the overrun keeps intervals from drifting by a tick each.
        self.interval.elapsed = seconds(interval.elapsed.0 % length.0);
        match interval.judge(adapt)? {
            Err(cause) => {
                self.healthy_streak = 0;
                let from =
                    if rate.is_finite() { rate } else { interval.traffic().per(interval.elapsed) };
                Some((from * adapt.tighten.unwrap_or(0.85), cause))
            }
            Ok(p95) => {
                self.healthy_streak = self.healthy_streak.saturating_add(1);
                let due = self.healthy_streak >= adapt.healthy_intervals.unwrap_or(6);
                let relaxed = (rate * adapt.relax.unwrap_or(1.05)).min(HIGHEST_RATE).max(rate);
                due.then_some((relaxed, Signal::Healthy.at(p95.0)))
            }
        }
    }

    fn report(&self) -> Report {
        let outcomes = self.interval.own.counts.outcomes + self.interval.stats_completed;
        Report { pending: outcomes > Requests::ZERO, ..Report::default() }
    }
}

impl Interval {
    fn add(&mut self, seen: &Observation) {
        self.elapsed += seen.elapsed;
        self.own.blend(1.0, &seen.seen.totals);
        if let Some(stats) = seen.stats {
            self.stats_completed += requests(stats.completed as f64);
            self.stats_failed += requests(stats.failed as f64);
            self.stats_p95 = stats.p95.into_iter().chain(self.stats_p95).reduce(Seconds::max);
            self.saturation_sum += stats.saturation.unwrap_or(0.0);
            self.saturation_readings += f64::from(stats.saturation.is_some());
        }
    }

    /// A request that bypassed the filter is taken to cost one token.
    fn traffic(&self) -> Tokens {
        self.own.counts.admitted.max(tokens(self.stats_completed.0))
    }

    /// Healthy with its p95, or bad with its cause; `None` if too little is known.
    fn judge(&self, adapt: &Adapt) -> Option<Result<Seconds, Cause>> {
        let (own, least) =
            (&self.own.counts, requests(adapt.min_samples.unwrap_or(20).max(1).into()));
        let (by_stats, by_own) = (self.stats_completed >= least, own.outcomes >= least);
        let error_rate = match (by_stats, by_own) {
            (true, _) => self.stats_failed / self.stats_completed,
            (false, true) => own.error_rate()?,
            (false, false) => return None,
        };
        let limit = adapt.slow_after();
        // A flush window reaches back 5 s, and counts a stream's whole length. The filter's own
        // outcomes are better where they cover the traffic.
        let covered = by_own && own.outcomes >= self.stats_completed * 0.9;
        let p95 = self.stats_p95.filter(|_| by_stats && !covered).or_else(|| {
            // The count of slow outcomes is exact, where the histogram is not.
            let slow = own.slow * 20.0 > own.outcomes;
            let p95 = self.own.latencies.p95().filter(|_| by_own)?;
            Some(if slow { p95.max(limit + seconds(0.001)) } else { p95.min(limit) })
        });
        let saturation = self.saturation_sum / self.saturation_readings.max(1.0);
        match p95 {
            Some(p95) if p95 > limit => Some(Err(Signal::Latency.at(p95.0))),
            _ if error_rate > adapt.error_rate() => Some(Err(Signal::ErrorRate.at(error_rate))),
            _ if saturation > adapt.saturation() => Some(Err(Signal::Saturation.at(saturation))),
            p95 => p95.map(Ok),
        }
    }
}
