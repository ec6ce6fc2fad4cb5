//! A descent lowers the load step by step until the queue is gone, to find the normal latency.
//!
//! Behind a queue, latency is load over capacity, and falls with the load. Once it stops falling
//! it is the upstream's own. Each step goes only a little below what the current latency
//! suggests, so the upstream is barely ever left idle.

use super::latency::Latency;
use crate::host::Seconds;
use crate::measure::samples::Moments;
use crate::policy::Observation;
use bytemuck::{Pod, Zeroable};

/// Each step aims at this share of the current latency.
const STEP: f64 = 0.62;
/// Latency this far above load over capacity is not from a queue.
const UNQUEUED: f64 = 1.15;
/// A routine descent idles the upstream for about this many requests, and may cost this share.
const REQUESTS_LOST: f64 = 25.0;
const COST: f64 = 0.002;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Descent {
    /// The capacity with the upstream full: during a descent, and soon after one.
    pub capacity: f64,
    /// The requests that were in flight when an overload's first descent began, and still are.
    backlog: f64,
    /// Those of them that failed, less those that succeeded.
    lost: f64,
    /// What those requests met.
    pub deep: Moments,
    /// The normal latency before the overload.
    calm_latency: Seconds,
    /// The last few requests that met little load.
    shallow: Moments,
    earlier_throughput: f64,
    /// The lowest latency of this descent, and how long it has stood.
    lowest: Seconds,
    flat_for: Seconds,
    /// Since this descent began, or the last one ended.
    span: Seconds,
    /// How long there has been cause for another.
    cause_for: Seconds,
    /// The requests that the upstream is believed to handle at once; zero if unknown.
    concurrency: f64,
    /// Whether the last descent measured more than it could believe.
    doubtful: u64,
}

impl Descent {
    /// Follows the latency of requests admitted at no more than the `usual` load, or a little more.
    pub fn note_shallow(&mut self, served: &Moments, usual: f64, broke_silence: bool) {
        // The first answers after a silence are to the first requests that met the trouble.
        if broke_silence && served.count > 0.0 && served.load() <= 3.0 * usual + 2.0 {
            self.shallow = *served;
        } else if served.load() <= 1.4 * usual + 1.5 {
            // Latency that has jumped shows at once, though there are few such requests left.
            let memory = if served.latency() > 2.0 * self.shallow.latency() { 1.5 } else { 6.0 };
            self.shallow.blend((-served.count / memory).exp(), served);
        }
    }

    /// The first descent of an overload, in an upstream that delivered `earlier` until now.
    pub fn first(&self, load: f64, throughput: f64, earlier: f64, latency: &Latency) -> Self {
        Self {
            calm_latency: if latency.is_trusted() { latency.normal } else { 0.0 },
            capacity: throughput,
            backlog: load.max(1.0),

            shallow: self.shallow,
            earlier_throughput: earlier,
            lowest: f64::INFINITY,
            ..Self::zeroed()
        }
    }

    /// Whether the requests that were in flight when the overload showed are still coming back.
    pub fn is_in_backlog(&self) -> bool {
        self.backlog > 0.0
    }

    /// The most that the normal latency can be, by the overload's first requests.
    pub fn plausible(&self, latency: &Latency) -> Seconds {
        if !latency.is_trusted() {
            f64::INFINITY
        } else if self.may_be_slower(latency) {
            1.5 * self.shallow.latency()
        } else {
            0.0
        }
    }

    pub fn again(&self, capacity: f64) -> Self {
        Self {
            capacity,
            calm_latency: self.calm_latency,
            concurrency: self.concurrency.max(1e-9),
            lowest: f64::INFINITY,
            ..Self::zeroed()
        }
    }

    pub fn is_first(&self) -> bool {
        self.concurrency == 0.0
    }

    /// An upstream that serves more than it did has met more demand, and has not slowed down.
    fn may_be_slower(&self, latency: &Latency) -> bool {
        latency.capacity_of(&self.deep).is_none_or(|deep| deep < 1.05 * self.earlier_throughput)
    }

    /// The latency to aim at next.
    pub fn target(&self, latency: &Latency, budget: Seconds) -> Seconds {
        let highest = latency.normal + 0.45 * budget;
        let current = if latency.recent.count >= 1.0 && self.backlog <= 0.0 {
            latency.recent.latency()
        } else {
            highest
        };
        (STEP * current).min(highest).max(0.5 * latency.normal)
    }

