//! One bound on requests in flight, from the suspicion that sets it until it is lifted.
//!
//! ```text
//! limit = busy workers × (1 + slack / usual time)
//! ```
//!
//! That holds only while the usual times do. So every large cut is an [`Experiment`], which shows
//! whether there was a queue to cut.

mod hold;
mod members;

use super::estimate::{Estimates, Timing};
use super::experiment::{Backoff, Comparison, Experiment, Finding};
use super::level::{Level, Outcomes};
use super::log::{Cohort, Log};
use super::tuning::*;
use crate::admit::gate::limits;
use crate::policy::Observation;
use crate::units::{Requests, Seconds, requests};
use hold::Cap;
use members::times;

enum Phase {
    /// With the most busy workers that the current run of cuts has seen, if one has helped.
    Testing(Box<Experiment>, Option<Requests>),
    Holding,
    /// It did not help. What waits is let in by degrees, as all at once would make a queue.
    Releasing,
}

/// Why a bound is lifted.
pub enum Lifted {
    Unused,
    NoEffect,
}

pub struct Bound {
    index: usize,
    pub limit: Requests,
    phase: Phase,
    pub began: Seconds,
    log: Log,
    round: Cohort,
    /// The rounds since the members were last reviewed.
    recent: Cohort,
    /// Whether less in flight has been seen to help.
    shown: bool,
    /// Whether the next cut that shows nothing is followed by another, as the signs were strong.
    pub second_chance: bool,
    /// Whether the last experiment found lateness that its cut did not change.
    missed: bool,
    /// The requests that waited a moment ago, and when that was.
    backlog: (u32, Seconds),
    pub level: Level,
    /// The level that the last experiment set out to improve on.
    pub worst: Level,
    /// The load that the current run of small cuts began from.
    summit: Requests,
    round_began: Seconds,
    reviewed: Seconds,
    /// Rounds in a row with no queue in the upstream, and one in the proxy.
    roomy_rounds: i32,
    cap: Option<Cap>,
    since_cap_moved: Outcomes,
    retest: Backoff,
    /// When requests began to wait without a break, and when one last did.
    waiting: (Seconds, Seconds),
    /// When the upstream last showed that it has no more room.
    full: Seconds,
}

impl Bound {
    pub fn holding(index: usize, limit: Requests, level: Level, log: Log, now: Seconds) -> Self {
        Self {
            index,
            limit,
            phase: Phase::Holding,
            began: now,
            log,
            round: Cohort::default(),
            recent: Cohort::default(),
            shown: false,
            second_chance: false,
            missed: false,
            backlog: (0, now),
            level,
            worst: level,
            summit: limit,
            round_began: now,
            reviewed: now,
            roomy_rounds: 0,
            cap: None,
            since_cap_moved: Outcomes::default(),
            retest: Backoff { pause: IDLE, until: now + IDLE },
            waiting: (now, now),
            full: Seconds::ZERO,
        }
    }

    /// Carries on with what another leader published.
    pub fn resume(index: usize, old: &limits::Bound, now: Seconds) -> Self {
        let level = Level { latency: old.turn, ..Level::default() };
        let mut bound = Self::holding(index, old.limit, level, Log::default(), now);
        if old.refuses != 0 {
            (bound.shown, bound.waiting.0, bound.full) = (true, now - LONG_WAIT.1, now);
        }
        bound
    }

    /// Lowers the limit to at most `wanted`, to see whether that improves on the level `before`.
    pub fn test(&mut self, before: Level, since: Seconds, wanted: Requests, now: Seconds) {
        // Where nothing comes back, each request is a probe, and they must not be far apart.
        let least = if before.outcomes.mostly_expired() { requests(1.0) } else { LEAST_LIMIT };
        self.limit = wanted.min(before.load * CUT).max(least);
        (self.worst, self.since_cap_moved) = (before, Outcomes::default());
        self.phase = Phase::Testing(Box::new(Experiment::new(before, since, &self.log, now)), None);
    }

    pub fn observe(&mut self, timing: Timing) {
        self.since_cap_moved.add(&timing);
        self.log.add(timing);
        match &mut self.phase {
            Phase::Testing(experiment, _) => experiment.observe(timing, self.limit),
            Phase::Holding | Phase::Releasing => self.round.add(timing),
        }
    }

