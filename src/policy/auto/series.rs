//! What is usual for one endpoint, and whether it has strayed from that.
//!
//! Times are compared by their square roots. A plain mean is at the mercy of a heavy tail, and a
//! logarithm is blind to the misses behind many cache hits; the root is nearly the better at both.

use super::tuning::*;
use crate::units::{Requests, Seconds, requests, seconds};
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
    /// The count, time and roots of those that took longer than the mean.
    long: [f64; 3],
    outcomes: f64,
    failures: f64,
    /// Requests in flight, times time.
    load: Seconds,
    span: Seconds,
}

impl Sums {
    pub fn blend(&mut self, keep: f64, new: Self) {
        let sums: &mut [f64; 11] = bytemuck::cast_mut(self);
        let new: [f64; 11] = bytemuck::cast(new);
        sums.iter_mut().zip(new).for_each(|(sum, new)| *sum = *sum * keep + new);
    }

    pub fn usual(&self) -> Option<Usual> {
        let (mean, root, count) = (self.time / self.served, self.roots / self.served, self.served);
        let scatter = self.scatter / (root * root) + KNOWN * SPREAD.0.powi(2);
        let spread = (scatter / (count + 1.0)).sqrt();
        (count >= KNOWN && spread.is_finite()).then_some(Usual { mean, root, spread, count })
    }

    /// What is usual for the long requests, if they are a kind of their own, as a cache's misses are.
    fn misses(&self) -> Option<Usual> {
        let [count, time, roots] = self.long;
        let (mean, root) = (seconds(time / count), roots / count);
        let spread = (mean.0 / (root * root) - 1.0).max(0.0).sqrt();
        let all = self.usual().filter(|all| count >= HANDFUL && all.spread > APART_AS_MISSES)?;
        (spread < all.spread * APART_AS_MISSES).then_some(Usual { mean, root, spread, count })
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

    /// The standard error of its logarithm.
    pub fn error(&self) -> f64 {
        2.0 * self.spread / self.count.sqrt()
    }
}

/// A mean of the last few values, with the share of one value's variance that is left in it.
#[derive(Clone, Copy, Default)]
pub struct Recent {
    pub mean: f64,
    pub variance: f64,
}

impl Recent {
    pub fn add(&mut self, value: f64, memory: f64) {
        // A plain mean at first.
        let weight = if self.variance == 0.0 { 1.0 } else { self.variance / (1.0 + self.variance) };
        let weight = weight.max(1.0 / memory);
        self.mean += weight * (value - self.mean);
        self.variance = (1.0 - weight).powi(2) * self.variance + weight * weight;
    }
}

/// A sum of excesses that cannot fall under zero (CUSUM). It goes off above one.
#[derive(Clone, Copy, Default)]
pub struct Alarm {
    pub level: f64,
    since: Seconds,
}

impl Alarm {
    pub fn add(&mut self, excess: f64, start: Seconds) {
        self.since = if self.level > 0.0 { self.since } else { start };
        self.level = (self.level + excess).clamp(0.0, HANDFUL);
    }
}

#[derive(Default)]
pub struct Series {
    pub sums: Sums,
    /// Set aside while an alarm is rising. If that was an overload, they never become usual.
    pending: Sums,
    pub is_mature: bool,
    last_root: Option<f64>,
    recent_root: Recent,
    /// The share of its latest requests that took less than the mean.
    pub quick: Recent,
    /// The logarithm of that, with each client counted only a few times a second so that none sets it.
    pub typical: Recent,
    /// How many have counted towards that, and who did last.
    pub counted: u32,
    pub last_client: u32,
    /// Requests in a row that failed, and that were given up.
    pub failure_streak: u32,
    pub abandoned: u32,
    /// How many times the usual time its costliest client takes.
    pub costliest: f64,
    pub seen: Seconds,
    pub in_flight: Requests,
    pub late: Alarm,
    pub failing: Alarm,
    /// The bound that covers it, and whether that has a limit.
    pub bound: Option<usize>,
    pub is_held: bool,
    /// Whether that bound's members get no more done than in calm.
    pub is_squeezed: bool,
    /// A bit for each bound that has let it go, and for each that has declined it since its alarm went off.
    pub cleared: u8,
    pub declined: u8,
}

impl Series {
    pub fn usual(&self) -> Option<Usual> {
        self.sums.usual()
    }

    /// What is usual for a cache's misses, for as long as its hits wait for nothing.
    pub fn misses(&self) -> Option<Usual> {
        let usual_hits = 1.0 - self.sums.long[0] / self.sums.served;
        self.sums.misses().filter(|_| self.quick.mean > usual_hits * (1.0 - CUT))
    }

    /// Where nothing is ever answered, it takes a guess to call that late.
    pub fn usual_or_guess(&self) -> Option<Usual> {
        let guess = Usual {
            mean: UNKNOWN_TIME,
            root: UNKNOWN_TIME.0.sqrt(),
            spread: SPREAD.0,
            count: HANDFUL,
        };
        self.usual().or((self.abandoned > 0).then_some(guess))
    }

    pub fn time(&self) -> Seconds {
        self.usual().map_or(UNKNOWN_TIME, |usual| usual.mean)
    }

    /// A time that few of its requests pass, whoever sends them.
    pub fn long_time(&self) -> Seconds {
        let long = |usual: Usual| usual.at(1.0).max(usual.mean) * self.costliest.max(1.0);
        self.usual().map_or(UNKNOWN_TIME, long)
    }

    pub fn failure_share(&self) -> f64 {
        self.sums.failures / self.sums.outcomes.max(1.0)
    }

    /// In calm.
    pub fn load(&self) -> Requests {
        requests(self.sums.load / self.sums.span.max(YOUTH.0))
    }

