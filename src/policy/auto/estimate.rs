//! How each request compares with what is usual for its endpoint and its client.

use super::series::{Recent, Series, Sums, Usual};
use super::tuning::*;
use crate::measure::endpoints::EndpointId;
use crate::measure::samples::{Ending, Sample, Span};
use crate::units::{Requests, Seconds, requests};

/// With a fixed hash, so that a simulation repeats exactly. Its keys are hashes already, and few.
pub type Map<K, V> = hashbrown::HashMap<K, V, foldhash::fast::FixedState>;

/// An endpoint's answers and its streams are timed apart.
pub type SeriesId = (EndpointId, Span);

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

    pub fn is_overdue(&self) -> bool {
        self.expired
            || self.usual.is_some_and(|usual| self.sample.latency > usual.at(SURE) + PATIENCE)
    }

    pub fn is_served(&self) -> bool {
        self.sample.ending() == Ending::Served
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
        self.series.entry(id).or_insert_with(|| Series::new(bound, now))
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
        series.learn_outcome(failed, now);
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
        let was_calm = self.members(bound).any(|(_, it)| it.is_mature());
        for (id, series) in self.series.iter_mut().filter(|(_, it)| it.bound.is_none()) {
            let (current, answer) =
                (series.seen >= since, id.1 == Span::Answer && !streamed.contains(&id.0));
            let is_within = |most: Seconds| series.time().is_none_or(|time| time < most);
            // A quick one that is innocent soon shows it. A slow one could not.
            let suspect = current && series.is_late() || answer && is_within(lateness.delay * 2.0);
            let suspect = suspect && !(current && series.is_spared(lateness));
            // Where requests pile up or time out, the late ones do not come back.
            let is_new = was_calm && !series.is_mature();
            let piles_up = (series.has_grown() || is_new && series.in_flight > Requests::ZERO)
                && !(current && is_within(lateness.delay / 2.0));
            let times_out = current && series.abandoned > 0 && series.recent_failures.mean > 0.5;
            if (suspect || answer && piles_up) && !series.cleared || answer && times_out {
                series.cover(bound);
            }
        }
    }
}
