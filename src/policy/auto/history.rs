//! The latest requests, each beside what is usual for its endpoint and its client.

use super::client::Client;
use super::series::{Series, Usual};
use super::tuning::*;
use crate::measure::endpoints::EndpointId;
use crate::measure::flights::Map;
use crate::measure::samples::{Ending, Sample, Samples, Span};
use crate::units::{Requests, Seconds, requests};
use std::ops::Range;

/// An endpoint's answers and its streams are timed apart.
pub type SeriesId = (EndpointId, Span);

/// What a request's time says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Served,
    /// It is in flight, so it takes at least this long.
    Open,
    /// It was given up when overdue, so it would have taken longer.
    Expired,
    /// It was given up sooner, but after the usual time.
    Left,
    Failed,
    /// Only that the upstream had the work.
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub sample: Sample,
    pub fate: Fate,
    /// These are as they stood when it was last looked up.
    pub usual: Option<Usual>,
    /// What its time is compared with. A cache's hits would only hide how its misses fare.
    pub timed: Option<Usual>,
    pub failure_share: f64,
    pub bound: Option<usize>,
    pub is_mature: bool,
}

impl Timing {
    pub fn new(sample: Sample, fate: Fate) -> Self {
        Self {
            sample,
            fate,
            usual: None,
            timed: None,
            failure_share: 0.0,
            bound: None,
            is_mature: false,
        }
    }

    pub fn series(&self) -> SeriesId {
        (self.sample.endpoint, self.sample.span())
    }

    pub fn weight(&self) -> f64 {
        self.sample.weight.into()
    }

    pub fn work(&self) -> Seconds {
        self.usual.map_or(UNKNOWN_TIME, |usual| usual.mean)
    }

    /// Its time in the upstream. One that was given up is taken to have stayed for as long as its place.
    pub fn stay(&self) -> Seconds {
        let is_answered = matches!(self.fate, Fate::Served | Fate::Failed);
        if is_answered { self.sample.latency } else { self.sample.held }
    }
}

pub type Timings<'a> = Vec<&'a Timing>;

pub fn select<'a>(timings: &[&'a Timing], picks: &dyn Fn(&Timing) -> bool) -> Timings<'a> {
    timings.iter().copied().filter(|it| picks(it)).collect()
}

pub fn began_in<'a>(timings: &[&'a Timing], span: &Range<Seconds>) -> Timings<'a> {
    select(timings, &|it| span.contains(&it.sample.start))
}

/// Over all the requests that these stand for.
pub fn sum(timings: &[&Timing], value: &dyn Fn(&Timing) -> f64) -> f64 {
    timings.iter().map(|it| it.weight() * value(it)).sum()
}

/// How many requests they are. One that is streamed may have two timings.
pub fn count(timings: &[&Timing]) -> f64 {
    let of = |span| sum(timings, &|it| f64::from(it.sample.span() == span));
    of(Span::Answer).max(of(Span::Stream))
}

#[derive(Default)]
pub struct History {
    pub series: Map<SeriesId, Series>,
    clients: Map<(SeriesId, u32), Client>,
    /// In the order that they ended, and then those in flight.
    timings: Vec<Timing>,
    /// The bound that covers an endpoint until something is known of it.
    pub default_bound: Option<usize>,
    pub has_served: bool,
}

impl History {
    pub fn entry(&mut self, id: SeriesId, now: Seconds) -> &mut Series {
        if self.series.len() >= MAX_SERIES && !self.series.contains_key(&id) {
            let worth =
                |it: &Series| (1.0 + it.sums.served.min(MEMORY.1)) / (1.0 + (now - it.seen).0);
            let least = self.series.iter().min_by(|a, b| worth(a.1).total_cmp(&worth(b.1)));
            if let Some(id) = least.map(|(id, _)| *id) {
                self.series.remove(&id);
            }
        }
        self.series.entry(id).or_insert_with(|| {
            let mut series = Series::default();
            (series.bound, series.seen) =
                (self.default_bound.filter(|_| id.1 == Span::Answer), now);
            series
        })
    }

