//! One bound on requests in flight, from the suspicion that sets it until it is lifted.
//!
//! ```text
//! limit = busy workers × (1 + slack / usual time)
//! ```
//!
//! That holds only while the usual times do. So every large cut is an [`Experiment`], which shows
//! whether there was a queue to cut.

use super::estimate::{Estimates, SeriesId, Timing};
use super::experiment::{Backoff, Experiment, Finding};
use super::level::{Level, Tally};
use super::tuning::*;
use crate::admit::gate::limits;
use crate::policy::Observation;
use crate::units::{Requests, Seconds};
use hashbrown::HashMap;

enum Phase {
    Testing(Box<Experiment>),
    Holding,
}

/// Why a bound is lifted.
pub enum Lifted {
    Unused,
    /// An experiment of this length showed that it does not help.
    NoEffect(Seconds),
}

/// A limit that failures have set, and the share by which it next rises.
#[derive(Clone, Copy)]
struct Cap {
    limit: Requests,
    step: f64,
}

pub struct Bound {
    index: usize,
    pub limit: Requests,
    phase: Phase,
    /// Whether less in flight has been seen to help.
    shown: bool,
    pub level: Level,
    /// The level that the last experiment set out to improve on.
    pub worst: Level,
    /// The level that the current run of cuts began from.
    summit: Option<Level>,
    round: Tally,
    round_began: Seconds,
    /// What each member has taken since its usual time was last checked.
    members: HashMap<SeriesId, Tally>,
    /// Rounds in a row with no queue in the upstream, and one in the proxy.
    roomy_rounds: i32,
    cap: Option<Cap>,
    since_cap_moved: Tally,
    retest: Backoff,
    /// When requests began to wait without a break, and when one last did.
    waiting: (Seconds, Seconds),
    /// When the upstream last showed that it has no more room.
    full: Seconds,
}

impl Bound {
    pub fn holding(index: usize, limit: Requests, level: Level, now: Seconds) -> Self {
        Self {
            index,
            limit,
            phase: Phase::Holding,
            shown: false,
            level,
            worst: level,
            summit: None,
            round: Tally::default(),
            round_began: now,
            members: HashMap::new(),
            roomy_rounds: 0,
            cap: None,
            since_cap_moved: Tally::default(),
            retest: Backoff::default(),
            waiting: (now, now),
            full: now,
        }
    }

    /// Carries on with what another leader published.
    pub fn resume(index: usize, old: &limits::Bound, now: Seconds) -> Self {
        let mut bound =
            Self::holding(index, old.limit, Level { latency: old.turn, ..Level::default() }, now);
        if old.refuses != 0 {
            (bound.shown, bound.waiting.0) = (true, now - LONG_WAIT.1);
        }
        bound
    }

    /// Lowers the limit to at most `wanted`, to see whether that improves on `before`.
    pub fn test(&mut self, before: Level, wanted: Requests, now: Seconds) {
        self.limit = wanted.min(before.load * CUT).max(LEAST_LIMIT);
        self.worst = before;
        self.phase = Phase::Testing(Box::new(Experiment::new(before, now)));
        self.members.clear();
    }

