//! What is usual for one endpoint, and how it has fared of late.
//!
//! Times are compared by their square roots. A plain mean is at the mercy of a heavy tail, and a
//! logarithm is blind to the misses behind many cache hits; the root is nearly the better at both.

use super::estimate::Lateness;
use super::tuning::*;
use crate::units::{RequestRate, Requests, Seconds, requests, seconds};
use bytemuck::{Pod, Zeroable};

/// Sums over a stretch of time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Sums {
    pub served: f64,
    time: Seconds,
    roots: f64,
    /// Half the squared steps from one root to the next. Unlike a variance, a trend does not swell it.
    scatter: f64,
    arrivals: Requests,
    outcomes: f64,
    failures: f64,
    /// Requests in flight, times time.
    load: Seconds,
    span: Seconds,
}

impl Sums {
    pub fn blend(&mut self, keep: f64, new: Self) {
        let sums: &mut [f64; 9] = bytemuck::cast_mut(self);
        sums.iter_mut()
            .zip(bytemuck::cast::<_, [f64; 9]>(new))
            .for_each(|(sum, new)| *sum = *sum * keep + new);
    }

    fn add_time(&mut self, time: Seconds, previous: Seconds) {
        self.served += 1.0;
        self.time += time;
        self.roots += time.0.sqrt();
        self.scatter += (time.0.sqrt() - previous.0.sqrt()).powi(2) / 2.0;
    }

    pub fn usual(&self) -> Option<Usual> {
        let root = self.roots / self.served;
        let spread = ((self.scatter / (root * root) + KNOWN * PRIOR_SPREAD.powi(2))
            / (self.served + KNOWN - 1.0))
            .sqrt();
        (self.served >= KNOWN).then(|| Usual {
            mean: self.time / self.served,
            root,
            spread,
            count: self.served,
        })
    }
}

/// The times of one kind of request.
#[derive(Clone, Copy, Debug)]
pub struct Usual {
    pub mean: Seconds,
    /// The mean of their roots, and the standard deviation of those as a share of it.
    pub root: f64,
    pub spread: f64,
    /// How many requests that rests on.
    pub count: f64,
}

impl Usual {
    /// The time that lies so many standard deviations up.
    pub fn at(&self, deviations: f64) -> Seconds {
        seconds((self.root * (1.0 + deviations * self.spread)).powi(2))
    }

    pub fn times(self, factor: f64) -> Self {
        Self { mean: self.mean * factor, root: self.root * factor.sqrt(), ..self }
    }
}

/// A mean of the last few values, with the share of one value's variance that is left in it.
#[derive(Clone, Copy, Default)]
pub struct Recent {
    pub mean: f64,
    pub variance: f64,
}

impl Recent {
    pub fn add(&mut self, value: f64, least_weight: f64) {
        // A plain mean at first.
        let weight = if self.variance == 0.0 { 1.0 } else { self.variance / (1.0 + self.variance) };
        let weight = weight.max(least_weight);
        self.mean += weight * (value - self.mean);
        self.variance = (1.0 - weight).powi(2) * self.variance + weight * weight;
    }
}

#[derive(Default)]
pub struct Series {
    pub sums: Sums,
    /// In quarantine, the older first.
    pending: [Sums; 2],
    last_time: Seconds,
    /// Of the roots.
    recent: Recent,
    /// The same, with each client counted at most a few times a second, so that no one sets it.
    pub typical: Recent,
    pub last_client: u32,
    pub recent_failures: Recent,
    pub failure_streak: u32,
    /// How many times the usual time its costliest client takes.
    pub costliest: f64,
    pub seen: Seconds,
    /// When it was last late.
    pub late: Seconds,
    pub in_flight: Requests,
    /// Requests that have ended since the last step, and the recent rate at which they come.
    pub ended: Requests,
    demand: RequestRate,
    /// Requests in a row that were given up.
    pub abandoned: u32,
    /// The bound that covers it.
    pub bound: Option<usize>,
    /// Whether it was covered, and turned out to be unaffected.
    pub cleared: bool,
}

impl Series {
    pub fn new(bound: Option<usize>, now: Seconds) -> Self {
        Self { bound, seen: now, ..Self::default() }
    }

    pub fn usual(&self) -> Option<Usual> {
        self.sums.usual()
    }

    pub fn time(&self) -> Option<Seconds> {
        self.usual().map(|usual| usual.mean)
    }

    /// What is usual, or at a start what is about to be.
    fn calm(&self) -> &Sums {
        if self.is_settled() { &self.sums } else { &self.pending[0] }
    }

    /// Whether it has been seen in calm for a while.
    pub fn is_mature(&self) -> bool {
        self.calm().span > Seconds::ZERO
    }

    /// Whether times that have passed quarantine are in what is usual.
    pub fn is_settled(&self) -> bool {
        self.sums.span > Seconds::ZERO
    }

    /// A time that few of its requests pass, whoever sends them.
    pub fn long_time(&self) -> Option<Seconds> {
        self.usual().map(|usual| usual.at(1.0).max(usual.mean) * self.costliest.max(1.0))
    }

    pub fn failure_share(&self) -> f64 {
        self.sums.failures / self.sums.outcomes.max(1.0)
    }

    pub fn load(&self) -> Requests {
        requests(self.calm().load / self.calm().span.max(QUARANTINE.0))
    }

    /// Its recent time, give or take so many standard errors.
    pub fn recent_time(&self, errors: f64) -> Seconds {
        let error = self
            .usual()
            .map_or(0.0, |it| it.root * it.spread * (self.recent.variance + 1.0 / it.count).sqrt());
        seconds((self.recent.mean + errors * error).max(0.0).powi(2))
    }

    pub fn is_late(&self) -> bool {
        self.usual().is_some_and(|usual| self.recent_time(-LIKELY) > usual.at(0.0) + JITTER)
    }

