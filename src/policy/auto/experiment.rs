//! The one answer to "does holding requests back help?": lower the load, compare, and keep or undo.

use super::estimate::{Estimates, Timing};
use super::level::Level;
use super::log::{Cohort, Log, busy};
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
    /// Whether the improvement is beyond chance.
    pub is_sure: bool,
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
    /// The requests let in at that level, and at the lower one.
    pub earlier: Cohort,
    later: Cohort,
    first: Option<Seconds>,
    restarts: u32,
}

impl Experiment {
    pub fn new(before: Level, since: Seconds, log: &Log, now: Seconds) -> Self {
        let (since, mut earlier) = (log.reach(since), Cohort::default());
        log.ended_after(since)
            .filter(|it| it.sample.start >= since)
            .for_each(|timing| earlier.add(*timing));
        Self {
            before,
            since,
            began: now,
            earlier,
            later: Cohort::default(),
            first: None,
            restarts: 0,
        }
    }

    pub fn observe(&mut self, timing: Timing, limit: Requests) {
        let sample = &timing.sample;
        if sample.start >= self.began && sample.load > Requests::ZERO && sample.load <= limit {
            // A prompt answer after nothing but overdue ones is the end of a stall.
            let is_past = |it: &Timing| it.is_overdue() && it.sample.end() <= sample.start;
            if self.before.outcomes.mostly_expired()
                && !timing.is_overdue()
                && timing.is_served()
                && self.later.timings.iter().all(is_past)
            {
                (self.later, self.first) = (Cohort::default(), None);
            }
            self.first = Some(self.first.unwrap_or(sample.start).min(sample.start));
            self.later.add(timing);
        } else if (self.since..self.began).contains(&sample.start) {
            self.earlier.add(timing);
        }
    }

    /// What it has found, once that is clear. `tolerated` is the share of failures that is no trouble.
    pub fn compare(
        &mut self,
        bound: usize,
        log: &Log,
        estimates: &Estimates,
        limit: Requests,
        tolerated: f64,
        now: Seconds,
    ) -> Option<Comparison> {
        let first = self.first?;
        let (span, usual) = (now - first, log.usual());
        let outcomes = Level::of(&self.later.timings, limit, usual).outcomes;
        let mut timings = match outcomes.mostly_expired() {
            true => self.later.timings.clone(),
            false => self.later.representative(span, bound, estimates),
        };
        // Of the last to be let in, only the quick are back.
        timings.retain(|it| it.expired || now - it.sample.start > it.work.min(span / 3.0));
        let after = Level { outcomes, ..Level::of(&timings, limit, usual) };
        let was_failing = self.before.outcomes.fail_promptly(tolerated);
        let failing = self.before.outcomes.failing();
        let is_long = after.has_lasted(span) && timings.len() as f64 >= ROUND.0 / 2.0;
        let could_fail =
            !was_failing || outcomes.all * failing >= 3.0 * FAILURES || outcomes.all >= MEMORY.1;
        let is_stalled = outcomes.mostly_expired() && outcomes.all >= limit.0.min(ROUND.0) / 2.0;
        let is_timed = outcomes.all > 0.0
            && (after.is_precise() && timings.len() as f64 >= ROUND.0 || is_long)
            || outcomes.served == 0.0 && outcomes.all >= ROUND.0;
        if !(is_stalled || is_timed && could_fail) {
            return None;
        }

        // Requests from just before the cut have ended by now, and no chance has picked them.
        let earlier: Vec<_> =
            self.earlier.timings.iter().filter_map(|it| estimates.restate(it, bound)).collect();
        let mut alike = earlier.clone();
        alike.retain(|it| timings.iter().any(|after| after.series() == it.series()));
        let measured = Some(Level::of(&alike, self.before.load, usual))
            .filter(|_| alike.len() as f64 >= KNOWN);
        let Level { load, outcomes: earlier_outcomes, .. } = self.before;
        // While the excess drained the upstream was as busy as it gets, which may have been for longer.
        let since = log.reach(self.since);
        let busy = if first - since > (self.began - self.since) * 2.0
            && !earlier_outcomes.mostly_expired()
        {
            busy(log.ended_after(since).filter(|it| it.sample.end() <= first), first - since)
        } else {
            self.before.busy
        };
        let before =
            Level { load, busy, outcomes: earlier_outcomes, ..measured.unwrap_or(self.before) };
        let is_later = before.is_later_than(&after);
        let finding = if is_stalled {
            Finding::Congested
        } else if was_failing && !outcomes.fail_far_less_than(failing) {
            // Relieving an overload costs no successes.
            let succeeded = after.load * (outcomes.served / outcomes.all / after.ratio);
            let kept = outcomes.served > 0.0 && succeeded > busy * RETEST;
            if kept || is_later { Finding::Congested } else { Finding::NoEffect }
        } else if !after.is_slower_than_usual()
            && (was_failing
                || is_later
                || before.lateness.delay > TROUBLE && after.ratio < before.ratio * MOSTLY)
        {
            Finding::Relieved
        } else if is_later || was_failing {
            Finding::Congested
        } else if self.restarts < RESTARTS && after.is_later_than(&before) {
            // Other proxies are still filling the queue. Once they have cut too, it will fall.
            (self.since, self.began, self.first) = (first, now, None);
            self.earlier = std::mem::take(&mut self.later);
            self.restarts += 1;
            return None;
        } else {
            Finding::NoEffect
        };
        Some(Comparison {
            finding,
            before,
            after,
            is_sure: is_later && (before.is_slower_than_usual() || after.is_quicker_than_usual())
                || was_failing
                || is_stalled,
            timings,
            first,
            earlier,
        })
    }
}
