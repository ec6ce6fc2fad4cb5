//! Whether less in flight has helped: requests at a low load, beside the last at a high one.
//!
//! The comparison takes nothing from the model, so it is a check on the model's mistakes. A stall, or
//! more requests than can wait, stands in for it.

use super::estimate::{Estimate, Slice};
use super::history::{History, Timing, began_in};
use super::reading::{self, Reading};
use super::tuning::*;
use crate::units::{Requests, Seconds, requests};
use std::ops::Range;

#[derive(Clone, Default)]
pub struct Trial {
    since: Seconds,
    pub began: Seconds,
    /// The highest limit that the load has reached.
    pub highest: Requests,
    /// The highest load, and when the load was last near that.
    pub peak: f64,
    pub high: Range<Seconds>,
}

impl Trial {
    /// It looks at nothing before `since`.
    pub fn new(since: Seconds, now: Seconds) -> Self {
        Self { since, began: now, ..Self::default() }
    }

    /// By how many standard errors requests have fared better under the limit.
    pub fn gain(
        &mut self,
        bound: usize,
        estimate: &Estimate,
        limit: Requests,
        history: &History,
    ) -> f64 {
        let Estimate { slices, vitals, mix, times, .. } = estimate;
        let admitted = slices.iter().filter(|it| it.count > 0.0 && it.span.start >= self.since);
        let admitted: Vec<&Slice> = admitted.collect();
        self.peak = admitted.iter().map(|it| it.load).fold(self.peak, f64::max);
        self.highest = self.highest.max(limit.min(requests(self.peak)));
        let high = (self.peak * CUT).max(self.peak.midpoint(limit.0.min(self.peak * ENDED)));
        let mut latest =
            admitted.iter().rev().filter(|it| it.load > high).take(SLICES.0 as usize / 2);
        if let Some(last) = latest.next().filter(|last| last.span.end > self.high.end) {
            self.high = latest.last().unwrap_or(last).span.start..last.span.end;
        }

        // More come than can wait, so the limit cannot be tried unless some are refused.
        let tried = || admitted.iter().filter(|it| it.span.start > self.began);
        let over = tried().rev().take(2).filter(|it| it.load > (limit.0 + 1.0) * 2.0);
        let is_overrun = over.filter(|it| times.under(it.load * CUT) > 1.0 - MISTAKEN).count() == 2;
        // And refusing a request that would time out loses nothing.
        if is_overrun || vitals.is_stalled() && tried().next().is_some() {
            return f64::INFINITY;
        }

        let low = || tried().filter(|it| it.is_read && it.span.start >= self.high.end);
        let first = low().find(|it| it.load < limit.0 / CUT + 1.0);
        let Some((first, last)) = first.zip(low().next_back()) else {
            return 0.0;
        };
        let gain = |longest: Seconds, read: fn(&[&Timing]) -> Option<Reading>| {
            let own = history.timings(&|it| it.bound == Some(bound) && it.work() <= longest);
            let before = read(&began_in(&own, &self.high))?;
            let after = read(&began_in(&own, &(first.span.start..last.span.end)))?;
            let fall = before.value - after.value - after.headroom / 2.0;
            Some(fall / (before.variance + after.variance).sqrt())
        };
        // A wait shows best in quick requests, if there are any.
        let gains = [
            gain(*mix * 2.0, reading::of_times),
            gain(*mix / 4.0, reading::of_times),
            gain(Seconds::INFINITY, reading::of_failures),
        ];
        gains.into_iter().flatten().fold(0.0, f64::max)
    }
}
