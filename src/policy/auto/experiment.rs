//! The one answer to "does holding requests back help?": lower the load, compare, and keep or undo.

use super::estimate::Timing;
use super::level::{Level, Tally};
use super::tuning::*;
use crate::units::{Requests, Seconds};

/// Whether a measure of trouble has fallen by enough to matter, given the share of the load that is left.
pub fn has_helped(before: f64, after: f64, load_left: f64) -> bool {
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// There is still a queue, or so much expires that nothing can be told.
    Congested,
    /// Latency is back to its usual, or even below it.
    Relieved,
    /// Throughput fell, so the queue has gone, and what latency is left is the usual time now.
    Slower,
    /// Only throughput fell.
    NoEffect,
}

pub struct Experiment {
    pub before: Level,
    pub began: Seconds,
    /// When the first request that met only the lower load was let in, and when it ended.
    first: Option<(Seconds, Seconds)>,
    pub tally: Tally,
}

impl Experiment {
    pub fn new(before: Level, now: Seconds) -> Self {
        Self { before, began: now, first: None, tally: Tally::default() }
    }

    /// How much a request counts. Leaving out those from before would favour the quick, so each
    /// counts for the part of its time since the load has been down.
    pub fn weight(&mut self, timing: &Timing, limit: Requests) -> f64 {
        let sample = &timing.sample;
        if sample.start >= self.began && sample.load > Requests::ZERO && sample.load <= limit {
            self.first.get_or_insert((sample.start, sample.end()));
            return 1.0;
        }
        let since =
            |(_, end): (Seconds, Seconds)| (sample.end() - end) / sample.latency.max(JITTER);
        self.first.map_or(0.0, since).clamp(0.0, 1.0)
    }

    /// What it has found, once that is clear. `tolerated` is the share of failures that is no trouble.
    pub fn finding(
        &self,
        limit: Requests,
        tolerated: f64,
        now: Seconds,
    ) -> Option<(Finding, Level)> {
        let (before, tally) = (&self.before, &self.tally);
        let after = Level { load: limit, ..tally.level(limit) };
        let after = Level { busy: limit / after.ratio, ..after };
        let span = now - self.first?.0;
        if tally.expired > tally.served {
            return (tally.outcomes >= limit.0.min(ROUND.0) / 2.0)
                .then_some((Finding::Congested, after));
        }
        let was_failing = before.failing > tolerated;
        let is_long =
            span > (after.latency * PRECISION.1).max(UNNOTICED) && tally.outcomes >= ROUND.0 / 2.0;
        let is_precise = tally.outcomes >= ROUND.0
            && span > after.latency * 2.0
            && (after.error <= PRECISION.0 * after.ratio.max(1.0).sqrt() || tally.timed() == 0.0);
        if !(is_precise || is_long)
            || was_failing && tally.outcomes * before.failing < 2.0 * FAILURES
        {
            return None;
        }
        let load_left = limit / before.load;
        let succeeded = after.busy * (tally.served / tally.outcomes);
        let kept = succeeded > before.busy * load_left.powf(KEPT).max(CUT + 0.1);
        let finding = if was_failing && !has_helped(before.failing, after.failing, 0.0) {
            if kept && tally.served > 0.0 { Finding::Congested } else { Finding::NoEffect }
        } else if !after.is_slower_than_usual() {
            Finding::Relieved
        } else if kept {
            Finding::Congested
        } else if was_failing || has_helped(before.ratio, after.ratio, load_left) {
            Finding::Slower
        } else {
            Finding::NoEffect
        };
        Some((finding, after))
    }
}
