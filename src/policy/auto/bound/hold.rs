//! Keeps a bound at the upstream's capacity between experiments, one round of measurement at a time.

use super::Bound;
use crate::policy::Observation;
use crate::policy::auto::estimate::Estimates;
use crate::policy::auto::level::{Level, Outcomes};
use crate::policy::auto::log::busy;
use crate::policy::auto::series::Series;
use crate::policy::auto::tuning::*;
use crate::units::Requests;

/// A limit that failures have set, and the share by which it next rises.
#[derive(Clone, Copy)]
pub struct Cap {
    pub limit: Requests,
    pub step: f64,
    /// What an experiment has shown to be free of failures.
    pub clean: Requests,
}

impl Bound {
    pub(super) fn hold(&mut self, estimates: &mut Estimates, tolerated: f64, seen: &Observation) {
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

        let has_room = level.load - level.busy < (wanted - level.busy) / 2.0;
        let is_capped = self.cap.is_some_and(|cap| cap.limit <= self.limit);
        self.roomy_rounds =
            if has_room && waited && !is_capped { self.roomy_rounds + 1 } else { 0 };
        let calm: Requests = estimates.holders(self.index).map(Series::load).sum();
        let head_start = match (is_clear, self.limit < calm) {
            (true, true) => HEAD_START.0,
            (true, false) => HEAD_START.1,
            (false, _) => HEAD_START.2,
        };
        let speed = if self.roomy_rounds > 0 { (self.roomy_rounds + head_start).max(0) } else { 0 };
        let boost = ACCELERATION.powi(speed).min(2.0);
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
            self.test(level, since, (level.busy * RETEST).max(self.limit / 2.0), now);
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
}
