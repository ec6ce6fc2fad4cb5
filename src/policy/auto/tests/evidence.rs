//! From requests to readings, and from readings to beliefs.

use crate::measure::samples::{Ending, Sample, Span};
use crate::policy::auto::curve::{Belief, Curve};
use crate::policy::auto::history::{Fate, Timing};
use crate::policy::auto::model::{Conditions, SHARINGS};
use crate::policy::auto::reading::{self, Reading};
use crate::policy::auto::series::Usual;
use crate::policy::auto::timeline::Timeline;
use crate::testing::{for_all, test};
use crate::units::{Seconds, seconds};

const USUAL: Seconds = seconds(0.1);

fn timing(start: f64, latency: f64, fate: Fate) -> Timing {
    let mut sample = Sample::new(Span::Answer, Ending::Served);
    (sample.start, sample.latency, sample.held) =
        (seconds(start), seconds(latency), seconds(latency));
    let usual = Some(Usual { mean: USUAL, root: USUAL.0.sqrt(), spread: 0.15, count: 1000.0 });
    Timing { usual, timed: usual, ..Timing::new(sample, fate) }
}

fn stretch(timings: &[Timing]) -> f64 {
    reading::of_times(&timings.iter().collect::<Vec<_>>()).unwrap().value.exp()
}

#[test]
fn a_reading_is_the_time_over_the_usual() {
    for_all(50, 0.2..50.0, |factor: f64| {
        let read = stretch(&[timing(0.0, USUAL.0 * factor, Fate::Served); 10]);
        assert!((read / factor - 1.0).abs() < 0.01, "{read}");
    });
}

#[test]
fn requests_in_flight_raise_a_reading_only_once_they_are_late() {
    let beside = |age| {
        stretch(&[[timing(0.0, 0.1, Fate::Served); 5], [timing(0.0, age, Fate::Open); 5]].concat())
    };
    assert!((beside(0.01) - 1.0).abs() < 0.01, "{}", beside(0.01));
    assert!(beside(0.5) > 1.5, "{}", beside(0.5));
}

#[test]
fn a_request_does_not_meet_the_one_whose_place_it_takes() {
    let all = [
        timing(0.0, 1.0, Fate::Served),
        timing(1.0, 1.0, Fate::Served),
        timing(1.5, 0.1, Fate::Open),
    ];
    let timeline = Timeline::new(&all.each_ref(), Timing::stay);
    assert_eq!([0.5, 1.0, 1.7, 9.0].map(|at| timeline.at(seconds(at))), [1.0, 1.0, 2.0, 1.0]);
    assert!((timeline.during(&(seconds(0.0)..seconds(2.0))).0 - 2.5).abs() < 1e-3);
}

/// After some readings at each of these loads.
fn belief(loads: [f64; 3], stretch: impl Fn(f64) -> f64) -> Belief {
    let mut curve = Curve::new(0.03, &SHARINGS);
    for load in loads.into_iter().flat_map(|load| [load; 5]) {
        let reading = Reading {
            value: stretch(load).ln(),
            variance: 0.005,
            usual: USUAL,
            served: 1.0,
            ..Reading::default()
        };
        curve.pass(seconds(0.1), 0.3);
        curve.update(
            &reading,
            &Conditions { at_entry: load, through: [load; 3], mean: load, mix: USUAL },
            0.0,
        );
    }
    curve.belief()
}

#[test]
fn lateness_that_follows_the_load_gives_the_workers() {
    for_all(20, 2.0..500.0, |workers: f64| {
        let found =
            belief([0.5, 4.0, 2.0].map(|it| it * workers), |load| (load / workers).max(1.0))
                .quantile(0.5);
        assert!((found / workers - 1.0).abs() < 0.15, "{found}");
    });
}

#[test]
fn lateness_at_any_load_gives_no_knee() {
    for_all(20, (4.0..500.0, 2.0..30.0), |(load, slowdown): (f64, f64)| {
        let belief = belief([load, load * 4.0, load * 2.0], |_| slowdown);
        assert!(belief.under(load * 3.0) < 0.1, "{}", belief.under(load * 3.0));
    });
}
