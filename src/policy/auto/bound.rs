//! One bound on requests in flight: it watches, then it sets a limit, and only then may it refuse.

use super::estimate::{Estimate, Prior};
use super::history::History;
use super::members;
use super::trial::Trial;
use super::tuning::*;
use crate::admit::gate::limits;
use crate::policy::Observation;
use crate::units::{Requests, Seconds, requests};

/// Requests over the limit wait in the proxy.
#[derive(Clone)]
pub struct Limit {
    /// The best now, and of late while overload was shown. If it falls, something has taken the workers.
    best: Requests,
    lately: Requests,
    pub in_force: Requests,
    trial: Trial,
    /// Whether less in flight has been seen to help, and whether that still seems so.
    has_helped: bool,
    is_shown: bool,
}

pub struct Bound {
    index: usize,
    pub estimate: Estimate,
    pub limit: Option<Limit>,
    /// Whether overload has ever been shown.
    pub was_needed: bool,
    /// Whether failures set the limit, or timeouts do.
    pub is_failing: bool,
    /// When trouble last seemed possible.
    pub suspected: Seconds,
    due: Seconds,
    reviewed: Seconds,
    members: usize,
    /// When requests began to wait without a break, and when one last did.
    waiting: (Seconds, Seconds),
}

impl Bound {
    pub fn new(index: usize, prior: Prior, now: Seconds) -> Self {
        Self {
            index,
            estimate: Estimate::new(prior),
            limit: None,
            was_needed: false,
            is_failing: false,
            suspected: now,
            due: now,
            reviewed: Seconds::ZERO,
            members: 0,
            waiting: (Seconds::ZERO, Seconds::ZERO),
        }
    }

    /// Carries on with what another leader published.
    pub fn resume(index: usize, old: &limits::Bound, now: Seconds) -> Self {
        let workers = Some((old.limit.0 / SPARE_IN_CALM, SPREAD.0));
        let mut bound = Self::new(index, Prior { since: now, doubt: 2.0 * DOUBT.1, workers }, now);
        let (best, is_shown) = (old.limit, old.refuses != 0);
        bound.limit = Some(Limit {
            best,
            lately: best,
            in_force: best,
            trial: Trial::new(now, now),
            has_helped: is_shown,
            is_shown,
        });
        bound.waiting = (now - BURST * f64::from(is_shown), now);
        bound.estimate.vitals.latency = old.turn;
        bound
    }

    /// False once it has let its endpoints go.
    pub fn step(&mut self, history: &mut History, seen: &Observation) -> bool {
        let (now, refuses) = (seen.now, self.refuses(seen.now));
        let is_in_use = history.load(self.index, |it| it.in_flight) > 0.0;
        let has_refused =
            refuses && is_in_use && seen.seen.totals.counts.refused_by_bound > Requests::ZERO;
        if has_refused || seen.waiting.get(self.index).is_some_and(|waiting| *waiting > 0) {
            // Refusing keeps the queue short, so it is often empty though the overload goes on.
            let gap = if refuses { LONG_WAIT.1 } else { SHORT_WAIT.0 / 2.0 };
            self.waiting = (if now - self.waiting.1 > gap { now } else { self.waiting.0 }, now);
        }
        if now < self.due {
            return true;
        }
        self.refit(history, now);
        self.decide(history, seen);
        // The more there is to read again, the less often, which bounds what the policy costs.
        self.due =
            now + (self.estimate.vitals.width / 2.0).max(JITTER * self.estimate.unfinished as f64);

        let lull = (self.estimate.vitals.latency * 3.0).max(YOUTH.0);
        self.limit.take_if(|_| now - self.waiting.1.max(self.suspected) > IDLE + lull);
        for series in history.series.values_mut().filter(|it| it.bound == Some(self.index)) {
            series.is_held = self.limit.is_some();
        }
        let stays = self.members > 0 && (self.limit.is_some() || now - self.suspected < lull);
        if !stays {
            members::release(self.index, &self.estimate, now - lull, history);
        }
        stays
    }