    pub fn step(
        &mut self,
        estimates: &mut Estimates,
        tolerated: f64,
        seen: &Observation,
    ) -> Result<(), Lifted> {
        let now = seen.now;
        let refused =
            seen.seen.totals.counts.refused_by_bound > Requests::ZERO && self.refuses(now);
        if refused || seen.waiting.get(self.index).is_some_and(|waiting| *waiting > 0) {
            // Refusing keeps the queue short, so it is often empty though the overload goes on.
            let gap = if self.refuses(now) { LONG_WAIT.1 } else { SHORT_WAIT.0 / 2.0 };
            self.waiting = (if now - self.waiting.1 > gap { now } else { self.waiting.0 }, now);
        }
        if now - self.backlog.1 > UNNOTICED {
            // A burst drains. A backlog that is long already, and still grows, plainly will not.
            let waiting = seen.waiting.get(self.index).copied().unwrap_or(0);
            let drain =
                self.level.latency.max(self.level.usual) * (f64::from(waiting) / self.limit.0);
            if waiting > self.backlog.0
                && drain > UNNOTICED * 2.0
                && now - self.waiting.0 > UNNOTICED * 2.0
                && self.shown
            {
                self.waiting.0 = self.waiting.0.min(now - LONG_WAIT.1);
            }
            self.backlog = (waiting, now);
        }
        if now - self.waiting.1 > IDLE + self.level.latency * 2.0 {
            return Err(Lifted::Unused);
        }
        match &mut self.phase {
            Phase::Testing(experiment, busiest) => {
                let (began, busiest) = (experiment.began, *busiest);
                // Where requests time out, letting in those that have waited long would only add to them.
                let outcomes = self.since_cap_moved;
                if outcomes.expired > FAILURES.max(outcomes.all * MANY_FAILURES * 3.0)
                    && now - began > LONG_WAIT.1
                {
                    (self.shown, self.full) = (true, now);
                }
                if let Some(comparison) =
                    experiment.compare(self.index, &self.log, estimates, self.limit, tolerated, now)
                {
                    self.conclude(comparison, began, busiest, estimates, tolerated, now);
                } else if now - self.reviewed > UNNOTICED {
                    // The innocent must not wait for a slow experiment, nor keep it from starting.
                    let (before, earlier) = (experiment.before, experiment.earlier.timings.clone());
                    self.reviewed = now;
                    if self.free_the_spared(&earlier, estimates) {
                        let (load, busy) =
                            (estimates.in_flight(self.index), self.log.busy(began, now));
                        self.test(
                            Level { load, busy, ..before },
                            began - before.latency,
                            load / 2.0,
                            now,
                        );
                    }
                }
            }
            Phase::Holding => self.hold(estimates, tolerated, seen),
            Phase::Releasing if self.waiting.1 < now => return Err(Lifted::NoEffect),
            Phase::Releasing => {
                self.limit =
                    self.limit * (1.0 + seen.elapsed / (self.level.latency * 2.0).max(ROUND.1))
            }
        }
        Ok(())
    }