    /// How its load compares with the most that chance would add to so many times the calm one.
    pub fn growth(&self, factor: f64) -> f64 {
        let calm = self.load().0 * f64::from(self.is_mature);
        self.in_flight.0 / (calm * factor + SURE * calm.sqrt() + factor)
    }

    /// Above one, it is further from its usual than chance explains.
    pub fn alarm(&self) -> f64 {
        match self.is_mature {
            // Slow requests take long to show a queue.
            true if self.time() > UNNOTICED => self.late.level.max(self.growth(SURGE)),
            // Quick answers hide late ones that are slow to come.
            true => self.late.level.max(self.growth(SURGE * SURGE)),
            // The quickest come back first, so at a start all that follow seem late.
            false => self.late.level / 2.0,
        }
        .max(self.failing.level)
    }

    /// When it was last as usual.
    pub fn calm_until(&self, now: Seconds) -> Seconds {
        let rising = [self.failing, self.late].into_iter().filter(|alarm| alarm.level > 0.0);
        let since = rising.map(|alarm| alarm.since).fold(now, Seconds::min);
        since.max(now - self.time() * HANDFUL - IDLE) - (self.time() * 2.0).max(UNNOTICED)
    }

    pub fn cover(&mut self, bound: Option<usize>) {
        (self.pending, self.late, self.failing, self.declined, self.is_held) = Default::default();
        (self.bound, self.is_squeezed) = (bound, false);
    }

    /// Its times have changed by this factor, and this share of its requests fails, at any load.
    pub fn rebase(&mut self, factor: f64, failure_share: f64) {
        let (old, span) = (self.sums, YOUTH.0.max(self.time() * (factor * YOUTH.1)));
        let (outcomes, load) = (old.outcomes.max(HANDFUL), self.load() * factor);
        self.sums = Sums {
            time: old.time * factor,
            roots: old.roots * factor.sqrt(),
            scatter: old.scatter * factor,
            long: [old.long[0], old.long[1] * factor, old.long[2] * factor.sqrt()],
            outcomes,
            failures: outcomes * failure_share,
            ..old
        };
        // The new figures are rough, and must give way to measured ones.
        self.sums
            .blend((2.0 * HANDFUL / old.served.min(old.long[0] * 2.0)).min(1.0), Sums::default());
        (self.sums.span, self.sums.load) = (span, span * load.max(self.in_flight * ENDED).0);
        (self.pending, self.last_root, self.recent_root) = Default::default();
    }

    /// Under a bound only a young endpoint learns: until there is a limit, or for as long as it
    /// `follows` others, which tell how much of its time is the queue.
    pub fn learn(&mut self, time: Option<Seconds>, failed: bool, follows: bool) {
        let has_to = follows || !self.is_held || self.sums.served < HANDFUL;
        if self.bound.is_some() && (self.is_mature || !has_to) {
            return;
        }
        // Failures at a start are not usual until they have been looked into.
        let failures = f64::from(failed && self.is_mature);
        let mut new = Sums { outcomes: 1.0, failures, ..Sums::default() };
        if let Some(time) = time {
            let root = time.0.sqrt();
            let scatter = (root - self.last_root.replace(root).unwrap_or(root)).powi(2) / 2.0;
            let long = if time > self.time() { [1.0, time.0, root] } else { [0.0; 3] };
            new = Sums { served: 1.0, time, roots: root, scatter, long, ..new };
            self.recent_root.add(root, HANDFUL);
        }
        if !self.is_mature {
            return self.sums.blend(1.0 - f64::from(follows) * 0.5 / HANDFUL, new);
        }
        self.pending.blend(1.0, new);
        // A slowdown that has ended is forgotten at once, so that it cannot hide a queue.
        let Recent { mean, variance } = self.recent_root;
        if let Some(usual) = self.usual().filter(|_| time.is_some() && variance < 2.0 / HANDFUL)
            && mean * (1.0 + 2.0 * SURE * usual.spread * variance.sqrt()) < usual.root * ENDED
        {
            self.rebase((mean / usual.root).powi(2), self.failure_share());
        }
    }

    pub fn age(&mut self, elapsed: Seconds) {
        let new = Sums { load: elapsed * self.in_flight.0, span: elapsed, ..Sums::default() };
        match (self.bound, self.is_mature) {
            (Some(_), _) => {}
            (None, true) => self.settle(new),
            (None, false) => {
                self.sums.blend(1.0, new);
                let Sums { served, time, load, span, .. } = self.sums;
                let has_waited = span > ACCOUNTED.1.max(self.time() * (2.0 * YOUTH.1));
                self.is_mature = served >= HANDFUL / 2.0
                    && span >= YOUTH.0.max(self.time() * YOUTH.1)
                    && (time >= load * ACCOUNTED.0 || has_waited);
                if self.is_mature {
                    // Its load has been building up from nothing.
                    self.sums.load = load.max(span * (self.in_flight.0 - self.in_flight.0.sqrt()));
                }
            }
        }
    }

    fn settle(&mut self, new: Sums) {
        self.pending.blend(1.0, new);
        let is_calm = self.late.level + self.failing.level == 0.0;
        if self.pending.span > if is_calm { self.time().max(UNNOTICED) } else { MEMORY.0 } {
            let calm = std::mem::take(&mut self.pending);
            let keep = (-(calm.span / MEMORY.0)).exp().max(1.0 - calm.outcomes / MEMORY.1);
            self.sums.blend(keep, calm);
            // Failures that have ended are forgotten at once, so that new ones are noticed.
            let most = (calm.failures + SURE * (calm.failures + 1.0).sqrt()) / calm.outcomes;
            self.sums.failures = self.sums.failures.min(most * self.sums.outcomes);
        }
    }
}
