//! Fits [`Curve`]s to the requests of the endpoints under one bound, one slice of time after another.
//!
//! A request belongs to the slice that it was let in during. Slices whose requests are still coming
//! back are read again at each step, from the curves as the last finished slice left them.

use super::curve::{Belief, Curve};
use super::history::{Fate, History, Timing, began_in, count, select, sum};
use super::model::{Conditions, Forecast, SHARINGS, Sharing};
use super::reading;
use super::timeline::Timeline;
use super::tuning::*;
use super::vitals::Vitals;
use crate::measure::samples::Span;
use crate::units::{Seconds, seconds};
use std::ops::Range;

pub struct Slice {
    pub span: Range<Seconds>,
    /// The requests that were let in, and the load that they met.
    pub count: f64,
    pub load: f64,
    /// Whether enough of them are back to go by.
    pub is_read: bool,
    pub forecasts: [(f64, Forecast); SHARINGS.len()],
    /// The reading of their failures.
    pub failing: f64,
}

/// What is believed before any request is read.
#[derive(Clone, Copy)]
pub struct Prior {
    pub since: Seconds,
    /// How far the usual times may be off, in the logarithm.
    pub doubt: f64,
    /// The workers, and how far they may be off. `None` if there was a calm to go by.
    pub workers: Option<(f64, f64)>,
}

#[derive(Clone)]
struct Fit {
    until: Seconds,
    times: Curve,
    /// Failures follow the same formula: beyond the workers, successes stop growing with load.
    failures: Option<Curve>,
    /// Fading sums of usual time and of requests, and of time in flight and of time.
    mix: (Seconds, f64),
    load: (Seconds, Seconds),
}

pub struct Estimate {
    pub prior: Prior,
    /// `None` if all is to be read again.
    finished: Option<Fit>,
    pub reads_failures: bool,
    /// The odds that other proxies share the workers.
    among: f32,
    /// Whether a cut has helped, so that the endpoints cannot be apart.
    pub is_one_resource: bool,
    pub slices: Vec<Slice>,
    /// How many of them the last step read.
    pub unfinished: usize,
    pub times: Belief,
    pub failures: Belief,
    /// The mean usual time.
    pub mix: Seconds,
    pub vitals: Vitals,
}

impl Estimate {
    pub fn new(prior: Prior) -> Self {
        let (slices, times, failures, vitals) = Default::default();
        let (finished, reads_failures, mix) = (None, false, UNKNOWN_TIME);
        Self {
            prior,
            finished,
            reads_failures,
            among: 0.0,
            is_one_resource: false,
            slices,
            unfinished: 0,
            times,
            failures,
            mix,
            vitals,
        }
    }

    /// This share of the load has joined or left. All is read again if that can be done, or `must` be.
    pub fn regroup(&mut self, share: f64, must: bool, now: Seconds) {
        let earliest = now - self.vitals.width * SLICES.1 as f64;
        if self.prior.since > earliest || must {
            (self.finished, self.prior.since) = (None, self.prior.since.max(earliest));
            self.slices.clear();
        } else if let Some(fit) = &mut self.finished {
            for curve in [&mut fit.times].into_iter().chain(&mut fit.failures) {
                curve.shift((share.min(REGROUPED) as f32, 0.0), (0.0, 0.0), self.among);
            }
            // What the latest slices were taken to show no longer holds.
            if share >= REGROUPED {
                fit.until = fit.until.min(now - self.vitals.width * SLICES.0);
                self.prior.since = fit.until;
                self.slices.clear();
            }
        }
    }

    /// There is no knee under this load.
    pub fn rule_out(&mut self, load: f64) {
        for curve in self
            .finished
            .iter_mut()
            .flat_map(|it| [&mut it.times].into_iter().chain(&mut it.failures))
        {
            curve.shift((0.5, 0.5), (0.0, 0.0), 0.0);
            curve.expect(load, &|workers| if workers < load { 1e-9 } else { 1.0 });
        }
    }

    pub fn oldest(&self) -> Seconds {
        self.slices.first().map_or(self.prior.since, |slice| slice.span.start)
    }

    /// The likeliest of the latest forecasts.
    pub fn forecast(&self) -> Forecast {
        let latest = self.slices.last().into_iter().flat_map(|slice| slice.forecasts);
        latest.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default().1
    }

    fn begin(&self, history: &History, bound: usize) -> Fit {
        let mut times = Curve::new(self.prior.doubt, &SHARINGS);
        let calm = history.load(bound, |it| it.load() * f64::from(it.is_mature));
        match self.prior.workers {
            Some((workers, doubt)) => times.expect(workers, &|it| {
                (-((it / workers).ln() / doubt).powi(2) / 2.0).exp() + MISTAKEN * doubt.powi(2)
            }),
            None => times.expect(calm, &|it| {
                (it / (calm.abs() * SPARE_IN_CALM)).min(1.0).powi(16).max(1e-3)
            }),
        }
        let (mix, load) = Default::default();
        Fit { until: self.prior.since, times, failures: None, mix, load }
    }

