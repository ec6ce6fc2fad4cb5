//! The latest requests to a set of endpoints, in the order that they ended.

use super::estimate::{Estimates, Map, SeriesId, Timing};
use super::level::usual_time;
use super::tuning::*;
use crate::units::{Requests, Seconds, requests};
use std::collections::VecDeque;

#[derive(Default)]
pub struct Log(VecDeque<Timing>);

impl Log {
    pub fn add(&mut self, timing: Timing) {
        self.0.push_front(timing);
        self.0.truncate(LOG_LENGTH);
    }

    /// The newest first.
    pub fn iter(&self) -> impl Iterator<Item = &Timing> + Clone {
        self.0.iter()
    }

    /// Those to the endpoints that a bound now covers.
    pub fn under(&self, bound: usize, estimates: &Estimates) -> Self {
        Self(self.iter().filter_map(|timing| estimates.restate(timing, bound)).collect())
    }

    /// `since`, or later if it no longer reaches that far back.
    pub fn reach(&self, since: Seconds) -> Seconds {
        self.0.get(LOG_LENGTH - 1).map_or(since, |oldest| oldest.sample.end().max(since))
    }

    pub fn ended_after(&self, since: Seconds) -> impl Iterator<Item = &Timing> + Clone {
        self.iter().take_while(move |timing| timing.sample.end() > since)
    }

    pub fn usual(&self) -> Seconds {
        usual_time(self.iter().take(LOG_LENGTH / 2))
    }

    /// The usual time, with each request weighted by its own.
    pub fn long(&self) -> Seconds {
        let works =
            || self.iter().take(LOG_LENGTH / 2).filter(|it| !it.partial).map(|it| it.work.0);
        Seconds::new(
            works().map(|work| work * work).sum::<f64>() / works().sum::<f64>().max(JITTER.0),
        )
    }

    /// The workers that the requests which ended since then kept busy.
    pub fn busy(&self, since: Seconds, now: Seconds) -> Requests {
        let since = self.reach(since);
        busy(self.ended_after(since), now - since)
    }
}

/// The workers that these requests, which ended in `span`, kept busy.
pub fn busy<'a>(timings: impl Iterator<Item = &'a Timing>, span: Seconds) -> Requests {
    let done = timings.filter(|it| (it.is_served() || it.cancelled) && !it.partial);
    requests(
        done.map(|it| it.work * f64::from(it.sample.weight)).sum::<Seconds>() / span.max(JITTER),
    )
}

/// A fair sample of any number of requests.
#[derive(Default)]
pub struct Cohort {
    pub timings: Vec<Timing>,
    /// One request in two to this power is kept.
    halvings: u32,
    count: u32,
}

impl Cohort {
    pub fn add(&mut self, mut timing: Timing) {
        self.count = self.count.wrapping_add(1);
        if self.count.trailing_zeros() < self.halvings {
            return;
        }
        timing.sample.weight = timing.sample.weight.saturating_mul(1 << self.halvings);
        self.timings.push(timing);
        if self.timings.len() >= LOG_LENGTH / 2 && self.halvings < 16 {
            self.halvings += 1;
            self.timings = self.timings.iter().step_by(2).copied().collect();
            self.timings
                .iter_mut()
                .for_each(|it| it.sample.weight = it.sample.weight.saturating_mul(2));
        }
    }

    /// Leaves out the endpoints of which only the quick requests have come back. Those that have, in
    /// the `span` that they are from, must account for most of what the endpoint has in flight.
    pub fn representative(
        &self,
        span: Seconds,
        bound: usize,
        estimates: &Estimates,
    ) -> Vec<Timing> {
        let mut times = Map::<SeriesId, Seconds>::default();
        for timing in &self.timings {
            let time = if timing.cancelled { timing.work } else { timing.sample.latency };
            *times.entry(timing.series()).or_default() += time * f64::from(timing.sample.weight);
        }
        times.retain(|id, time| {
            let in_flight = estimates.series.get(id).map_or(0.0, |series| series.in_flight.0);
            *time >= span * (in_flight - in_flight.sqrt()) * ACCOUNTED
        });
        let kept =
            self.timings.iter().filter(|it| !it.cancelled && times.contains_key(&it.series()));
        kept.filter_map(|timing| estimates.restate(timing, bound)).collect()
    }
}
