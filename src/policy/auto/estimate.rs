//! What is usual for each endpoint, and how each request compares with that.

use super::tuning::*;
use crate::measure::endpoints::EndpointId;
use crate::measure::samples::{Ending, Sample, Span};
use crate::units::{Requests, Seconds, requests, seconds};
use bytemuck::{Pod, Zeroable};
use hashbrown::HashMap;

/// An endpoint's answers and its streams are timed apart.
pub type SeriesId = (EndpointId, Span);

/// Sums over a stretch of time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Sums {
    served: f64,
    time: Seconds,
    /// Half the squared steps from one time to the next. Unlike a variance, a trend does not swell it.
    scatter: f64,
    outcomes: f64,
    failures: f64,
    /// Requests in flight, times time.
    load: Seconds,
    span: Seconds,
}

impl Sums {
    fn blend(&mut self, keep: f64, new: Self) {
        let sums: &mut [f64; 7] = bytemuck::cast_mut(self);
        sums.iter_mut()
            .zip(bytemuck::cast::<_, [f64; 7]>(new))
            .for_each(|(sum, new)| *sum = *sum * keep + new);
    }
}

/// One request, beside what is usual for its kind.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub sample: Sample,
    /// The usual time and its standard deviation. `None` if that is unknown, or if this request's
    /// time says nothing.
    pub usual: Option<(Seconds, Seconds)>,
    /// 1 for a failure, less the endpoint's usual share of failures.
    pub failure: f64,
    pub failure_variance: f64,
    /// It was given up, so it would have taken longer.
    pub expired: bool,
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

#[derive(Default)]
pub struct Series {
    pub usual: Sums,
    /// In quarantine, the older first.
    pending: [Sums; 2],
    last_time: Seconds,
    pub recent: Recent,
    recent_log: Recent,
    pub recent_failures: Recent,
    failure_streak: u32,
    /// How many times the usual time its costliest client takes.
    costliest: f64,
    pub seen: Seconds,
    pub in_flight: Requests,
    /// The bound that covers it.
    pub bound: Option<usize>,
    /// Whether it was covered, and turned out to be unaffected.
    pub cleared: bool,
}

impl Series {
    pub fn time(&self) -> Option<Seconds> {
        (self.usual.served >= KNOWN).then(|| self.usual.time / self.usual.served)
    }

    pub fn deviation(&self) -> Seconds {
        let prior = (self.time().unwrap_or_default().0 * PRIOR_SCATTER).powi(2);
        seconds(((self.usual.scatter + prior) / self.usual.served.max(1.0)).sqrt())
    }

    /// The mean weighted by time, which heeds the rare long requests.
    pub fn long_time(&self) -> Option<Seconds> {
        let time = self.time()?;
        Some(time * (1.0 + (self.deviation() / time).powi(2)).max(self.costliest))
    }

    pub fn failure_share(&self) -> f64 {
        self.usual.failures / self.usual.outcomes.max(1.0)
    }

    pub fn load(&self) -> Requests {
        requests(self.usual.load / self.usual.span.max(QUARANTINE.0))
    }

    /// How much later than usual its recent requests were, and the standard error of that.
    pub fn delay(&self) -> Option<(Seconds, Seconds)> {
        let error = self.deviation() * (self.recent.variance + 1.0 / self.usual.served).sqrt();
        Some((seconds(self.recent.mean) - self.time()?, error))
    }

    pub fn is_late(&self) -> bool {
        self.delay().is_some_and(|(delay, error)| delay > error * LIKELY + JITTER)
    }

    /// Whether it has more in flight than chance explains.
    pub fn has_grown(&self) -> bool {
        self.in_flight.0 > self.load().0 + SURE * self.load().0.sqrt() + 1.0
    }

    /// Whether it is clearly far less late than this, by either measure.
    pub fn is_spared(&self, others: Lateness) -> bool {
        self.delay().zip(self.time()).is_some_and(|((delay, error), time)| {
            (delay + error * SURE) * 2.0
                < others.delay.min(time * others.stretch).max(others.delay / 4.0)
        })
    }