    pub fn step(&mut self, history: &mut History, bound: usize, now: Seconds) {
        history.look_up(self.oldest());
        let (horizon, own) = (now - UNREPORTED, history.timings(&|it| it.bound == Some(bound)));
        self.vitals.measure(&own, horizon);
        let calm = history.load(bound, |it| it.load());
        self.among = (AMONG.0 + AMONG.1 / (1.0 + (calm / AMONG.2).powi(4))) as f32;
        let mut fit = self.finished.clone().unwrap_or_else(|| self.begin(history, bound));
        if self.reads_failures {
            fit.failures.get_or_insert_with(|| Curve::new(0.0, &[Sharing::Cpu]));
        }
        let from = fit.until;
        let own =
            select(&own, &|it| it.fate == Fate::Open || it.sample.end() + it.sample.held >= from);
        let places = if self.reads_failures { &own[..] } else { &[] };
        let timelines =
            [Timeline::new(&own, Timing::stay), Timeline::new(places, |it| it.sample.held)];
        self.slices.retain(|slice| slice.span.end <= from);
        self.slices.drain(..self.slices.len().saturating_sub(SLICES.1));

        let width = self.vitals.width.max((horizon - from) / SLICES.1 as f64);
        let (mut is_finished, has_witness) = (true, history.has_witness(bound));
        self.unfinished = 0;
        while fit.until + width / 4.0 < horizon {
            let span = fit.until..(fit.until + width).min(horizon);
            let began = began_in(&own, &span);
            let slice = self.read(&mut fit, &timelines, &began, span, has_witness);
            self.slices.push(slice);
            is_finished &= fit.until < horizon && began.iter().all(|it| it.fate != Fate::Open)
                || horizon - fit.until > width * SLICES.0;
            match is_finished {
                true => self.finished = Some(fit.clone()),
                false => self.unfinished += 1,
            }
        }
        self.failures = fit.failures.as_ref().map(Curve::belief).unwrap_or_default();
    }

    fn read(
        &mut self,
        fit: &mut Fit,
        [loads, places]: &[Timeline; 2],
        began: &[&Timing],
        span: Range<Seconds>,
        has_witness: bool,
    ) -> Slice {
        let (length, count) = (span.end - span.start, count(began));
        fit.until = span.end;
        let working = select(began, &|it| it.fate != Fate::Failed);
        let keep = 1.0 / (1.0 + count / MIX_MEMORY);
        fit.mix.0 = fit.mix.0 * keep + seconds(sum(&working, &|it| it.work().0));
        fit.mix.1 = fit.mix.1 * keep + super::history::count(&working);
        self.mix = if fit.mix.1 > 1e-3 { fit.mix.0 / fit.mix.1 } else { self.mix };
        // Its own slice counts for half, as its requests raise the mean by being slow.
        let own = loads.during(&span);
        let mean = (fit.load.0 + own / 2.0) / (fit.load.1 + length / 2.0);
        let keep = 1.0 / (1.0 + (count / LOAD_MEMORY).max(length.0));
        fit.load = ((fit.load.0 + own) * keep, (fit.load.1 + length) * keep);
        let mix = self.mix;
        let met = |timeline: &Timeline, timings: &[&Timing]| {
            let [at_entry, through @ ..] = [0.0, 1.0, 3.0, 5.0].map(|sixths| match timings {
                [] => timeline.at(span.end),
                _ => timeline.met(timings, sixths / 6.0),
            });
            Conditions { at_entry, through, mean, mix }
        };

        // Where evidence comes slowly, it must last longer.
        let time = length / (self.vitals.width / (UNNOTICED * 0.4)).max(1.0).sqrt();
        fit.times.pass(time, self.among);
        if self.is_one_resource {
            fit.times.rule_out(Sharing::Apart);
        }
        // A wait stretches quick requests more than slow ones, so they are read in classes.
        let class = |it: &Timing| match it.sample.span() {
            Span::Stream => 2.0,
            Span::Answer => ((it.work() / mix).log2() / 2.0 + 0.75).floor().clamp(-2.0, 1.0),
        };
        let (mut is_read, believed) = (false, self.forecast().slowdown);
        for kind in -2..=2 {
            let alike =
                select(began, &|it| class(it) == f64::from(kind) && it.is_mature >= has_witness);
            if let Some(reading) = reading::of_times(&alike) {
                fit.times.update(&reading, &met(loads, &alike), believed);
                is_read |= reading.served > 0.5;
            }
        }
        let mut failing = 0.0;
        if let Some(curve) = &mut fit.failures {
            curve.pass(time, 0.0);
            if let Some(reading) = reading::of_failures(began) {
                let met = met(places, began);
                curve.update(&reading, &Conditions { through: [met.at_entry; 3], ..met }, 0.0);
                failing = reading.value;
            }
        }
        self.times = fit.times.belief();
        let met = met(loads, began);
        let forecasts = self.times.forecasts(&met);
        Slice { span, count, load: met.at_entry, is_read, forecasts, failing }
    }
}