    fn conclude(
        &mut self,
        comparison: Comparison,
        began: Seconds,
        busiest: Option<Requests>,
        estimates: &mut Estimates,
        tolerated: f64,
        now: Seconds,
    ) {
        let Comparison { mut finding, before, after, is_sure, timings, first, earlier } =
            comparison;
        // Past the knee throughput falls. If it has not, noise has hidden the fall in latency.
        if finding == Finding::NoEffect
            && busiest.is_some_and(|busy| after.is_slower_than_usual() && after.busy > busy * KEPT)
        {
            finding = Finding::Congested;
        }
        (self.level, self.roomy_rounds, self.phase) = (after, 0, Phase::Holding);
        (self.since_cap_moved, self.round, self.round_began) =
            (Outcomes::default(), Cohort::default(), now);
        (self.recent, self.reviewed) = (Cohort::default(), now);
        let was_failing = before.outcomes.fail_promptly(tolerated);
        let failures_stay = finding == Finding::NoEffect && was_failing;
        if failures_stay {
            for (id, series) in estimates.members(self.index) {
                let own =
                    self.log.ended_after(began).filter(|it| it.series() == *id && !it.cancelled);
                let failures = own.clone().filter(|it| it.failure > 0.0).count();
                series.accept_failures(failures as f64, own.count() as f64);
            }
        }
        let freed = self.free_the_spared(&earlier, estimates);
        if finding == Finding::NoEffect
            && !failures_stay
            && (freed
                || self.second_chance && busiest.is_none() && after.lateness.stretch > NOTABLE)
        {
            // The cut may have missed the cause, or other proxies may have taken up the room.
            self.second_chance &= freed;
            estimates.enlist(self.index, after.lateness, began);
            let (load, busy) = (self.limit, self.log.busy(began, now));
            return self.test(Level { load, busy, ..after }, first, self.limit / 2.0, now);
        }
        let before =
            if freed { Level { busy: self.log.busy(began, now), ..before } } else { before };
        if failures_stay || finding == Finding::NoEffect && !self.shown {
            (self.limit, self.phase, self.shown) =
                (before.load.max(self.limit), Phase::Releasing, false);
            return;
        }
        // Latency that creeps up by itself looks like a queue that returns, until cuts keep missing it.
        let has_missed =
            finding == Finding::NoEffect && busiest.is_none() && after.is_slower_than_usual();
        self.shown = is_sure || self.shown && !(has_missed && self.missed);
        self.missed = has_missed;
        let busy = busiest.unwrap_or(before.busy).max(after.busy);
        if finding == Finding::Congested {
            self.full = now;
            self.summit = self.limit;
            let stalled = after.outcomes.mostly_expired();
            if stalled {
                // No cut can work while the cause passes freely.
                estimates.enlist(self.index, after.lateness, began);
            }
            let wanted = if stalled { Requests::ZERO } else { after.full(after.busy) };
            if wanted < self.limit * CUT || after.outcomes.are_failing(tolerated) {
                // With little delay left, or less throughput, the knee may be near or already past.
                let is_gentle =
                    stalled || after.busy < busy * CUT || after.lateness.delay < TROUBLE;
                let least = if is_gentle { CUT } else { CUT / 2.0 };
                self.test(after, first, wanted.max(self.limit * least), now);
                self.descend_from(busy);
            }
            return;
        }

        // There is no queue now, so these times are the usual ones.
        let has_changed = after.lateness.stretch.abs() > NOTABLE
            || after.is_slower_than_usual()
            || after.is_quicker_than_usual();
        let stretch = 1.0 + after.lateness.stretch;
        for (id, series) in estimates.members(self.index) {
            match has_changed {
                true => series.relearn(times(&timings, *id), stretch, ROUND.0 / 2.0),
                false => series.relearn(times(&timings, *id), 1.0, ROUND.0 * 4.0),
            }
        }
        self.log = self.log.under(self.index, estimates);
        let factor = self.log.usual() / after.usual;
        let unloaded = Level { ratio: 1.0, busy: after.load, usual: self.log.usual(), ..after };
        if has_changed {
            self.retest = Backoff::default();
        }
        self.retest.lengthen(now - began, now);
        let busy = (busy * factor).max(after.load);
        if after.is_quicker_than_usual()
            && before.is_later_than(&after)
            && after.load > requests(KNOWN)
        {
            // What was taken for the usual time had a queue in it, and may still have.
            self.test(unloaded, first, after.load, now);
            return self.descend_from(after.load);
        }
        self.limit = unloaded.full(busy);
        if was_failing && !before.is_slower_than_usual() {
            self.cap = Some(Cap { limit: busy, step: CAP_STEP, clean: after.load });
            self.limit = busy;
        }
        self.summit = self.limit;
    }

    fn descend_from(&mut self, busy: Requests) {
        if let Phase::Testing(_, busiest) = &mut self.phase {
            *busiest = Some(busy);
        }
    }

    /// Overload has been shown, it is still there, and it has outlasted what waiting can absorb.
    pub fn refuses(&self, now: Seconds) -> bool {
        let is_full = now - self.full < LONG_WAIT.1 / 2.0 + self.level.latency * PRECISION.1
            || matches!(&self.phase, Phase::Testing(experiment, _) if experiment.began - self.full < LONG_WAIT.1);
        self.shown
            && is_full
            && self.roomy_rounds < 3
            && self.waiting.1 - self.waiting.0 >= LONG_WAIT.1 * 0.75
            && self.is_binding(now)
    }

    pub fn is_binding(&self, now: Seconds) -> bool {
        now - self.waiting.1 < LONG_WAIT.1
    }

    pub fn is_failing(&self) -> bool {
        self.cap.is_some_and(|cap| cap.limit <= self.limit) || self.level.outcomes.failing() > 0.5
    }

    pub fn publish(&self, now: Seconds) -> limits::Bound {
        let (limit, turn) = (self.limit, self.level.latency.max(self.level.usual).max(JITTER));
        let long_wait = LONG_WAIT.1 + turn * PRECISION.1;
        let in_time = (turn * (SHORT_WAIT.1 / limit.0)).within(SHORT_WAIT.0, LONG_WAIT.1);
        if !self.refuses(now) {
            return limits::Bound {
                limit,
                turn,
                in_time,
                max_wait: long_wait,
                max_waiting: LONG_WAIT.0,
                refuses: 0,
            };
        }
        let max_waiting =
            (limit.0 * (in_time / turn)).max(LEAST_WAITING).min(LONG_WAIT.0.into()) as u32;
        limits::Bound { limit, turn, in_time, max_wait: in_time, max_waiting, refuses: 1 }
    }
}
