//! What is usual for each endpoint, and how each request compares with that.
//!
//! Times are compared by their square roots. A plain mean is at the mercy of a heavy tail, and a
//! logarithm is blind to the misses behind many cache hits; the root is nearly the better at both.

use super::tuning::*;
use crate::measure::endpoints::EndpointId;
use crate::measure::samples::{Ending, Sample, Span};
use crate::units::{RequestRate, Requests, Seconds, requests, seconds};
use bytemuck::{Pod, Zeroable};

/// With a fixed hash, so that a simulation repeats exactly. Its keys are hashes already, and few.
pub type Map<K, V> = hashbrown::HashMap<K, V, foldhash::fast::FixedState>;

/// An endpoint's answers and its streams are timed apart.
pub type SeriesId = (EndpointId, Span);

/// Sums over a stretch of time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Sums {
    served: f64,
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
    fn blend(&mut self, keep: f64, new: Self) {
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

    fn usual(&self) -> Option<Usual> {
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

/// One request, beside what is usual for its kind.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub sample: Sample,
    /// `None` if that is unknown, or if this request's time says nothing.
    pub usual: Option<Usual>,
    /// The time that it would have taken with no queue.
    pub work: Seconds,
    /// How many times the endpoint's usual time its client's requests take.
    pub factor: f64,
    /// 1 for a failure, less the endpoint's usual share of failures.
    pub failure: f64,
    pub failure_variance: f64,
    /// It was given up, so it would have taken longer.
    pub expired: bool,
    /// It is only the start of a stream, which is what holds the place.
    pub partial: bool,
    /// Its client left before an answer was due, which says nothing but that the upstream had the work.
    pub cancelled: bool,
}

impl Timing {
    pub fn series(&self) -> SeriesId {
        (self.sample.endpoint, self.sample.span())
    }

    pub fn is_served(&self) -> bool {
        self.sample.ending() == Ending::Served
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

/// How much later than usual something is: in time, and as a share of the usual time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lateness {
    pub delay: Seconds,
    pub stretch: f64,
}

impl Lateness {
    /// Whether an endpoint that is at most this `late` is far less so, be the others delayed or stretched.
    pub fn spares(&self, series: &Series, late: Seconds) -> bool {
        series.usual().is_some_and(|usual| match series.is_mature() {
            true => late * 2.0 < self.delay.min(usual.at(0.0) * self.stretch),
            // Its usual time may have the delay in it.
            false => (usual.at(0.0) + late) * 2.0 < self.delay,
        })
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
    typical: Recent,
    last_client: u32,
    pub recent_failures: Recent,
    failure_streak: u32,
    /// How many times the usual time its costliest client takes.
    costliest: f64,
    pub seen: Seconds,
    /// When it was last late.
    pub late: Seconds,
    pub in_flight: Requests,
    /// Requests that have ended since the last step, and the recent rate at which they come.
    ended: Requests,
    demand: RequestRate,
    /// Requests in a row that were given up.
    abandoned: u32,
    /// The bound that covers it.
    pub bound: Option<usize>,
    /// Whether it was covered, and turned out to be unaffected.
    pub cleared: bool,
}

impl Series {
    pub fn usual(&self) -> Option<Usual> {
        self.sums.usual()
    }

    pub fn time(&self) -> Option<Seconds> {
        self.usual().map(|usual| usual.mean)
    }

    /// What is usual, or at a start what is about to be.
    fn calm(&self) -> &Sums {
        if self.sums.span > Seconds::ZERO { &self.sums } else { &self.pending[0] }
    }

    /// Whether it has been seen in calm for a while.
    pub fn is_mature(&self) -> bool {
        self.calm().span > Seconds::ZERO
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

    fn is_spared(&self, others: Lateness) -> bool {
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

    /// Takes its recent failures to be none of the load's doing.
    pub fn accept_failures(&mut self) {
        self.sums.outcomes = self.sums.outcomes.max(MEMORY.1);
        self.sums.failures =
            self.sums.outcomes * self.recent_failures.mean.max(self.failure_share());
    }

    /// Forgets what was measured just before an overload was noticed.
    pub fn cover(&mut self, bound: usize) {
        if self.sums.span == Seconds::ZERO {
            let Sums { arrivals, load, span, .. } = self.pending[0];
            self.sums = Sums { arrivals, load, span, ..self.sums };
        }
        (self.bound, self.pending) = (Some(bound), Default::default());
    }

    fn weight(&self, now: Seconds) -> f64 {
        let memory = RECENT.1.max(self.time().unwrap_or_default());
        (1.0 - (-((now - self.seen) / memory)).exp()).max(1.0 / RECENT.0)
    }

    fn learn_time(&mut self, time: Seconds, now: Seconds) {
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
        let is_partial = older.span + self.sums.span == Seconds::ZERO
            && self.sums.time < newer.load * (ACCOUNTED + 0.2);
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

/// One client's requests to one endpoint.
#[derive(Default)]
struct Client {
    /// The logarithm of the roots of its times over everyone's, and the square of how far that strays.
    cost: Recent,
    scatter: Recent,
    failure_streak: u32,
    seen: Seconds,
    counted: Seconds,
}

impl Client {
    fn observe(&mut self, cost: f64) {
        self.scatter.add(
            (cost.ln() - self.cost.mean).powi(2) * f64::from(self.cost.variance > 0.0),
            0.5 / RECENT.0,
        );
        self.cost.add(cost.ln(), 0.5 / RECENT.0);
    }

    /// How many times the endpoint's usual time its requests take.
    fn factor(&self, spread: f64) -> f64 {
        let error = self.scatter.mean.sqrt().max(spread.min(PRIOR_SPREAD * 2.0))
            * self.cost.variance.sqrt();
        let differs = self.cost.variance < 1.0 / KNOWN
            && self.cost.mean.abs() > ATYPICAL.ln() / 2.0 + SURE * error;
        if differs { (2.0 * self.cost.mean).exp() } else { 1.0 }
    }
}

#[derive(Default)]
pub struct Estimates {
    pub series: Map<SeriesId, Series>,
    clients: Map<(SeriesId, u32), Client>,
    /// The bound that covers an endpoint until something is known of it.
    pub default_bound: Option<usize>,
    pub has_served: bool,
}

impl Estimates {
    pub fn entry(&mut self, id: SeriesId, now: Seconds) -> &mut Series {
        if self.series.len() >= MAX_SERIES && !self.series.contains_key(&id) {
            let worth = |series: &Series| {
                (1.0 + series.sums.served.min(MEMORY.1)) / (1.0 + (now - series.seen).0)
            };
            let least = self.series.iter().min_by(|a, b| worth(a.1).total_cmp(&worth(b.1)));
            if let Some(id) = least.map(|(id, _)| *id) {
                self.series.remove(&id);
            }
        }
        let bound = self.default_bound.filter(|_| id.1 == Span::Answer);
        self.series.entry(id).or_insert_with(|| Series { bound, seen: now, ..Series::default() })
    }

    /// Learns from a sample. `None` if it says nothing of the upstream.
    pub fn observe(&mut self, sample: Sample) -> Option<Timing> {
        let (id, now) = ((sample.endpoint, sample.span()), sample.end());
        if self.clients.len() >= MAX_CLIENTS {
            let idle = self.clients.values().map(|client| now - client.seen).sum::<Seconds>()
                / MAX_CLIENTS as f64;
            self.clients.retain(|_, client| now - client.seen < idle);
        }
        self.entry(id, now);
        let partial = self.is_partial(id);
        let (series, client) =
            (self.series.get_mut(&id)?, self.clients.entry((id, sample.client)).or_default());
        client.seen = now;
        series.ended += requests(sample.weight.into());
        let spread = series.usual().map_or(0.0, |usual| usual.spread);
        let served = sample.ending() == Ending::Served;
        let time = sample.latency.max(JITTER / 100.0);
        if served && series.typical.variance > 0.0 {
            client.observe(time.0.sqrt() / series.typical.mean);
        }
        let factor = client.factor(spread);
        if served
            && factor == 1.0
            && now - client.counted > RECENT.1
            && series.last_client != sample.client
        {
            (client.counted, series.last_client) = (now, sample.client);
            let most = if series.typical.variance > 0.0 {
                series.typical.mean * ATYPICAL
            } else {
                f64::INFINITY
            };
            series.typical.add(time.0.sqrt().min(most), 2.0 / RECENT.0);
        }
        let usual = series.usual().map(|usual| usual.times(factor));
        let overdue = usual.is_some_and(|usual| {
            time > (usual.at(SURE) + PATIENCE).max(series.recent_time(0.0) * factor)
        });
        self.has_served |= served;
        series.abandoned =
            if sample.ending() == Ending::Abandoned { series.abandoned + 1 } else { 0 };
        // Some clients always give up early, or on a long poll. In a stall all do, on what used to answer.
        let stalled = f64::from(series.abandoned) > ROUND.0.max(series.in_flight.0 / 4.0)
            && time > usual.map_or(Seconds::ZERO, |usual| usual.mean).max(UNNOTICED * 2.0)
            && (usual.is_some() || !self.has_served);
        let work = usual.map_or(if served { time } else { UNKNOWN_TIME }, |usual| usual.mean);
        let cancelled = Timing {
            sample,
            usual: None,
            work,
            factor,
            failure: 0.0,
            failure_variance: 0.0,
            expired: false,
            partial,
            cancelled: true,
        };
        let expired = match sample.ending() {
            Ending::Abandoned if !overdue && !stalled => return Some(cancelled),
            // Many streams are meant to run until their client leaves.
            Ending::Abandoned if id.1 == Span::Stream && series.bound.is_none() => return None,
            Ending::Abandoned | Ending::TimedOut => true,
            // A failure that took this long is the upstream's own timeout.
            Ending::Failed => overdue,
            Ending::Served | Ending::Declined => false,
        };
        let failed = expired || sample.ending() == Ending::Failed;
        for streak in [&mut client.failure_streak, &mut series.failure_streak] {
            *streak = if failed { streak.saturating_add(1) } else { 0 };
        }
        if !expired
            && client.failure_streak >= OWN_FAULT
            && series.failure_streak < client.failure_streak
        {
            return None;
        }
        let share = series.failure_share();
        series.recent_failures.add(failed.into(), series.weight(now) / RECENT.0);
        series.pending[1].outcomes += 1.0;
        series.pending[1].failures += f64::from(failed);
        if served {
            series.costliest = factor.max(series.costliest * (1.0 - 1.0 / MEMORY.1));
            series.learn_time(time / factor, now);
        }
        series.seen = now;
        if series.is_late() {
            series.late = now;
        }
        Some(Timing {
            usual: usual.filter(|_| served || expired),
            failure: f64::from(failed) - share,
            failure_variance: share * (1.0 - share),
            expired,
            cancelled: false,
            ..cancelled
        })
    }

    /// The usual time of an answer, over all endpoints.
    pub fn normal_latency(&self) -> Option<Seconds> {
        let mut all = Sums::default();
        let answers = self.series.iter().filter(|(id, _)| id.1 == Span::Answer);
        answers.for_each(|(_, series)| all.blend(1.0, series.sums));
        all.usual().map(|usual| usual.mean)
    }

    /// The timing beside its endpoint's usual time as that is now, if this bound covers the endpoint.
    pub fn restate(&self, timing: &Timing, bound: usize) -> Option<Timing> {
        let series =
            self.series.get(&timing.series()).filter(|series| series.bound == Some(bound))?;
        let client = self.clients.get(&(timing.series(), timing.sample.client));
        let factor = client
            .zip(series.usual())
            .map_or(timing.factor, |(client, usual)| client.factor(usual.spread));
        let usual = series.usual().map(|usual| usual.times(factor));
        let (work, partial) =
            (usual.map_or(timing.work, |usual| usual.mean), self.is_partial(timing.series()));
        Some(Timing { usual: timing.usual.and(usual), work, factor, partial, ..*timing })
    }

    pub fn bound(&self, id: SeriesId) -> Option<usize> {
        self.series.get(&id)?.bound
    }

    /// Whether these are the answers of an endpoint whose requests keep their places until their streams end.
    pub fn is_partial(&self, id: SeriesId) -> bool {
        id.1 == Span::Answer && self.bound((id.0, Span::Stream)).is_some()
    }

    /// The series whose requests hold the bound's places.
    pub fn holders(&self, bound: usize) -> impl Iterator<Item = &Series> {
        let holders = self
            .series
            .iter()
            .filter(move |(id, it)| it.bound == Some(bound) && !self.is_partial(**id));
        holders.map(|(_, series)| series)
    }

    pub fn in_flight(&self, bound: usize) -> Requests {
        self.holders(bound).map(|series| series.in_flight).sum()
    }

    pub fn members(&mut self, bound: usize) -> impl Iterator<Item = (&SeriesId, &mut Series)> {
        self.series.iter_mut().filter(move |(_, series)| series.bound == Some(bound))
    }

    /// Has the bound cover the free endpoints that may be causing this lateness, or suffering from it.
    pub fn enlist(&mut self, bound: usize, lateness: Lateness, since: Seconds) {
        let streamed: Vec<EndpointId> = self
            .members(bound)
            .filter(|(id, _)| id.1 == Span::Stream)
            .map(|(id, _)| id.0)
            .collect();
        for (id, series) in
            self.series.iter_mut().filter(|(_, it)| it.bound.is_none() && !it.cleared)
        {
            let (current, answer) =
                (series.seen >= since, id.1 == Span::Answer && !streamed.contains(&id.0));
            // A quick one that is innocent soon shows it. A slow one could not.
            let quick = series.time().is_none_or(|time| time < lateness.delay * 2.0);
            let suspect = current && series.is_late() || answer && quick;
            // Where requests pile up, the late ones have yet to come back.
            let piles_up = answer && series.has_grown() && !(quick && current);
            if piles_up || suspect && !(current && series.is_spared(lateness)) {
                series.cover(bound);
            }
        }
    }
}
