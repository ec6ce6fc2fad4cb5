//! How an upstream behaves at one level of load.
//!
//! ```text
//! ratio = latency / usual time        1 with no queue
//! busy  = requests in flight / ratio  the upstream's busy workers, by Little's law
//! ```
//!
//! A queue for workers delays every request alike, and a shared CPU stretches every one alike. Both
//! are fitted, and the better gives the ratio. Many quick requests then measure it for a few slow ones.

use super::estimate::{Lateness, SeriesId, Timing};
use super::series::Usual;
use super::tuning::*;
use crate::units::{Requests, Seconds, requests, seconds};

#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub load: Requests,
    pub busy: Requests,
    pub ratio: f64,
    /// The standard error of the ratio, and the part of it that more requests would not remove.
    pub error: f64,
    pub doubt: f64,
    pub lateness: Lateness,
    /// As a share of the stretched time.
    pub stretch_error: f64,
    /// Of the delay that fits best, whether or not a stretch fits better.
    pub delay: (Seconds, Seconds),
    /// Means over the requests.
    pub latency: Seconds,
    pub usual: Seconds,
    pub outcomes: Outcomes,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcomes {
    pub all: f64,
    pub served: f64,
    pub expired: f64,
    /// Beyond the usual.
    pub failures: f64,
    failure_variance: f64,
}

impl Outcomes {
    pub fn add(&mut self, timing: &Timing) {
        let whole = f64::from(!timing.partial && !timing.cancelled);
        self.all += whole;
        self.served += whole * f64::from(timing.is_served());
        self.expired += f64::from(timing.expired);
        self.failures += timing.failure;
        self.failure_variance += timing.failure_variance;
    }

    /// The share that failed, beyond the usual.
    pub fn failing(&self) -> f64 {
        self.failures / self.all.max(1.0)
    }

    /// Whether more has failed than is tolerated, and than chance explains.
    pub fn are_failing(&self, tolerated: f64) -> bool {
        self.failures >= FAILURES + SURE * self.failure_variance.sqrt()
            && self.failures - LIKELY * self.failures.sqrt() > tolerated * self.all
    }

    /// The same, for failures that came at once. Those that expired show in the latency.
    pub fn fail_promptly(&self, tolerated: f64) -> bool {
        Self { failures: self.failures - self.expired, ..*self }.are_failing(tolerated)
    }

    /// Whether the share that failed is far under this one, and not by the chance of the usual failures.
    pub fn fail_far_less_than(&self, share: f64) -> bool {
        self.failing() <= share / 3.0
            && share * self.all - self.failures >= SURE * self.failure_variance.sqrt()
    }

    pub fn mostly_expired(&self) -> bool {
        self.expired > self.served
    }
}

/// One way of being late, fitted by least squares to the roots of the times.
#[derive(Default)]
struct Fit {
    value: f64,
    error: f64,
    doubt: f64,
    misfit: f64,
}

/// `expected` gives a request's root at a value, and its slope. `scatter` is how far it may be off.
fn fit(
    timed: &[(f64, Usual)],
    start: f64,
    expected: &dyn Fn(&Usual, f64) -> (f64, f64),
    scatter: &dyn Fn(&Usual, f64) -> f64,
) -> Fit {
    let mut fit = Fit { value: start, ..Fit::default() };
    for _ in 0..5 {
        let (mut pull, mut information, mut doubt, mut misfit, mut width) =
            (0.0, 0.0, 0.0, 0.0, 0.0);
        for (root, usual) in timed {
            let ((expected, slope), scatter) =
                (expected(usual, fit.value), scatter(usual, fit.value));
            let (miss, slope) = ((root - expected) / scatter, slope / scatter);
            pull += miss * slope;
            information += slope * slope;
            doubt += slope.abs() / usual.count.sqrt();
            misfit += miss * miss;
            width += 2.0 * scatter.ln();
        }
        let (count, step) = (timed.len() as f64, pull / information);
        let misfit = ((misfit - step * pull + 1.0) / count).max(1.0);
        let error = (misfit / information).sqrt();
        fit = Fit {
            value: fit.value + step,
            error,
            doubt: doubt / information,
            misfit: misfit.ln() + width / count,
        };
    }
    fit
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// The mean usual time of these requests.
pub fn usual_time<'a>(timings: impl Iterator<Item = &'a Timing>) -> Seconds {
    let whole = timings.filter(|it| !it.partial && (it.is_served() || it.expired || it.cancelled));
    mean(whole.map(|it| it.work.0)).map_or(UNKNOWN_TIME, seconds)
}

/// The level of each series that has timings here.
pub fn by_series(timings: &[Timing]) -> Vec<(SeriesId, Level)> {
    let mut sorted: Vec<Timing> = timings.iter().filter(|it| it.usual.is_some()).copied().collect();
    sorted.sort_unstable_by_key(|timing| (timing.sample.endpoint, timing.sample.span() as u8));
    let level = |own: &[Timing]| {
        let first = own.first()?;
        Some((first.series(), Level::of(own, Requests::ZERO, first.work)))
    };
    sorted.chunk_by(|a, b| a.series() == b.series()).filter_map(level).collect()
}