    pub fn timings(&self, picks: &dyn Fn(&Timing) -> bool) -> Timings<'_> {
        self.timings.iter().filter(|it| picks(it)).collect()
    }

    pub fn members(&self, bound: usize) -> impl Iterator<Item = &Series> {
        self.series.values().filter(move |series| series.bound == Some(bound))
    }

    pub fn load(&self, bound: usize, of: fn(&Series) -> Requests) -> f64 {
        self.members(bound).map(of).sum::<Requests>().0
    }

    /// Whether any endpoint under the bound has been seen in calm, and can tell how late they all are.
    pub fn has_witness(&self, bound: usize) -> bool {
        self.members(bound).any(|series| series.is_mature)
    }

    /// `unqueued` gives a time under a bound as it would have been with no queue.
    pub fn observe(
        &mut self,
        seen: &Samples,
        now: Seconds,
        tolerated: f64,
        unqueued: &dyn Fn(usize, &Sample) -> Seconds,
    ) {
        self.timings.retain(|timing| timing.fate != Fate::Open);
        for sample in &seen.samples {
            let series = self.entry((sample.endpoint, sample.span()), sample.end());
            let bound = series.bound.filter(|_| !series.is_mature);
            let followed = bound.filter(|bound| self.has_witness(*bound));
            let fate = self.learn(sample, followed.map(|bound| unqueued(bound, sample)), tolerated);
            self.timings.extend(fate.map(|fate| Timing::new(*sample, fate)));
        }
        self.series.values_mut().for_each(|series| series.in_flight = Requests::ZERO);
        let is_orphan =
            |it: &&Timing| it.stay() > it.sample.latency && it.sample.start + it.stay() > now;
        for orphan in self.timings.iter().filter(is_orphan) {
            if let Some(series) = self.series.get_mut(&orphan.series()) {
                series.in_flight += requests(orphan.weight());
            }
        }
        for open in seen.census.iter().map(|census| census.open).filter(|open| open.weight > 0) {
            let series = self.entry((open.endpoint, open.span()), open.end());
            series.in_flight += requests(open.weight.into());
            self.timings.push(Timing::new(open, Fate::Open));
        }
    }

    /// `None` if it says nothing of the upstream.
    fn learn(
        &mut self,
        sample: &Sample,
        unqueued: Option<Seconds>,
        tolerated: f64,
    ) -> Option<Fate> {
        let (id, now) = ((sample.endpoint, sample.span()), sample.end());
        if self.clients.len() >= MAX_CLIENTS {
            let idle: Seconds = self.clients.values().map(|client| now - client.seen).sum();
            self.clients.retain(|_, client| now - client.seen < idle / MAX_CLIENTS as f64);
        }
        let series = self.series.get_mut(&id)?;
        let client = self.clients.entry((id, sample.client)).or_default();
        (client.seen, series.seen) = (now, now);
        let (served, least) = (sample.ending() == Ending::Served, JITTER / 100.0);
        if served {
            self.has_served = true;
            client.learn(sample, sample.latency.max(least), series);
        }
        let factor = client.factor(series);
        let usual = series.usual().map(|usual| usual.times(factor));
        let fate = fate(sample, usual, series, self.has_served);
        if matches!(fate, Fate::Left | Fate::Other) {
            return Some(fate);
        }
        if client.is_at_fault(fate == Fate::Failed, series) {
            return None;
        }
        sound_alarms(sample, fate, usual, series, tolerated.max(MANY_FAILURES));
        if served {
            series.quick.add(f64::from(sample.latency < series.time() * factor), 2.0 * HANDFUL);
            series.costliest = factor.max(series.costliest * (1.0 - 1.0 / MEMORY.1));
        }
        let time = served.then_some(unqueued.unwrap_or(sample.latency).max(least) / factor);
        series.learn(time, fate == Fate::Failed, unqueued.is_some());
        Some(fate)
    }

    /// Brings the timings up to what is now known of their endpoints and clients.
    pub fn look_up(&mut self, since: Seconds) {
        for it in self.timings.iter_mut().filter(|it| it.sample.end() + it.sample.held > since) {
            let (sample, id) = (it.sample, it.series());
            *it = Timing::new(sample, it.fate);
            if let Some(series) = self.series.get(&id) {
                let factor =
                    self.clients.get(&(id, sample.client)).map_or(1.0, |it| it.factor(series));
                it.usual = series.usual_or_guess().map(|usual| usual.times(factor));
                it.timed = match series.misses() {
                    Some(misses) => {
                        Some(misses.times(factor)).filter(|_| sample.latency > it.work())
                    }
                    None => it.usual,
                };
                it.failure_share = series.failure_share();
                (it.bound, it.is_mature) = (series.bound, series.is_mature);
            }
        }
    }

    /// Makes room. Of the old and the quick every second one goes, and the other stands for both.
    pub fn thin(&mut self, now: Seconds) {
        let mut ended = self.timings.iter().filter(|it| it.fate != Fate::Open).count();
        while ended > MAX_HISTORY {
            self.look_up(-Seconds::INFINITY);
            let staleness = |it: &Timing| {
                ((now - it.sample.end()) / (it.work() + TROUBLE) / it.weight()).max(0.0).sqrt()
            };
            let mean = self.timings.iter().take(ended).map(staleness).sum::<f64>() / ended as f64;
            let (mut turns, before) = (Map::<SeriesId, bool>::default(), self.timings.len());
            self.timings.retain_mut(|it| {
                if it.fate == Fate::Open || staleness(it) < mean {
                    return true;
                }
                let stays = turns
                    .entry(it.series())
                    .or_insert((it.sample.start + now).0.to_bits().count_ones() & 1 == 0);
                (*stays, it.sample.weight) = (!*stays, it.sample.weight.saturating_mul(2));
                *stays && now - it.sample.end() < MEMORY.0 * 2.0
            });
            ended =
                if self.timings.len() < before { ended - (before - self.timings.len()) } else { 0 };
        }
    }
}

