//! One bound on requests in flight: it watches, then it sets a limit, and only then may it refuse.

use super::backlog::Backlog;
use super::estimate::{Estimate, Prior};
use super::history::History;
use super::limit::Limit;
use super::members;
use super::model::Forecast;
use super::pause;
use super::tuning::*;
use crate::admit::gate::limits;
use crate::policy::Observation;
use crate::units::{Requests, Seconds, requests};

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
    pub backlog: Backlog,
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
            backlog: Backlog::default(),
        }
    }

    /// Carries on with what another leader published.
    pub fn resume(index: usize, old: &limits::Bound, now: Seconds) -> Self {
        let workers = Some((old.limit.0 / SPARE_IN_CALM, SPREAD.0));
        let mut bound = Self::new(index, Prior { since: now, doubt: 2.0 * DOUBT.1, workers }, now);
        bound.limit = Some(Limit::new(old.limit, old.refuses != 0, now));
        bound.backlog = Backlog::resume(old.refuses != 0, now);
        bound.estimate.vitals.latency = old.turn;
        bound
    }

    /// False once it has let its endpoints go.
    pub fn step(&mut self, history: &mut History, seen: &Observation) -> bool {
        let (now, waiting) = (seen.now, seen.waiting.get(self.index).copied().unwrap_or(0));
        let in_flight = history.load(self.index, |it| it.in_flight);
        let places = requests(in_flight - self.estimate.vitals.overdue);
        // Refusals are counted for all bounds together.
        let is_full = self.limit.as_ref().is_some_and(|limit| places > limit.in_force / 2.0);
        let has_refused = is_full && seen.seen.totals.counts.refused_by_bound > Requests::ZERO;
        self.backlog.observe(waiting, has_refused, seen.elapsed, now);
        let stays = now < self.due || self.review(history, seen);
        if let Some(limit) = &mut self.limit {
            limit.probe(places, &self.estimate.vitals, now);
        }
        stays
    }

    fn review(&mut self, history: &mut History, seen: &Observation) -> bool {
        let now = seen.now;
        self.refit(history, now);
        if self.has_only_paused(history, now) {
            members::release(self.index, Forecast::default(), now, history);
            return false;
        }
        self.decide(history, seen);
        // The more there is to read again, the less often, which bounds what the policy costs.
        self.due = now
            + (self.estimate.vitals.width / 2.0)
                .min(BURST)
                .max(JITTER * self.estimate.unfinished as f64);

        let lull = (self.estimate.vitals.latency * 3.0).max(YOUTH.0);
        self.limit.take_if(|_| now - self.backlog.last.max(self.suspected) > IDLE + lull);
        for series in history.series.values_mut().filter(|it| it.bound == Some(self.index)) {
            series.is_held = self.limit.is_some();
        }
        let is_futile = self.limit.as_ref().is_some_and(|limit| limit.is_futile);
        // Slow requests have yet to tell, however quick the others are.
        let watch = lull.max(self.estimate.vitals.long.min(SLOWEST) * 3.0);
        let stays = self.members > 0
            && !is_futile
            && (self.limit.is_some() || now - self.suspected < watch);
        if !stays {
            let believed = if is_futile { Forecast::default() } else { self.estimate.forecast() };
            members::release(self.index, believed, now - lull, history);
        }
        stays
    }

    fn has_only_paused(&self, history: &History, now: Seconds) -> bool {
        let explains = |began| {
            began > self.estimate.prior.since
                && (!self.backlog.is_binding(now) || self.backlog.since > began)
        };
        !self.backlog.refuses && pause::just_ended(self.index, history, now).is_some_and(explains)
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
            let works = self.limit.as_ref().map(Limit::is_working);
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
        // So is any limit, while most requests time out.
        let is_worth_a_try = estimate.prior.workers.is_some() && estimate.slices.len() >= SLICES.1;
        let needed = match vitals.latency < UNNOTICED / 2.0 {
            _ if is_worth_a_try || vitals.is_stalled() => SHOWN.1,
            true => CONVINCED.0,
            false => CONVINCED.1,
        };
        self.is_failing = failing > queueing.max(0.5) || vitals.is_stalled();
        let is_silent = vitals.silence > UNNOTICED + vitals.latency * 4.0;
        if !estimate.slices.is_empty() && (self.limit.is_some() || trouble >= needed) {
            let new = Limit::new(requests(estimate.load(|_| true)), false, now);
            let limit = self.limit.get_or_insert(new);
            limit.step(self.index, &mut self.estimate, &self.backlog, history, seen);
        }
        let is_shown = self.limit.as_ref().is_some_and(|limit| limit.is_shown);
        self.was_needed |= is_shown;
        self.backlog.decide(is_shown, is_silent, now);
    }

    /// If waiting `diverts` callers to other upstreams, a prompt refusal would draw them back.
    pub fn publish(&self, diverts: bool) -> Option<limits::Bound> {
        let (limit, turn) =
            (self.limit.as_ref()?.in_force, self.estimate.vitals.latency.max(JITTER));
        let in_time = (turn * (SHORT_WAIT.1 / limit.0)).within(SHORT_WAIT.0, LONG_WAIT.1);
        let in_time_for = (limit.0 * (in_time / turn)).max(LEAST_WAITING) as u32;
        let refuses = self.backlog.refuses;
        let (max_wait, max_waiting) = match (refuses, diverts) {
            (true, false) => (in_time, in_time_for.min(LONG_WAIT.0)),
            (true, true) => (LONG_WAIT.1, LONG_WAIT.0),
            (false, _) => ((LONG_WAIT.1 + turn * LONG_WAIT.2).min(SLOWEST), LONG_WAIT.0),
        };
        Some(limits::Bound { limit, turn, in_time, max_wait, max_waiting, refuses: refuses.into() })
    }
}