    /// Takes its times to be this many times what was learned.
    pub fn rescale(&mut self, factor: f64) {
        self.usual.time = self.usual.time * factor;
        self.usual.scatter *= factor * factor;
    }

    /// Takes its recent failures to be none of the load's doing.
    pub fn accept_failures(&mut self) {
        self.usual.outcomes = self.usual.outcomes.max(MEMORY.1);
        self.usual.failures =
            self.usual.outcomes * self.recent_failures.mean.max(self.failure_share());
    }

    /// Forgets what was measured just before an overload was noticed.
    pub fn cover(&mut self, bound: usize) {
        (self.bound, self.pending) = (Some(bound), Default::default());
    }

    fn weight(&self, now: Seconds) -> f64 {
        let memory = RECENT.1.max(self.time().unwrap_or_default());
        (1.0 - (-((now - self.seen) / memory)).exp()).max(1.0 / RECENT.0)
    }

    fn learn_time(&mut self, time: Seconds, now: Seconds) {
        self.recent.add(time.0, self.weight(now));
        self.recent_log.add(time.0.ln(), self.weight(now) / 2.0);
        let first = self.usual.served == 0.0;
        let step = if first { Seconds::ZERO } else { time - self.last_time };
        self.last_time = time;
        let sums =
            if self.usual.served < FIRST_SAMPLES { &mut self.usual } else { &mut self.pending[1] };
        sums.blend(
            1.0,
            Sums { served: 1.0, time, scatter: step.0 * step.0 / 2.0, ..Sums::default() },
        );
    }

    /// Lets time pass, and with it what was in quarantine.
    pub fn age(&mut self, elapsed: Seconds) {
        let length = QUARANTINE.0.max(self.time().unwrap_or_default() * QUARANTINE.1);
        let [older, newer] = &mut self.pending;
        newer.load += elapsed * self.in_flight.0;
        newer.span += elapsed;
        if newer.span < length {
            return;
        }
        let released = std::mem::replace(older, std::mem::take(newer));
        if self.bound.is_some() {
            self.pending = Default::default();
        } else if released.span > Seconds::ZERO {
            let keep = (-(released.span / MEMORY.0)).exp().max(1.0 - released.outcomes / MEMORY.1);
            self.usual.blend(keep, released);
            // Failures that have ended are forgotten at once, so that new ones are noticed.
            let most =
                (released.failures + SURE * (released.failures + 1.0).sqrt()) / released.outcomes;
            self.usual.failures = self.usual.failures.min(most * self.usual.outcomes);
        }
    }
}

/// One client's requests to one endpoint.
#[derive(Default)]
struct Client {
    /// The logarithm of its times over everyone's.
    cost: Recent,
    failure_streak: u32,
    seen: Seconds,
}

impl Client {
    /// How many times the endpoint's usual time its requests take.
    fn factor(&self) -> f64 {
        let doubt = LIKELY * self.cost.variance.sqrt();
        if self.cost.mean.abs() > ATYPICAL.ln().max(doubt) { self.cost.mean.exp() } else { 1.0 }
    }
}

#[derive(Default)]
pub struct Estimates {
    pub series: HashMap<SeriesId, Series>,
    clients: HashMap<(SeriesId, u32), Client>,
    /// The bound that covers an endpoint until something is known of it.
    pub default_bound: Option<usize>,
}

impl Estimates {
    pub fn entry(&mut self, id: SeriesId, now: Seconds) -> &mut Series {
        if self.series.len() >= MAX_SERIES && !self.series.contains_key(&id) {
            let worth =
                |series: &Series| series.usual.served.min(MEMORY.1) / (1.0 + (now - series.seen).0);
            let least = self.series.iter().min_by(|a, b| worth(a.1).total_cmp(&worth(b.1)));
            if let Some(id) = least.map(|(id, _)| *id) {
                self.series.remove(&id);
            }
        }
        let bound = self.default_bound.filter(|_| id.1 == Span::Answer);
        self.series.entry(id).or_insert_with(|| Series { bound, seen: now, ..Series::default() })
    }