fn fate(sample: &Sample, usual: Option<Usual>, series: &mut Series, has_served: bool) -> Fate {
    let is_overdue = usual.is_some_and(|usual| sample.latency > usual.at(SURE) + PATIENCE);
    let is_abandoned = sample.ending() == Ending::Abandoned;
    series.abandoned = if is_abandoned { series.abandoned.saturating_add(1) } else { 0 };
    // Some clients always give up early, or on a long poll. In a stall all do, on what used to answer.
    let has_stalled = f64::from(series.abandoned) > HANDFUL.max(series.in_flight.0 / 4.0)
        && sample.latency > usual.map_or(Seconds::ZERO, |usual| usual.mean).max(UNNOTICED * 2.0)
        && (usual.is_some() || !has_served);
    match sample.ending() {
        Ending::Served => Fate::Served,
        // Many streams are meant to run until their client leaves.
        Ending::Abandoned if sample.span() == Span::Stream && series.bound.is_none() => Fate::Other,
        Ending::Abandoned if is_overdue || has_stalled => Fate::Expired,
        Ending::Abandoned if usual.is_some_and(|usual| sample.latency > usual.mean) => Fate::Left,
        Ending::TimedOut => Fate::Expired,
        // A failure that took this long is the upstream's own timeout.
        Ending::Failed if is_overdue => Fate::Expired,
        Ending::Failed => Fate::Failed,
        Ending::Abandoned | Ending::Declined | Ending::Open => Fate::Other,
    }
}

fn sound_alarms(
    sample: &Sample,
    fate: Fate,
    usual: Option<Usual>,
    series: &mut Series,
    tolerated: f64,
) {
    // Where failures are usual, chance makes longer runs of them.
    let share = series.failure_share();
    let enough = FAILURES * (1.0 + share * (1.0 - share) / tolerated);
    series
        .failing
        .add((f64::from(fate == Fate::Failed) - share - tolerated) / enough, sample.start);
    let deviations = match (fate, usual) {
        (Fate::Expired, _) => SURE,
        (Fate::Served, Some(usual)) if series.misses().is_some() && sample.latency < usual.mean => {
            return;
        }
        (Fate::Served, Some(usual)) => {
            let most = if sample.latency > usual.mean + TROUBLE / 2.0 { SURE } else { 0.0 };
            let over = sample.latency.0.sqrt() / usual.root - 1.0 - usual.error() / 2.0;
            (over / usual.spread).min(most).max(-SURE)
        }
        _ => 0.0,
    };
    series.late.add((deviations - LATENESS.0) / LATENESS.1, sample.start);
}