    pub fn observe(&mut self, timing: &Timing) {
        let (tally, weight) = match &mut self.phase {
            Phase::Testing(experiment) => {
                let weight = experiment.weight(timing, self.limit);
                (&mut experiment.tally, weight)
            }
            Phase::Holding => {
                self.since_cap_moved.add(timing, 1.0);
                (&mut self.round, 1.0)
            }
        };
        if weight > 0.0 {
            tally.add(timing, weight);
            self.members.entry(timing.series()).or_default().add(timing, weight);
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
        if now - self.waiting.1 > IDLE + self.level.latency * 2.0 {
            return Err(Lifted::Unused);
        }
        match &self.phase {
            Phase::Testing(experiment) => match experiment.finding(self.limit, tolerated, now) {
                Some((finding, after)) => self.conclude(finding, after, estimates, tolerated, now),
                None => Ok(()),
            },
            Phase::Holding => {
                self.hold(estimates, tolerated, seen);
                Ok(())
            }
        }
    }

    fn conclude(
        &mut self,
        finding: Finding,
        after: Level,
        estimates: &mut Estimates,
        tolerated: f64,
        now: Seconds,
    ) -> Result<(), Lifted> {
        let Phase::Testing(experiment) = std::mem::replace(&mut self.phase, Phase::Holding) else {
            return Ok(());
        };
        let (before, tally, length) = (experiment.before, experiment.tally, now - experiment.began);
        trace!(
            "{:.2} #{} {finding:?} n {:.0} {after}   <- {before}",
            now.0 - 1000.0,
            self.index,
            tally.outcomes
        );
        (self.level, self.summit, self.roomy_rounds, self.full) = (after, None, 0, now);
        (self.round, self.since_cap_moved, self.round_began) =
            (Tally::default(), Tally::default(), now);
        let failures_stay = after.failing > tolerated && finding == Finding::NoEffect;
        if failures_stay {
            estimates.members(self.index).for_each(|(_, series)| series.accept_failures());
            self.cap = None;
        }
        match finding {
            Finding::NoEffect if !self.shown => return Err(Lifted::NoEffect(length)),
            Finding::NoEffect if failures_stay => self.limit = before.load,
            Finding::Congested => {
                self.shown = true;
                let wanted =
                    if tally.served > 0.0 { after.full(after.busy) } else { Requests::ZERO };
                let least = if tally.expired > tally.served {
                    Requests::new(1.0).min(self.limit)
                } else {
                    LEAST_LIMIT
                };
                if wanted < self.limit * CUT || after.failing > tolerated {
                    self.test(after, wanted.max(self.limit / 2.0), now);
                    self.limit = self.limit.max(least);
                }
            }
            Finding::Relieved
                if after.is_quicker_than_usual() && before.ratio > after.ratio + after.error =>
            {
                // What was taken for the usual time had a queue in it, and may still have.
                self.shown = true;
                self.relearn(estimates, after.ratio);
                self.retest = Backoff::default();
                let level = Level {
                    ratio: 1.0,
                    busy: after.load,
                    usual: after.usual * after.ratio,
                    ..after
                };
                self.test(level, after.load, now);
            }
            Finding::Relieved | Finding::Slower | Finding::NoEffect => {
                let was_late = before.is_slower_than_usual() || before.failing > tolerated;
                if !was_late && !self.shown {
                    return Err(Lifted::NoEffect(length));
                }
                self.shown = true;
                let factor = if finding == Finding::Relieved { 1.0 } else { after.ratio };
                if finding != Finding::Relieved {
                    self.relearn(estimates, factor);
                    self.retest = Backoff::default();
                }
                self.retest.lengthen(length, now);
                let busy = (before.busy * factor).max(after.load / after.ratio * factor);
                self.limit = Level { usual: after.usual * factor, ..after }.full(busy);
                if before.failing > tolerated && !before.is_slower_than_usual() {
                    self.cap = Some(Cap { limit: busy, step: CAP_STEP });
                    self.limit = busy;
                }
            }
        }
        Ok(())
    }

    /// Takes the members' times in the last experiment as usual. One with few leans on the `common` factor.
    fn relearn(&mut self, estimates: &mut Estimates, common: f64) {
        for (id, series) in estimates.members(self.index) {
            let own = self.members.get(id).copied().unwrap_or_default();
            let share = own.timed() / (own.timed() + KNOWN);
            series.rescale(common + share * (own.level(self.limit).ratio - common));
        }
        self.members.clear();
    }

    fn hold(&mut self, estimates: &mut Estimates, tolerated: f64, seen: &Observation) {
        let (now, span) = (seen.now, seen.now - self.round_began);
        let level = self.round.level(self.limit);
        let enough = if span > level.latency * PRECISION.1 + UNNOTICED { KNOWN } else { ROUND.0 };
        if self.round.outcomes < enough || span < ROUND.1.max(level.latency) {
            return;
        }
        let (waited, began) = (self.waiting.1 > self.round_began, self.round_began);
        (self.round, self.round_began, self.level) = (Tally::default(), now, level);
        self.review_members(estimates, began);
        trace!(
            "{:.2} #{}   hold {:.1} {level} m{} {}",
            now.0 - 1000.0,
            self.index,
            self.limit.0,
            estimates.members(self.index).count(),
            self.refuses(now)
        );

        let wanted = level.full(level.busy);
        let has_room = level.load - level.busy < (wanted - level.busy) / 2.0;
        self.roomy_rounds = if has_room && waited { self.roomy_rounds + 1 } else { 0 };
        let wanted = wanted * ACCELERATION.powi((self.roomy_rounds - 2).max(0)).min(2.0);
        // A difference that may be noise moves the limit only part of the way.
        let (difference, noise) =
            ((wanted / self.limit).ln().powi(2), (LIKELY * level.error / level.ratio).powi(2));
        let step = (wanted - self.limit) * (difference / (difference + noise)).max(1.0 / ROUND.0);
        let mut limit = match step > Requests::ZERO {
            true if waited => self.limit + step,
            false if wanted < level.load => self.limit + step,
            _ => self.limit,
        };
        let failing = self.follow_failures(&level, waited, tolerated);
        limit = self.cap.map_or(limit, |cap| limit.min(cap.limit)).max(LEAST_LIMIT);
        if !has_room || self.cap.is_some_and(|cap| cap.step < SLACK.0) {
            self.full = now;
        }

        let level = Level { failing, busy: level.busy * (1.0 - failing), ..level };
        let worsened = |summit: &Level| level.ratio > summit.ratio || failing > summit.failing;
        let summit =
            self.summit.filter(|summit| limit < summit.load && !worsened(summit)).unwrap_or(level);
        self.summit = Some(summit);
        // Proxies that share an upstream must go below its knee together, or none would see it.
        let period = 2f64.powf(self.retest.pause.max(BACKOFF.0).0.log2().ceil());
        let due =
            (seen.wall_clock.0 / period).floor() != ((seen.wall_clock - span).0 / period).floor();
        if limit < summit.load * CUT && limit < self.limit {
            self.test(summit, limit.max(self.limit / 2.0), now);
        } else if due && waited && !has_room && now - self.retest.until > -self.retest.pause / 2.0 {
            self.test(level, level.busy * (CUT + 0.15), now);
        } else {
            self.limit = limit;
        }
    }

    /// Moves the cap. Returns the share of requests that fail, if that is trouble.
    fn follow_failures(&mut self, level: &Level, waited: bool, tolerated: f64) -> f64 {
        let tally = self.since_cap_moved;
        let failing =
            if tally.is_failing(tolerated) { tally.failures / tally.outcomes } else { 0.0 };
        if failing > 0.0 {
            let limit = level.load.min(self.limit) * (1.0 - failing - 2.0 * CAP_STEP).max(0.5);
            self.cap = Some(Cap { limit, step: CAP_STEP });
        } else if tally.outcomes < 4.0 * ROUND.0
            || tally.failures > tolerated * tally.outcomes && tally.outcomes < MEMORY.1
        {
            return 0.0;
        } else if let Some(Cap { limit, step }) = self.cap.filter(|_| waited) {
            let raised = Cap { limit: limit * (1.0 + step), step: step * ACCELERATION };
            self.cap = Some(raised).filter(|cap| cap.limit < self.limit * 2.0);
        }
        self.since_cap_moved = Tally::default();
        failing
    }

    /// Corrects usual times that were too long, frees the unaffected, and covers further suspects.
    fn review_members(&mut self, estimates: &mut Estimates, since: Seconds) {
        let lateness = self.level.lateness;
        let is_late = self.level.is_slower_than_usual();
        for (id, series) in estimates.members(self.index) {
            let Some(own) = self.members.get_mut(id) else {
                continue;
            };
            let level = own.level(self.limit);
            if level.is_quicker_than_usual() {
                series.rescale(level.ratio);
            }
            if level.is_quicker_than_usual() || own.timed() >= 4.0 * ROUND.0 {
                *own = Tally::default();
            }
            if is_late
                && lateness.delay > JITTER * 2.0
                && series.seen >= since
                && series.is_spared(lateness)
            {
                (series.bound, series.cleared) = (None, true);
            }
        }
        if is_late && lateness.delay > TROUBLE {
            estimates.enlist(self.index, lateness, since);
        }
    }

    /// Overload has been shown, it is still there, and it has outlasted what waiting can absorb.
    pub fn refuses(&self, now: Seconds) -> bool {
        let is_full = now - self.full < LONG_WAIT.1 / 2.0 + self.level.latency * PRECISION.1
            || matches!(self.phase, Phase::Testing(_));
        self.shown
            && is_full
            && self.waiting.1 - self.waiting.0 >= LONG_WAIT.1 * 0.75
            && self.is_binding(now)
    }

    pub fn is_binding(&self, now: Seconds) -> bool {
        now - self.waiting.1 < LONG_WAIT.1
    }

    pub fn is_failing(&self) -> bool {
        self.cap.is_some_and(|cap| cap.limit <= self.limit) || self.level.failing > 0.5
    }

    pub fn publish(&self, now: Seconds) -> limits::Bound {
        let (limit, turn) = (self.limit, self.level.latency.max(self.level.usual).max(JITTER));
        let long_wait = LONG_WAIT.1 + turn * 2.0;
        if !self.refuses(now) {
            return limits::Bound {
                limit,
                turn,
                max_wait: long_wait,
                max_waiting: LONG_WAIT.0,
                refuses: 0,
            };
        }
        let max_wait = (turn * (SHORT_WAIT.1 / limit.0)).within(SHORT_WAIT.0, LONG_WAIT.1);
        let max_waiting =
            (limit.0 * (max_wait / turn)).max(LEAST_WAITING).min(LONG_WAIT.0.into()) as u32;
        limits::Bound { limit, turn, max_wait, max_waiting, refuses: 1 }
    }
}
