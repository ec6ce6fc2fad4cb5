//! One bound on requests in flight, from the suspicion that sets it until it is lifted.
//!
//! ```text
//! limit = busy workers × (1 + slack / usual time)
//! ```
//!
//! That holds only while the usual times do. So every large cut is an [`Experiment`], which shows
//! whether there was a queue to cut.

use super::estimate::{Estimates, Series, SeriesId, Timing};
use super::experiment::{Backoff, Comparison, Experiment, Finding};
use super::level::{Level, Outcomes, by_series};
use super::log::{Cohort, Log, busy};
use super::tuning::*;
use crate::admit::gate::limits;
use crate::measure::samples::Span;
use crate::policy::Observation;
use crate::units::{Requests, Seconds, requests};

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

/// A limit that failures have set, and the share by which it next rises.
#[derive(Clone, Copy)]
struct Cap {
    limit: Requests,
    step: f64,
    /// What an experiment has shown to be free of failures.
    clean: Requests,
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

/// The times of one series, as if from an ordinary client.
fn times(timings: &[Timing], id: SeriesId) -> impl Iterator<Item = Seconds> {
    let own = timings.iter().filter(move |timing| timing.series() == id && timing.is_served());
    own.map(|timing| timing.sample.latency / timing.factor)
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
                    if self.free_the_spared(&earlier, estimates, now) {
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
            && busiest
                .is_some_and(|busy| after.is_slower_than_usual() && after.busy > busy * (CUT + 0.2))
        {
            finding = Finding::Congested;
        }
        trace!("{:.2} #{} {finding:?} {after}   <- {before}", now.0 - 1000.0, self.index);
        (self.level, self.roomy_rounds, self.phase) = (after, 0, Phase::Holding);
        (self.since_cap_moved, self.round, self.round_began) =
            (Outcomes::default(), Cohort::default(), now);
        (self.recent, self.reviewed) = (Cohort::default(), now);
        let was_failing = before.outcomes.fail_promptly(tolerated);
        let failures_stay = finding == Finding::NoEffect && was_failing;
        if failures_stay {
            estimates.members(self.index).for_each(|(_, series)| series.accept_failures());
        }
        let freed = self.free_the_spared(&earlier, estimates, now);
        if finding == Finding::NoEffect
            && !failures_stay
            && (freed || self.second_chance && busiest.is_none())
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
        let has_changed = after.lateness.stretch.abs() > 2.0 * PRECISION.0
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

    fn hold(&mut self, estimates: &mut Estimates, tolerated: f64, seen: &Observation) {
        let (now, began) = (seen.now, self.round_began);
        let span = now - began;
        let round = self.round.representative(span, self.index, estimates);
        let enough = if span > self.level.latency * PRECISION.1 + UNNOTICED {
            KNOWN
        } else if self.roomy_rounds > 0 {
            ROUND.0 / 2.0
        } else {
            ROUND.0
        };
        if (round.len() as f64) < enough || span < ROUND.1 {
            return;
        }
        let mut level = Level::of(&round, self.limit, self.log.usual());
        // Where a few requests take most of the time, the queue comes and goes with them. Only what
        // is plain needs no mean over several of those.
        let is_whole = span > (self.log.long() * 2.0).max(level.latency)
            && (level.is_usable() || level.has_lasted(span));
        let is_severe = level.lateness.delay - level.usual * (SURE * level.error) > UNNOTICED
            && span > level.latency / 2.0;
        let slack = level.full(level.load) / level.load - 1.0;
        let is_clear = level.ratio + LIKELY * level.error < 1.0 + slack / 2.0
            && (span > level.latency || self.roomy_rounds > 0);
        if !(is_whole || is_severe || is_clear && span > self.log.long() / 2.0) {
            return;
        }
        if is_whole && !is_severe {
            // The work that was done needs no model of the queue.
            let done = busy(self.round.timings.iter(), span).min(level.load);
            level.busy = (level.busy + level.busy.max(done)) / 2.0;
        }
        let (wanted, waited) = (level.full(level.busy), self.waiting.1 > began);
        self.level = level;
        self.review_members(estimates, now);
        trace!(
            "{:.2} #{}   hold {:.1} {level} m{} {}",
            now.0 - 1000.0,
            self.index,
            self.limit.0,
            estimates.members(self.index).count(),
            self.refuses(now)
        );

        let has_room = level.load - level.busy < (wanted - level.busy) / 2.0;
        let is_capped = self.cap.is_some_and(|cap| cap.limit <= self.limit);
        self.roomy_rounds =
            if has_room && waited && !is_capped { self.roomy_rounds + 1 } else { 0 };
        let boost =
            ACCELERATION.powi((self.roomy_rounds - if is_clear { 1 } else { 4 }).max(0)).min(2.0);
        // A difference that may be noise moves the limit only part of the way.
        let (difference, noise) =
            ((wanted / self.limit).ln().powi(2), (LIKELY * level.error / level.ratio).powi(2));
        let step = (wanted - self.limit) * (difference / (difference + noise)).max(1.0 / ROUND.0);
        let mut limit = match step > Requests::ZERO {
            true if waited => ((self.limit + step) * boost).min(self.limit * 2.0),
            false if wanted < level.load => self.limit + step,
            _ => self.limit,
        };
        let failing = self.follow_failures(&level, waited, tolerated);
        limit = self.cap.map_or(limit, |cap| limit.min(cap.limit)).max(LEAST_LIMIT);
        if level.is_slower_than_usual() && !has_room
            || self.cap.is_some_and(|cap| cap.step < SLACK.0)
        {
            self.full = now;
        }
        self.summit = self.summit.max(limit).min(level.load.max(limit) * 2.0);

        // Proxies that share an upstream must go below its knee together, or none would see it.
        let period = 2f64.powf(self.retest.pause.max(BACKOFF.0).0.log2().ceil());
        let due = (seen.wall_clock.0 / period).floor()
            != ((seen.wall_clock - (now - began)).0 / period).floor();
        let since = began - level.latency;
        if let Some(outcomes) = failing.filter(|_| self.cap.is_none_or(|cap| cap.limit < cap.clean))
        {
            let busy = level.busy * (1.0 - outcomes.failing());
            self.test(Level { outcomes, busy, ..level }, since, limit.max(self.limit / 2.0), now);
        } else if (limit < self.summit * CUT * CUT || !self.shown)
            && limit < self.limit
            && level.is_slower_than_usual()
        {
            self.test(level, since, limit.max(self.limit / 2.0), now);
            self.second_chance = self.shown && level.lateness.delay > TROUBLE;
        } else if due && waited && !has_room && now - self.retest.until > -self.retest.pause / 2.0 {
            self.test(level, since, (level.busy * (CUT + 0.15)).max(self.limit / 2.0), now);
            self.second_chance = false;
        } else {
            self.limit = limit;
        }
    }

    /// Moves the cap. Returns the outcomes since it last moved, if too many have failed.
    fn follow_failures(&mut self, level: &Level, waited: bool, tolerated: f64) -> Option<Outcomes> {
        let outcomes = self.since_cap_moved;
        let failing = outcomes.are_failing(if self.cap.is_some() {
            tolerated
        } else {
            tolerated.max(MANY_FAILURES)
        });
        if let Some(cap) = self.cap.as_mut().filter(|_| failing) {
            cap.limit =
                level.load.min(self.limit) * (1.0 - outcomes.failing() - 2.0 * CAP_STEP).max(0.5);
            cap.step = CAP_STEP;
        } else if !failing
            && (outcomes.all < 4.0 * ROUND.0
                || outcomes.failing() > tolerated && outcomes.all < MEMORY.1)
        {
            return None;
        } else if let Some(cap) = self.cap.filter(|_| waited) {
            let raised =
                Cap { limit: cap.limit * (1.0 + cap.step), step: cap.step * ACCELERATION, ..cap };
            self.cap = Some(raised).filter(|cap| cap.limit < self.limit * 2.0);
        }
        self.since_cap_moved = Outcomes::default();
        failing.then_some(outcomes)
    }

    /// Ends the round: corrects usual times that were too long, frees the unaffected, and covers further suspects.
    fn review_members(&mut self, estimates: &mut Estimates, now: Seconds) {
        let since = std::mem::replace(&mut self.round_began, now);
        std::mem::take(&mut self.round)
            .timings
            .into_iter()
            .for_each(|timing| self.recent.add(timing));
        if now - self.reviewed < UNNOTICED.max(self.level.latency * 2.0)
            || (self.recent.timings.len() as f64) < 4.0 * ROUND.0
        {
            return;
        }
        let span = now - std::mem::replace(&mut self.reviewed, now);
        let recent = std::mem::take(&mut self.recent).representative(span, self.index, estimates);
        for (id, level) in by_series(&recent) {
            let quicker = level.is_quicker_than_usual()
                && level.ratio < CUT + 0.1
                && level.stretch_error < 2.0 * PRECISION.0;
            if let Some(series) = estimates.series.get_mut(&id).filter(|_| quicker) {
                series.relearn(times(&recent, id), 1.0 + level.lateness.stretch, ROUND.0);
                self.log = self.log.under(self.index, estimates);
            }
        }
        if self.level.is_slower_than_usual() {
            self.free_the_spared(&recent, estimates, now);
        }
        if self.level.is_slower_than_usual() && self.level.lateness.delay > TROUBLE {
            estimates.enlist(self.index, self.level.lateness, since);
        }
    }

    /// Lets the endpoints pass freely that were far less late than others. Says whether they took up room.
    fn free_the_spared(
        &mut self,
        timings: &[Timing],
        estimates: &mut Estimates,
        now: Seconds,
    ) -> bool {
        let levels = by_series(timings);
        let surely = levels.iter().map(|(_, level)| level.lateness_give_or_take(-LIKELY));
        let Some(worst) = surely
            .filter(|it| it.delay > JITTER * 2.0)
            .max_by(|a, b| a.stretch.total_cmp(&b.stretch))
        else {
            return false;
        };
        let mut freed = Requests::ZERO;
        for (id, level) in levels {
            let late = level.lateness_give_or_take(SURE).delay;
            let is_spared = |series: &&mut Series| worst.spares(series, late);
            if let Some(series) = estimates
                .series
                .get_mut(&id)
                .filter(|it| it.bound == Some(self.index))
                .filter(is_spared)
            {
                trace!(
                    "{:.2} free {:?} {level} vs {:.3} {:.1}",
                    now.0 - 1000.0,
                    id,
                    worst.delay.0,
                    worst.stretch
                );
                (series.bound, series.cleared) = (None, true);
                freed += if id.1 == Span::Answer && level.outcomes.all == 0.0 {
                    Requests::ZERO
                } else {
                    series.in_flight
                };
                self.log = self.log.under(self.index, estimates);
            }
        }
        let took_room = freed > self.limit / 4.0;
        if took_room {
            let left = estimates.in_flight(self.index);
            self.limit = (self.limit - freed).max(left.min(self.limit)).max(LEAST_LIMIT);
        }
        took_room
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