    /// Learns from a sample. `None` if it says nothing of the upstream. `stalled` is whether a
    /// client that gives up on an endpoint that has never answered has met a failure.
    pub fn observe(&mut self, sample: Sample, stalled: bool) -> Option<Timing> {
        let (id, now) = ((sample.endpoint, sample.span()), sample.end());
        if self.clients.len() >= MAX_CLIENTS {
            let oldest = self.clients.values().map(|client| client.seen).fold(now, Seconds::min);
            self.clients.retain(|_, it| {
                it.seen > oldest + (now - oldest) * if it.factor() == 1.0 { 0.75 } else { 0.25 }
            });
        }
        self.entry(id, now);
        let (series, client) =
            (self.series.get_mut(&id)?, self.clients.entry((id, sample.client)).or_default());
        client.seen = now;
        let factor = client.factor();
        let usual = series.time().map(|time| (time * factor, series.deviation() * factor));
        let overdue = usual.map_or(stalled, |(time, deviation)| {
            sample.latency > time + deviation * SURE + PATIENCE
        });
        let expired = match sample.ending() {
            Ending::Abandoned if !overdue => return None,
            Ending::Abandoned | Ending::TimedOut => true,
            // A failure that took this long is the upstream's own timeout.
            Ending::Failed => usual.is_some() && overdue,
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
        let served = sample.ending() == Ending::Served;
        if served {
            let time = sample.latency.max(JITTER / 100.0);
            if series.time().is_some() {
                client.cost.add(time.0.ln() - series.recent_log.mean, 1.0 / (4.0 * RECENT.0));
            }
            series.costliest = client.factor().max(series.costliest * (1.0 - 1.0 / MEMORY.1));
            series.learn_time(time / client.factor(), now);
        }
        series.seen = now;
        Some(Timing {
            sample,
            usual: usual.filter(|_| served || expired),
            failure: f64::from(failed) - share,
            failure_variance: share * (1.0 - share),
            expired,
        })
    }

    /// The usual time of an answer, over all endpoints.
    pub fn normal_latency(&self) -> Option<Seconds> {
        let mut all = Sums::default();
        let answers = self.series.iter().filter(|(id, _)| id.1 == Span::Answer);
        answers.for_each(|(_, series)| all.blend(1.0, series.usual));
        (all.served > 0.0).then(|| all.time / all.served)
    }

    /// The bound that a series' times speak for. Where a whole stream counts, its answer does not.
    pub fn measured_by(&self, id: SeriesId) -> Option<usize> {
        let bound = |span| self.series.get(&(id.0, span)).and_then(|series| series.bound);
        bound(id.1).filter(|_| id.1 == Span::Stream || bound(Span::Stream).is_none())
    }

    pub fn members(&mut self, bound: usize) -> impl Iterator<Item = (&SeriesId, &mut Series)> {
        self.series.iter_mut().filter(move |(_, series)| series.bound == Some(bound))
    }

    /// Has the bound cover the free endpoints that may be causing this lateness, or suffering from it.
    pub fn enlist(&mut self, bound: usize, lateness: Lateness, since: Seconds) {
        for (id, series) in
            self.series.iter_mut().filter(|(_, it)| it.bound.is_none() && !it.cleared)
        {
            let (current, answer) = (series.seen >= since, id.1 == Span::Answer);
            // A quick one that is innocent soon shows it. A slow one could not.
            let quick = series.time().is_none_or(|time| time < lateness.delay * 2.0);
            let suspect = current && series.is_late() || answer && (series.has_grown() || quick);
            if suspect && !(current && series.is_spared(lateness)) {
                series.cover(bound);
            }
        }
    }
}
