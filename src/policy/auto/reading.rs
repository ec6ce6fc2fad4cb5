//! How much worse than usual some requests fared, and how well that is known.
//!
//! Requests that are still in flight count, as taking at least as long as they have. Without them
//! the quick ones, which come back first, would make every queue seem shorter than it is.

use super::history::{Fate, Timing, select, sum};
use super::tuning::*;
use crate::measure::samples::Span;
use crate::units::{Seconds, seconds};

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// A logarithm: of the time over the usual time, or of the usual share of successes over the actual.
    pub value: f64,
    pub variance: f64,
    /// How much higher it may turn out, once those in flight are back.
    pub headroom: f64,
    /// The requests' usual time. Infinite where a wait for a worker adds nothing, as to a stream.
    pub usual: Seconds,
    /// For how long they have been in flight.
    pub life: Seconds,
    /// Shares of them.
    pub expired: f64,
    pub served: f64,
}

/// Of a normal distribution, `-ln P(more than z)` is close to `(z + 1.5)² / 3.3`.
const TAIL: (f64, f64) = (1.5, 3.3);

/// Its root over the usual one.
fn root(timing: &Timing) -> f64 {
    timing.timed.map_or(1.0, |usual| timing.sample.latency.0.sqrt().max(1e-3) / usual.root)
}

/// The most likely stretch of these requests' times.
pub fn of_times(timings: &[&Timing]) -> Option<Reading> {
    let is_timed =
        |it: &Timing| it.timed.is_some() && !matches!(it.fate, Fate::Failed | Fate::Other);
    let timed = select(timings, &is_timed);
    let is_stream = timed.first()?.sample.span() == Span::Stream;
    let back = select(&timed, &|it| it.fate == Fate::Served);
    let (all, served) = (sum(&timed, &|_| 1.0), sum(&back, &|_| 1.0).abs());
    let mean = |value: &dyn Fn(&Timing) -> f64| sum(&timed, value) / all;

    // Behind a long queue, times scatter as the wait does and no longer as they did in calm.
    let of_back = sum(&back, &root) / served;
    let least = mean(&|it| if it.fate == Fate::Served { root(it) } else { root(it).max(of_back) });
    let own = least.powi(-2).min(1.0);
    let spread = |it: &Timing| {
        let calm = it.timed.map_or(0.0, |usual| usual.spread);
        (own * calm).hypot((1.0 - own) * SPREAD.0).max(SPREAD.1)
    };
    // So how much longer those in flight will take is then judged by how those that are back differ.
    let scatter = (sum(&back, &|it| (root(it) / of_back - 1.0).powi(2)) / served).sqrt();
    let (trust, seen) =
        (own.powi(3), if back.len() >= 4 { scatter * TAIL.0 } else { SPREAD.1 / 2.0 });
    let reach = |spread: f64| spread * trust + spread.min(seen) * (1.0 - trust);

    // Thinned requests stand for more than they tell.
    let told = if back.is_empty() { 1.0 } else { back.len() as f64 / served };
    let precision = |it: &Timing| told / spread(it).powi(2);
    let bounds = timed.iter().filter(|it| it.fate != Fate::Served).map(|it| {
        let edge = root(it).ln() + reach(spread(it)) * (spread(it) / 2.0 + TAIL.0);
        (edge, 2.0 * it.weight() * precision(it) / TAIL.1)
    });
    let roots = sum(&back, &|it| root(it) * precision(it));
    let (half, curvature) = most_likely(roots, sum(&back, &precision), &bounds.collect::<Vec<_>>());

    let usual = seconds(mean(&|it| it.timed.map_or(0.0, |usual| usual.mean.0.ln())).exp());
    let jitter = (1.0 + (JITTER / usual / (2.0 * half.max(0.0)).exp()).min(3.0)).ln();
    let doubt = mean(&|it| it.timed.map_or(0.0, |usual| usual.error().powi(2)));
    let reading = Reading {
        value: 2.0 * half,
        variance: 4.0 / curvature + doubt + LEAST_ERROR.powi(2) + jitter * jitter / 2.0,
        headroom: (all / served).ln() * HEADROOM_IN_FLIGHT * (1.0 - trust * CUT) * mean(&spread),
        usual: if is_stream { Seconds::INFINITY } else { usual },
        life: seconds(mean(&|it| it.sample.latency.0)),
        expired: mean(&|it| f64::from(it.fate == Fate::Expired)),
        served: served / all,
    };
    (reading.value + reading.variance).is_finite().then_some(reading)
}

/// Newton's method on the logarithm of the mean root, where the likelihood is convex. Those that are
/// back give a weighted sum of roots. Each other pushes up from an edge, with some stiffness.
fn most_likely(roots: f64, weights: f64, bounds: &[(f64, f64)]) -> (f64, f64) {
    let highest = bounds.iter().map(|(edge, _)| edge - SPREAD.0).fold(f64::MIN, f64::max);
    // With none back, a faint pull keeps it near what they have taken so far.
    let (mut half, pull) =
        if weights > 0.0 { ((roots / weights).ln(), weights) } else { (highest, 0.5) };
    let mut curvature = 0.0;
    for _ in 0..6 {
        curvature = roots * (-half).exp() + 1e-9;
        let mut slope = pull - curvature;
        for (edge, stiffness) in bounds.iter().filter(|(edge, _)| *edge > half) {
            (slope, curvature) = (slope - stiffness * (edge - half), curvature + stiffness);
        }
        half -= (slope / curvature).clamp(-0.5, 2.0);
    }
    (half, curvature)
}

/// The most likely loss of successes to prompt failures.
pub fn of_failures(timings: &[&Timing]) -> Option<Reading> {
    let known = select(timings, &|it| !matches!(it.fate, Fate::Expired | Fate::Left | Fate::Other));
    let (all, count) = (sum(&known, &|_| 1.0), known.len() as f64);
    let usual = sum(&known, &|it| 1.0 - it.failure_share) / all;
    let served = sum(&known, &|it| f64::from(it.fate != Fate::Failed)) / all;
    let share = served.max(0.5 / count);
    (usual > 0.0).then(|| Reading {
        value: (usual / share).ln(),
        variance: (1.0 - share + 1.0 / count) / (share * count) + (LEAST_ERROR * CUT).powi(2),
        headroom: if served > 0.0 { 0.0 } else { f64::INFINITY },
        usual: Seconds::INFINITY,
        served,
        ..Reading::default()
    })
}

/// How likely a reading is, as a multiple of how likely a freak one is.
pub struct Likelihood {
    precision: f32,
    headroom: f32,
    height: f32,
}

impl Likelihood {
    /// The forecast has a variance too: one `common` to all that are compared, and an `extra` one.
    pub fn new(reading: &Reading, common: f64, extra: f64) -> Self {
        let (common, headroom) = (reading.variance + common, reading.headroom.min(1e3));
        let width = |variance: f64| (std::f64::consts::TAU * variance).sqrt() + headroom;
        Self {
            precision: (1.0 / (common + extra) / 7.0) as f32,
            headroom: headroom as f32,
            height: (width(common) / width(common + extra) * MOST_EVIDENCE) as f32,
        }
    }

    /// Student's t with seven degrees of freedom, for a forecast that is `miss` above the reading.
    #[inline(always)]
    pub fn at(&self, miss: f32) -> f32 {
        let miss = if miss < 0.0 {
            miss
        } else if miss < self.headroom {
            0.0
        } else {
            miss - self.headroom
        };
        let fall = 1.0 / (1.0 + miss * miss * self.precision);
        1.0 + self.height * (fall * fall) * (fall * fall)
    }
}