    fn refit(&mut self, history: &mut History, now: Seconds) {
        let (index, estimate, is_watching) = (self.index, &mut self.estimate, self.limit.is_none());
        let fails =
            !estimate.reads_failures && history.members(index).any(|it| it.failing.level > 1.0);
        estimate.reads_failures |= fails;
        // New endpoints join by default, and larger bounds take members over.
        if fails || self.members != history.members(index).count() {
            estimate.regroup(SUSPECTED, is_watching, now);
        }
        estimate.step(history, index, now);
        let is_new = estimate.slices.len() < SLICES.1 / 2;
        let is_called_for =
            history.series.values().any(|it| it.bound.is_none() && it.alarm() > 1.0);
        if is_new || is_called_for || now - self.reviewed > estimate.vitals.width * 3.0 {
            self.reviewed = now;
            let works =
                self.limit.as_ref().map(|limit| limit.is_shown && limit.best > limit.lately * CUT);
            if let Some(share) = members::review(index, estimate, works, history) {
                estimate.regroup(share, is_watching, now);
                estimate.step(history, index, now);
            }
        }
        self.members = history.members(index).count();
    }

    fn decide(&mut self, history: &History, seen: &Observation) {
        let (estimate, now) = (&self.estimate, seen.now);
        let (vitals, (queueing, failing)) = (&estimate.vitals, estimate.trouble());
        let trouble = queueing.max(failing);
        if trouble > SUSPECTED {
            self.suspected = now;
        }
        // A target that is exceeded is worth a try, if watching for a while has not settled it.
        let is_worth_a_try = estimate.prior.workers.is_some() && estimate.slices.len() >= SLICES.1;
        let needed = match vitals.latency < UNNOTICED / 2.0 {
            _ if is_worth_a_try => SHOWN.1,
            true => CONVINCED.0,
            false => CONVINCED.1,
        };
        if estimate.slices.is_empty() || self.limit.is_none() && trouble < needed {
            return;
        }
        self.is_failing = failing > queueing.max(0.5) || vitals.is_stalled();
        let load = requests(estimate.load(|_| true));
        let new = Limit {
            best: load,
            lately: load,
            in_force: load,
            trial: Trial::new(Seconds::ZERO, now),
            has_helped: false,
            is_shown: false,
        };
        let mut limit = self.limit.take().unwrap_or(new);
        let calm = requests(history.load(self.index, |it| it.load()) * vitals.places);
        limit.best = estimate.best_limit(limit.best.max(calm));
        let weight = if limit.is_shown { (vitals.width / IDLE).min(1.0) } else { 1.0 };
        limit.lately += (limit.best - limit.lately) * weight;
        limit.in_force = estimate.with_checks(limit.best, seen.wall_clock);
        if !limit.has_helped {
            let gain = limit.trial.gain(self.index, estimate, limit.best, history);
            let waited = self.waiting.1 - self.waiting.0.max(limit.trial.began);
            limit.has_helped = gain > LIKELY;
            if gain < 1.0 && waited > TRIAL.0.max(vitals.latency * TRIAL.1) {
                self.estimate.rule_out(limit.trial.peak);
                limit.trial = Trial::new(now, now);
            }
        }
        let needed = if limit.is_shown { SHOWN.1 } else { SHOWN.0 };
        limit.is_shown = limit.has_helped && self.estimate.is_near_knee(limit.best) > needed;
        self.was_needed |= limit.is_shown;
        self.limit = Some(limit);
    }

    /// Overload has been shown, it is still there, and it has outlasted what waiting can absorb.
    pub fn refuses(&self, now: Seconds) -> bool {
        self.limit.as_ref().is_some_and(|limit| limit.is_shown)
            && self.waiting.1 - self.waiting.0 >= BURST
            && self.is_binding(now)
    }

    pub fn is_binding(&self, now: Seconds) -> bool {
        now - self.waiting.1 < LONG_WAIT.1
    }

    /// If waiting `diverts` callers to other upstreams, a prompt refusal would draw them back.
    pub fn publish(&self, diverts: bool, now: Seconds) -> Option<limits::Bound> {
        let (limit, turn) =
            (self.limit.as_ref()?.in_force, self.estimate.vitals.latency.max(JITTER));
        let in_time = (turn * (SHORT_WAIT.1 / limit.0)).within(SHORT_WAIT.0, LONG_WAIT.1);
        let in_time_for = (limit.0 * (in_time / turn)).max(LEAST_WAITING) as u32;
        let refuses = self.refuses(now);
        let (max_wait, max_waiting) = match (refuses, diverts) {
            (true, false) => (in_time, in_time_for.min(LONG_WAIT.0)),
            (true, true) => (LONG_WAIT.1, LONG_WAIT.0),
            (false, _) => (LONG_WAIT.1 + turn * LONG_WAIT.2, LONG_WAIT.0),
        };
        Some(limits::Bound { limit, turn, in_time, max_wait, max_waiting, refuses: refuses.into() })
    }
}