    fn demand_memory(&self) -> Seconds {
        QUARANTINE.0.max(self.time().unwrap_or_default())
    }

    /// Whether far more requests come than usual.
    pub fn has_surged(&self) -> bool {
        let memory = self.demand_memory() * 2.0;
        let calm = self.calm();
        let usual = calm.arrivals.per(calm.span) * memory;
        (self.demand * memory).0 > usual.0 * SURGE + SURE * (usual.0 + 1.0).sqrt()
    }

    /// Where times scatter widely, lateness shows only now and then.
    pub fn was_late(&self, now: Seconds) -> bool {
        self.is_late() || now - self.late < RECENT.1
    }

    /// Whether it has more in flight than chance explains.
    pub fn has_grown(&self) -> bool {
        self.in_flight.0 > self.load().0 + SURE * self.load().0.sqrt() + 1.0
    }

    pub fn is_spared(&self, others: Lateness) -> bool {
        self.usual()
            .is_some_and(|usual| others.spares(self, self.recent_time(SURE) - usual.at(0.0)))
    }

    /// Takes these times as usual. The old ones count as at most `weight` requests, `factor` times as long.
    pub fn relearn(&mut self, times: impl Iterator<Item = Seconds>, factor: f64, weight: f64) {
        let (old, mut new) = (self.sums, Sums::default());
        let mut previous = self.usual().map(|usual| usual.at(0.0) * factor);
        times.for_each(|time| new.add_time(time, previous.replace(time).unwrap_or(time)));
        let kept = (weight / old.served).min(1.0);
        self.sums.served = old.served * kept + new.served;
        self.sums.time = old.time * kept * factor + new.time;
        self.sums.roots = old.roots * kept * factor.sqrt() + new.roots;
        self.sums.scatter = old.scatter * kept * factor + new.scatter;
    }

    /// Takes these failures, among so many outcomes, to be none of the load's doing.
    pub fn accept_failures(&mut self, failures: f64, outcomes: f64) {
        // Too low a share would call for the same experiment again.
        let measured = ((failures + failures.sqrt()) / outcomes.max(1.0)).min(1.0);
        let share = measured.max(self.recent_failures.mean).max(self.failure_share());
        self.sums.outcomes = self.sums.outcomes.max(MEMORY.1);
        self.sums.failures = self.sums.outcomes * share;
    }

    /// Forgets what was measured just before an overload was noticed.
    pub fn cover(&mut self, bound: usize) {
        if !self.is_settled() {
            let Sums { arrivals, load, span, .. } = self.pending[0];
            self.sums = Sums { arrivals, load, span, ..self.sums };
        }
        (self.bound, self.pending) = (Some(bound), Default::default());
    }

    fn weight(&self, now: Seconds) -> f64 {
        let memory = RECENT.1.max(self.time().unwrap_or_default());
        (1.0 - (-((now - self.seen) / memory)).exp()).max(1.0 / RECENT.0)
    }

    pub fn learn_outcome(&mut self, failed: bool, now: Seconds) {
        self.recent_failures.add(failed.into(), self.weight(now) / RECENT.0);
        self.pending[1].outcomes += 1.0;
        self.pending[1].failures += f64::from(failed);
    }

    pub fn learn_time(&mut self, time: Seconds, now: Seconds) {
        self.recent.add(time.0.sqrt(), self.weight(now));
        let previous = std::mem::replace(&mut self.last_time, time);
        let previous = if self.sums.served > 0.0 { previous } else { time };
        // The quickest come back first, so a start must not be judged by its first few.
        let is_new = self.sums.served < ROUND.0 || !self.is_mature() && self.bound.is_none();
        if is_new { &mut self.sums } else { &mut self.pending[1] }.add_time(time, previous);
    }

    /// Lets time pass, and with it what was in quarantine.
    pub fn age(&mut self, in_flight: Requests, elapsed: Seconds) {
        let arrivals = in_flight - self.in_flight + std::mem::take(&mut self.ended);
        let memory = self.demand_memory();
        (self.in_flight, self.demand) =
            (in_flight, (self.demand * memory + arrivals).per(memory + elapsed));
        self.pending[1].arrivals += arrivals;
        let length = QUARANTINE.0.max(
            self.time().unwrap_or_default() * if self.is_mature() { QUARANTINE.1 } else { 2.0 },
        );
        let [older, newer] = &mut self.pending;
        newer.load += elapsed * self.in_flight.0;
        newer.span += elapsed;
        // At a start it waits until most of what was sent has come back.
        let is_partial =
            older.span + self.sums.span == Seconds::ZERO && self.sums.time < newer.load * MOSTLY;
        if newer.span < length || is_partial && newer.span < MEMORY.0 {
            return;
        }
        let (next, released) = (*newer, std::mem::replace(older, std::mem::take(newer)));
        if self.bound.is_some() {
            self.pending = Default::default();
        } else if released.span > Seconds::ZERO {
            let keep = (-(released.span / MEMORY.0)).exp().max(1.0 - released.outcomes / MEMORY.1);
            let has_stepped = self.usual().zip(released.usual().zip(next.usual())).is_some_and(
                |(old, (first, second))| {
                    let step = (first.root - old.root).abs();
                    step > 2.0 * SURE * first.root * first.spread / first.count.sqrt()
                        && (second.root - first.root).abs() * STEADY < step
                },
            );
            self.sums.blend(if has_stepped { 0.0 } else { keep }, released);
            // Failures that have ended are forgotten at once, so that new ones are noticed.
            let most =
                (released.failures + SURE * (released.failures + 1.0).sqrt()) / released.outcomes;
            self.sums.failures = self.sums.failures.min(most * self.sums.outcomes);
        }
    }
}