impl Level {
    /// `load` stands in for the requests in flight if none of these met a bound. `usual` is the mean
    /// usual time of the mix that they are from, which a few requests cannot tell.
    pub fn of(timings: &[Timing], load: Requests, usual: Seconds) -> Self {
        let mut outcomes = Outcomes::default();
        timings.iter().for_each(|timing| outcomes.add(timing));
        let whole = || timings.iter().filter(|it| !it.partial && (it.is_served() || it.expired));
        let latency = seconds(mean(whole().map(|it| it.sample.latency.0)).unwrap_or(0.0));
        let load = mean(timings.iter().map(|it| it.sample.load.0).filter(|load| *load > 0.0))
            .map_or(load, requests);
        let unknown = Self {
            load,
            ratio: 1.0,
            error: 1.0,
            stretch_error: 1.0,
            latency,
            usual,
            outcomes,
            ..Self::default()
        };
        let timed: Vec<_> =
            timings.iter().filter_map(|it| Some((it.sample.latency.0.sqrt(), it.usual?))).collect();
        if timed.is_empty() {
            return unknown;
        }
        let usual = usual.0;

        let noise = |usual: &Usual| usual.root * usual.spread;
        let delayed = |usual: &Usual, delay: f64| {
            (usual.root.powi(2) + delay).max(usual.root.powi(2) / 16.0).sqrt()
        };
        let delay = fit(
            &timed,
            0.0,
            &|usual, delay| (delayed(usual, delay), 0.5 / delayed(usual, delay)),
            // The delay itself varies from one request to the next.
            &|usual, delay| {
                (noise(usual) * usual.root).hypot((delay.abs() + JITTER.0 / 2.0) * PRIOR_SPREAD)
                    / delayed(usual, delay)
            },
        );
        let stretch = fit(
            &timed,
            1.0,
            &|usual, factor| (usual.root * factor, usual.root),
            &|usual, factor| noise(usual) * factor.max(0.1),
        );
        // The starts of streams show a wait for a place, and nothing of how long one is held.
        let is_partial = timings.iter().any(|it| it.partial) && outcomes.all < ROUND.0;
        let (ratio, error, doubt) = match is_partial || delay.misfit <= stretch.misfit {
            true => (1.0 + delay.value / usual, delay.error / usual, delay.doubt / usual),
            false => (
                stretch.value.powi(2),
                2.0 * stretch.value * stretch.error,
                2.0 * stretch.value * stretch.doubt,
            ),
        };
        let (ratio, stretch_error) = (ratio.max(0.05), 2.0 * stretch.error / stretch.value);
        let lateness = Lateness {
            delay: seconds(delay.value.max(usual * (ratio - 1.0))),
            stretch: stretch.value.powi(2) - 1.0,
        };
        Self {
            busy: load / ratio.max(1.0),
            ratio,
            error: error.hypot(doubt),
            doubt,
            lateness,
            stretch_error,
            delay: (seconds(delay.value), seconds(delay.error)),
            ..unknown
        }
    }

    /// The requests in flight that keep `busy` workers busy, with a short queue before them.
    pub fn full(&self, busy: Requests) -> Requests {
        let usual = self.usual;
        let slack = (usual * SLACK.0.max(LIKELY * self.doubt)).within(JITTER, SLACK.1);
        busy * (1.0 + slack / usual) + SLACK.2
    }

    /// For the level of one series: its lateness, so many standard errors up.
    pub fn lateness_give_or_take(&self, errors: f64) -> Lateness {
        let stretch = self.ratio - 1.0 + errors * self.error;
        Lateness { delay: self.usual * stretch, stretch }
    }

    pub fn is_quicker_than_usual(&self) -> bool {
        self.ratio + SURE * self.error < 1.0 - PRECISION.0
    }

    pub fn is_slower_than_usual(&self) -> bool {
        self.ratio > 1.0 + LIKELY * self.error && self.usual * (self.ratio - 1.0) > JITTER / 2.0
    }

    /// Whether its requests were clearly later than the other's, whatever the mix of each.
    pub fn is_later_than(&self, other: &Self) -> bool {
        let lead = ((1.0 + self.lateness.stretch) / (1.0 + other.lateness.stretch)).ln();
        let (longer, error) =
            (self.delay.0 - other.delay.0, seconds(self.delay.1.0.hypot(other.delay.1.0)));
        lead > (LIKELY * self.stretch_error.hypot(other.stretch_error)).max(1.5 * PRECISION.0)
            || lead > 0.0 && longer > (error * SURE).max(self.delay.0 * (1.0 - CUT)).max(JITTER)
    }

    /// Whether it is time to act on it as it is, having measured for this long.
    pub fn has_lasted(&self, span: Seconds) -> bool {
        let patience = if self.is_usable() { UNNOTICED } else { LONG_WAIT.1 };
        span > (self.latency * PRECISION.1).max(patience)
    }

    pub fn is_usable(&self) -> bool {
        self.stretch_error <= NOTABLE
    }

    /// Whether it rests on enough requests to compare it with another.
    pub fn is_precise(&self) -> bool {
        self.outcomes.all >= ROUND.0 && self.stretch_error <= PRECISION.0
    }
}