    /// Says whether the descent is over. `least` is the delay that holding would allow.
    pub fn observe(
        &mut self,
        latency: &mut Latency,
        least: Seconds,
        load_limit: f64,
        seen: &Observation,
    ) -> bool {
        self.span += seen.elapsed;
        // Requests that come back as quickly as ever leave nothing more to find out.
        let recent = latency.recent.latency() + latency.recent.latency_error();
        let recent = if latency.is_current() { recent } else { f64::INFINITY };
        let quickest = if seen.samples.served.count >= 3.0 {
            recent.min(latency.latest(seen))
        } else {
            recent
        };
        let confirmed = match self.is_first() {
            true => {
                quickest < latency.normal + 0.45 * least
                    && self.calm_latency > 0.0
                    && self.backlog <= 0.0
            }
            false => recent < 1.3 * self.calm_latency,
        };
        if confirmed {
            self.capacity = self.capacity.max(seen.samples.served.load() / latency.latest(seen));
            return self.end(latency);
        }
        if self.backlog > 0.0 || self.is_first() && self.deep.count < 8.0 {
            let counts = &seen.samples.counts;
            self.backlog -= counts.outcomes - counts.held + counts.set_aside;
            if self.backlog >= 0.0 {
                self.lost += seen.samples.failed.count - seen.samples.served.count;
            }
            self.deep.blend(1.0, &seen.samples.served);
            self.capacity = latency.capacity_of(&self.deep).unwrap_or(self.capacity);
            if self.backlog <= 0.0 && self.deep.count >= 8.0 {
                latency.discount_recent();
            }
            return false;
        }
        let Some(capacity) = latency.capacity().filter(|_| latency.is_current()) else {
            return false;
        };
        let (now, error) = (latency.recent.latency(), latency.recent.latency_error());
        if now - 2.5 * error > 1.15 * self.lowest {
            // Latency rose though the load fell, so the capacity itself has changed.
            (self.capacity, self.lowest) = (capacity, now);
        }
        self.capacity = self.capacity.max(capacity * now / (now + 2.5 * error));
        // While light clients keep the load above its limit, latency has had no reason to fall.
        let obeyed = latency.recent.load() < 1.2 * load_limit + 1.5;
        self.flat_for = if now + error < 0.93 * self.lowest || !obeyed {
            0.0
        } else {
            self.flat_for + seen.elapsed
        };
        if self.flat_for == 0.0 {
            self.lowest = self.lowest.min(now + error);
        }
        // If the backlog was abandoned, every success since has met an upstream with room to spare.
        let unloaded = self.calm_latency == 0.0 && self.lost > 0.0;
        let flat = unloaded || self.flat_for > (3.0 * now).max(30.0 / self.capacity).max(0.2);
        // If the first requests did better, other proxies may still be draining their part.
        let premature = self.is_first()
            && !unloaded
            && now > 1.1 * self.shallow.latency()
            && self.span < 1.0
            && now > latency.normal + 1.5 * least;
        if ((now - error) * self.capacity > UNQUEUED * now * capacity && self.flat_for >= 0.7 * now
            || flat)
            && !premature
        {
            self.believe(now, least, latency);
        } else if self.span < (15.0 * now).max(3.0) {
            return false;
        }
        self.end(latency)
    }

    fn end(&mut self, latency: &mut Latency) -> bool {
        latency.assume_full(self.capacity);
        (self.concurrency, self.span) = ((latency.normal * self.capacity).max(1e-9), 0.0);
        true
    }

    /// Another proxy's queue looks like service time too, so a measurement has to be plausible.
    /// The first requests of an overload met little queue, and a slower upstream has no more
    /// workers than before. A claim against that is believed by degrees, unless it is glaring.
    fn believe(&mut self, measured: Seconds, least: Seconds, latency: &mut Latency) {
        let most = if self.is_first() {
            self.plausible(latency)
        } else if measured > 2.0 * (latency.normal + least) && self.concurrency > 2.0 {
            measured
        } else {
            1.2 * self.concurrency / self.capacity
        };
        self.doubtful = (measured > most.max(latency.normal) + 0.5 * least).into();
        latency.measured(measured.min(most.max(latency.normal)));
    }

    /// Called while holding. A descent is due when the capacity has changed, and as a routine.
    /// Routine ones start on the wall clock, so that proxies sharing an upstream descend together.
    pub fn is_due(
        &mut self,
        latency: &mut Latency,
        capacity: f64,
        target: Seconds,
        shedding: bool,
        seen: &Observation,
    ) -> bool {
        let round_trip = latency.round_trip();
        self.span += seen.elapsed;
        if self.span < (2.0 * round_trip).max(0.3) {
            return false;
        }
        // Until a descent says otherwise, take less capacity to mean slower workers, not fewer.
        // That errs towards a longer queue rather than an idle upstream.
        if shedding
            && latency.recent.latency() > 0.95 * target
            && 0.9 * self.concurrency / capacity > latency.normal
        {
            latency.measured(0.9 * self.concurrency / capacity);
        }
        let ratio = capacity / self.capacity;
        let fell = ratio < 0.62;
        // A rise may be a recovery, which a descent would only delay.
        let patience = if fell { round_trip } else { (5.0 * round_trip).max(1.5) };
        self.cause_for =
            if shedding && (fell || ratio > 1.4) { self.cause_for + seen.elapsed } else { 0.0 };

        let routine = (REQUESTS_LOST.max(0.5 * latency.recent.load()) / COST / capacity).max(8.0);
        let period =
            if self.doubtful != 0 { (10.0 * round_trip).max(2.0) } else { routine.min(512.0) };
        let period = (period as u64).next_power_of_two() as f64;
        let slot = |time: Seconds| (time / period).floor();
        let on_slot = slot(seen.wall_clock) != slot(seen.wall_clock - seen.elapsed)
            && self.span > period / 3.0;
        self.cause_for > patience || on_slot && shedding
    }
}
