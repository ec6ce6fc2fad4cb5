//! The one answer to "does holding requests back help?": lower the load, compare, and keep or undo.

use super::estimate::{Estimates, Timing};
use super::level::Level;
use super::log::{Log, representative};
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
    /// Latency or failures fell, and there is still more than usual. Or nearly everything expires.
    Congested,
    /// They fell to the usual, or even below it.
    Relieved,
    NoEffect,
}

/// What an experiment has compared.
pub struct Comparison {
    pub finding: Finding,
    pub before: Level,
    pub after: Level,
    /// The requests that `after` is from.
    pub timings: Vec<Timing>,
    /// When the first of them was let in.
    pub first: Seconds,
    /// Those from just before the cut.
    pub earlier: Vec<Timing>,
}

pub struct Experiment {
    /// The level that called for it. Its last requests were still in flight then.
    pub before: Level,
    /// When that level began, and when it ended.
    since: Seconds,
    pub began: Seconds,
    restarts: u32,
}

impl Experiment {
    pub fn new(before: Level, since: Seconds, now: Seconds) -> Self {
        Self { before, since, began: now, restarts: 0 }
    }

    /// What it has found, once that is clear. `tolerated` is the share of failures that is no trouble.
    pub fn compare(
        &mut self,
        log: &Log,
        estimates: &Estimates,
        limit: Requests,
        tolerated: f64,
        now: Seconds,
    ) -> Option<Comparison> {
        let mut timings = log.started_in(self.began, now);
        timings.retain(|it| it.sample.load > Requests::ZERO && it.sample.load <= limit);
        let first = timings.iter().map(|timing| timing.sample.start).reduce(Seconds::min)?;
        let (span, usual) = (now - log.reach(first), log.usual());
        let outcomes = Level::of(&timings, limit, usual).outcomes;
        let timings = if outcomes.mostly_expired() {
            timings
        } else {
            representative(timings, span, estimates)
        };
        let after = Level { outcomes, ..Level::of(&timings, limit, usual) };
        let was_failing = self.before.outcomes.fail_promptly(tolerated);
        let failing = self.before.outcomes.failing();
        let is_long = span > (after.latency * PRECISION.1).max(UNNOTICED)
            && timings.len() as f64 >= ROUND.0 / 2.0;
        let could_fail =
            !was_failing || outcomes.all * failing >= 3.0 * FAILURES || log.reach(first) > first;
        let is_stalled = outcomes.mostly_expired() && outcomes.all >= limit.0.min(ROUND.0) / 2.0;
        let is_timed = outcomes.all > 0.0 && (after.is_precise() || is_long)
            || outcomes.served == 0.0 && outcomes.all >= ROUND.0;
        if !(is_stalled || is_timed && could_fail) {
            return None;
        }

        // Requests from just before the cut have ended by now, and no chance has picked them.
        let earlier = log.started_in(self.since, self.began);
        let mut alike = earlier.clone();
        alike.retain(|it| timings.iter().any(|after| after.series() == it.series()));
        let measured = Some(Level::of(&alike, self.before.load, usual))
            .filter(|_| alike.len() as f64 >= KNOWN);
        let Level { load, outcomes: earlier_outcomes, .. } = self.before;
        // While the excess drained the upstream was as busy as it gets, which may have been for longer.
        let busy = if first - self.began > self.began - self.since {
            log.busy(self.since, first)
        } else {
            self.before.busy
        };
        let before =
            Level { load, busy, outcomes: earlier_outcomes, ..measured.unwrap_or(self.before) };
        let is_later = before.is_later_than(&after);
        let finding = if is_stalled {
            Finding::Congested
        } else if was_failing && outcomes.failing() > failing / 3.0 {
            // Relieving an overload costs no successes.
            let succeeded = after.load * (outcomes.served / outcomes.all / after.ratio);
            let kept = outcomes.served > 0.0 && succeeded > busy * (CUT + 0.15);
            if kept || is_later { Finding::Congested } else { Finding::NoEffect }
        } else if !after.is_slower_than_usual()
            && (was_failing
                || is_later
                || before.is_slower_than_usual() && before.lateness.delay > TROUBLE)
        {
            Finding::Relieved
        } else if is_later || was_failing {
            Finding::Congested
        } else if self.restarts < RESTARTS && after.is_later_than(&before) {
            // Other proxies are still filling the queue. Once they have cut too, it will fall.
            (self.since, self.began) = (first, now);
            self.restarts += 1;
            return None;
        } else {
            Finding::NoEffect
        };
        Some(Comparison { finding, before, after, timings, first, earlier })
    }
}
