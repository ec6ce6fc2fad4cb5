//! The latest requests to a set of endpoints, in the order that they ended.

use super::estimate::{Estimates, SeriesId, Timing};
use super::level::usual_time;
use super::tuning::*;
use crate::units::{Requests, Seconds, requests};
use hashbrown::HashMap;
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
        let restated =
            |timing: &Timing| Timing { partial: estimates.is_partial(timing.series()), ..*timing };
        Self(
            self.iter()
                .filter(|it| estimates.bound(it.series()) == Some(bound))
                .map(restated)
                .collect(),
        )
    }

    /// The endpoints' usual times have changed, or some have left.
    pub fn restate(&mut self, bound: usize, estimates: &Estimates) {
        *self = self.under(bound, estimates);
        for timing in self.0.iter_mut().filter(|timing| timing.usual.is_some()) {
            let usual = estimates.series.get(&timing.series()).and_then(|series| series.usual());
            timing.usual = usual.map(|usual| usual.times(timing.factor));
        }
    }

    /// `since`, or later if it no longer reaches that far back.
    pub fn reach(&self, since: Seconds) -> Seconds {
        self.0.get(LOG_LENGTH - 1).map_or(since, |oldest| oldest.sample.end().max(since))
    }

    pub fn ended_after(&self, since: Seconds) -> impl Iterator<Item = &Timing> {
        self.iter().take_while(move |timing| timing.sample.end() > since)
    }

    pub fn started_in(&self, from: Seconds, until: Seconds) -> Vec<Timing> {
        self.ended_after(from)
            .filter(|it| (from..until).contains(&it.sample.start))
            .copied()
            .collect()
    }

    pub fn usual(&self) -> Seconds {
        usual_time(self.iter().take(LOG_LENGTH / 2))
    }

    /// The workers that the requests served in this time kept busy.
    pub fn busy(&self, since: Seconds, until: Seconds) -> Requests {
        let since = self.reach(since);
        let served = self
            .ended_after(since)
            .filter(|it| it.sample.end() <= until && it.is_served() && !it.partial);
        let work: Seconds = served.map(|it| it.work() * f64::from(it.sample.weight)).sum();
        requests(work / (until - since).max(JITTER))
    }
}

/// Leaves out the endpoints of which only the quick requests have come back. Those that have, in
/// the `span` that they are from, must account for most of what the endpoint has in flight.
pub fn representative(
    mut timings: Vec<Timing>,
    span: Seconds,
    estimates: &Estimates,
) -> Vec<Timing> {
    let mut times = HashMap::<SeriesId, Seconds>::new();
    for timing in &timings {
        *times.entry(timing.series()).or_default() +=
            timing.sample.latency * f64::from(timing.sample.weight);
    }
    times.retain(|id, time| {
        let in_flight = estimates.series.get(id).map_or(0.0, |series| series.in_flight.0);
        *time >= span * (in_flight - in_flight.sqrt()) * ACCOUNTED
    });
    timings.retain(|timing| times.contains_key(&timing.series()));
    timings
}
