//! A limit on requests in flight, and whether it has been shown to be needed.

use super::backlog::Backlog;
use super::estimate::Estimate;
use super::history::History;
use super::trial::Trial;
use super::tuning::*;
use super::vitals::Vitals;
use crate::policy::Observation;
use crate::units::{Requests, Seconds, requests};

/// Requests over it wait in the proxy.
pub struct Limit {
    /// The best now, and of late while overload was shown. If it falls, something has taken the workers.
    best: Requests,
    lately: Requests,
    /// The best, or what a check makes of it.
    checked: Requests,
    pub in_force: Requests,
    probed: Seconds,
    trial: Trial,
    /// Whether less in flight has been seen to help, and whether that still seems so.
    has_helped: bool,
    pub is_shown: bool,
    /// It helped once, but has halved since then to no purpose.
    pub is_futile: bool,
}

impl Limit {
    pub fn new(best: Requests, is_shown: bool, now: Seconds) -> Self {
        let trial = Trial::new(Seconds::ZERO, now);
        Self {
            best,
            lately: best,
            checked: best,
            in_force: best,
            probed: now,
            trial,
            has_helped: is_shown,
            is_shown,
            is_futile: false,
        }
    }

    /// Whether it holds an overload, at a steady level.
    pub fn is_working(&self) -> bool {
        self.is_shown && self.best > self.lately * CUT
    }

    /// While slow requests drain after a cut, none is let in and nothing would show the cut to be a
    /// mistake, or a stall to have ended. So there is a place now and then.
    pub fn probe(&mut self, in_flight: Requests, vitals: &Vitals, now: Seconds) {
        if (!self.is_shown || vitals.is_stalled())
            && in_flight > self.checked * 2.0 + requests(1.0)
            && now - vitals.admitted.max(self.probed) > PROBES.0
        {
            self.probed = now + PROBES.1;
        }
        self.in_force =
            self.checked.max((in_flight + requests(1.0)) * f64::from(now < self.probed));
    }

    pub fn step(
        &mut self,
        bound: usize,
        estimate: &mut Estimate,
        backlog: &Backlog,
        history: &History,
        seen: &Observation,
    ) {
        let calm = history.load(bound, |it| it.load()) * estimate.vitals.places;
        // Until it has helped it may be a mistake, and one step must be able to undo it once that seems so.
        let before = if self.has_helped || estimate.trouble().0 > SHOWN.1 {
            0.0
        } else {
            self.trial.peak / (CUT * CUT)
        };
        self.best = estimate.best_limit(self.best.max(requests(calm.max(before))));
        let weight = if self.is_shown { (estimate.vitals.width / IDLE).min(1.0) } else { 1.0 };
        self.lately += (self.best - self.lately) * weight;
        let waited = backlog.last - backlog.since.max(self.trial.began);
        // While it holds requests back unproven, it drifts upwards.
        let drift = (waited / (DRIFT_UP.0 + estimate.vitals.latency * 2.0) - 1.0).clamp(0.0, 2.0);
        let drift = drift * DRIFT_UP.1 * f64::from(!self.is_shown && backlog.is_binding(seen.now));
        self.checked = estimate.with_checks(self.best * (1.0 + drift), seen.wall_clock);

        let gain = self.trial.gain(bound, estimate, self.best, history);
        let patience = (TRIAL.0 + estimate.vitals.latency * TRIAL.1) * gain.max(1.0);
        let is_overdue = waited > patience;
        if gain > GAIN {
            (self.has_helped, self.trial) = (true, Trial::new(seen.now, seen.now));
            estimate.is_one_resource = true;
        } else if is_overdue && self.has_helped {
            let has_halved = self.best + WANDER < self.trial.highest / 2.0;
            self.is_futile = has_halved && seen.now - self.trial.high.end > patience;
        } else if is_overdue {
            estimate.rule_out(self.trial.peak);
            self.trial = Trial::new(seen.now, seen.now);
        }
        let needed = if self.is_shown { SHOWN.1 } else { SHOWN.0 };
        let is_dead = estimate.vitals.expired > SHOWN.0;
        self.is_shown = self.has_helped && (is_dead || estimate.is_near_knee(self.best) > needed);
    }
}
