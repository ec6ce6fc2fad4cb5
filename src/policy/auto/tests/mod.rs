//! The policy alone. The simulator has the whole limiter.

mod closed_loop;
mod evidence;

use super::*;
use crate::measure::samples::{Census, Ending};
use crate::measure::upstream_stats::Reading;
use crate::testing::{for_all, test};
use crate::units::{Requests, requests, seconds};
use closed_loop::{CACHE, Loop, POOL};
use proptest::collection::vec;
use proptest::prelude::any;
use proptest::sample::select;

fn each_seed(test: impl Fn(Loop)) {
    for_all(8, any::<u64>(), |seed| test(Loop::warm(seed)));
}

#[test]
fn an_overload_is_held_just_above_the_workers_and_spares_the_cache() {
    each_seed(|mut it| {
        it.run(1000.0, 6.0);
        let bound = it.bound(POOL).unwrap();
        assert!((requests(10.0)..requests(18.0)).contains(&bound.limit), "{bound:?}");
        assert!(it.refused > 2000 && it.bound(CACHE).is_none());
        assert_eq!(it.auto.report().condition, Condition::Overloaded);
    });
}

#[test]
fn a_burst_waits_and_is_not_refused() {
    each_seed(|mut it| {
        it.run(1000.0, 0.4);
        assert!(it.waiting > 0);
        it.run(250.0, 3.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
    });
}

#[test]
fn the_bound_follows_capacity_up_and_is_lifted_when_unused() {
    each_seed(|mut it| {
        it.run(1500.0, 4.0);
        it.workers.extend([0.0; 10]);
        it.run(1500.0, 2.0);
        assert!(it.bound(POOL).unwrap().limit > requests(20.0));
        it.run(250.0, 8.0);
        assert_eq!(it.published.limits.in_flight(), Requests::INFINITY);
    });
}

#[test]
fn an_upstream_that_is_slower_at_any_load_loses_nothing() {
    each_seed(|mut it| {
        it.extra = 0.3;
        it.run(250.0, 10.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
    });
}

#[test]
fn a_pause_loses_nothing() {
    each_seed(|mut it| {
        it.workers.fill(it.now + 0.4);
        it.run(250.0, 5.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
    });
}

#[test]
fn errors_that_load_does_not_cause_lose_nothing_and_are_explained() {
    each_seed(|mut it| {
        it.config = Config::parse(br#"{"adapt": {"error_rate": 0.05}}"#).unwrap();
        it.failing = 0.3;
        it.run(250.0, 10.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
        assert_eq!(it.auto.report().excuse, Some(Unrelieved::NoEffect));
    });
}

#[test]
fn a_new_leader_carries_on_with_the_bound() {
    each_seed(|mut it| {
        it.run(1000.0, 4.0);
        it.auto = Auto::resume(&it.auto.learned(), Some(&it.published), seconds(it.now));
        it.run(1000.0, 1.0);
        assert!(it.working(POOL) < 20 && it.bound(CACHE).is_none());
    });
}

#[test]
fn one_answer_that_takes_minutes_does_not_move_the_bound() {
    each_seed(|mut it| {
        it.run(1000.0, 4.0);
        it.end_hung_request(600.0);
        for _ in 0..20 {
            it.run(1000.0, 0.05);
            let bound = it.bound(POOL).unwrap();
            assert!(bound.limit > requests(6.0) && bound.turn < seconds(0.2), "{bound:?}");
        }
    });
}

#[test]
fn a_cut_for_others_errors_is_undone_once_the_ceiling_can_go_no_lower() {
    let config = Config::parse(b"{}").unwrap();
    let (mut bypass, mut rate) = (bypass::Bypass::default(), TokenRate::INFINITY);
    let stats = Reading { completed: 100, failed: 20, span: seconds(0.5), ..Reading::default() };
    let mut rates = Vec::new();
    for step in 0..30 {
        let now = seconds(1000.0 + 0.5 * f64::from(step));
        let seen = Observation { now, stats: Some(stats), ..Observation::default() };
        let moved = bypass.step(&config.adapt, rate, TokenRate::ZERO, &seen);
        rate = moved.map_or(rate, |(rate, _)| rate.max(TokenRate::new(1.0)));
        rates.push(rate.0);
    }
    assert!(rates.contains(&1.0) && rates.last() == Some(&f64::INFINITY), "{rates:?}");
}

#[test]
fn each_experiment_that_changes_nothing_doubles_the_pause() {
    let (mut backoff, mut now) = (Backoff::default(), seconds(1000.0));
    let pauses = [(); 4].map(|()| {
        backoff.lengthen(seconds(0.25), now);
        now = backoff.until;
        backoff.pause.0
    });
    assert_eq!(pauses, [2.0, 4.0, 8.0, 16.0]);
}

#[test]
fn no_run_of_samples_makes_a_limit_that_admits_nothing() {
    use Ending::*;
    let config = Config::parse(br#"{"adapt": {"latency_p95": "50ms"}}"#).unwrap();
    let time = || select(vec![0.0, 1e-7, 0.002, 0.03, 0.4, 9.0, 4000.0]);
    let ending = select(vec![Served, Served, Served, Declined, Failed, TimedOut, Abandoned, Open]);
    let kind = (0..3u32, any::<bool>(), ending, time(), select(vec![1, 1, 64, u32::MAX]));
    let phase = (vec(kind, 0..4), 1..40u32, select(vec![0.0, 0.025, 0.1, 70.0]), 0..3u32);
    let has_limited = std::cell::Cell::new(false);
    for_all(60, vec(phase, 1..7), |phases| {
        let (mut auto, mut now) = (Auto::default(), seconds(5000.0));
        for (kinds, steps, elapsed, waiting) in phases {
            for client in 0..steps {
                now += seconds(elapsed);
                let mut seen = Observation {
                    now,
                    wall_clock: now,
                    elapsed: seconds(elapsed),
                    waiting: [waiting; MAX_BOUNDS],
                    latency_p95: Some(seconds(1.0)),
                    ..Observation::default()
                };
                for &(endpoint, is_stream, ending, time, weight) in &kinds {
                    let mut it =
                        Sample::new(if is_stream { Span::Stream } else { Span::Answer }, ending);
                    (it.start, it.latency, it.held) =
                        (now - seconds(time), seconds(time), seconds(time));
                    (it.endpoint, it.client, it.weight) = (endpoint, client % 4, weight);
                    match ending {
                        Open => seen.seen.census.push(Census {
                            worker: 1,
                            stamp: now,
                            open: it,
                            unanswered: 1,
                        }),
                        _ => seen.seen.samples.push(it),
                    }
                }
                auto.step(&config, TokenRate::INFINITY, &seen);
                let mut published = Limits::initial(&config).into();
                auto.restrict(&config, &mut published);
                for (_, it) in auto
                    .bounds
                    .iter()
                    .zip(published.limits.bounds)
                    .filter(|(own, _)| own.as_ref().is_some_and(|it| it.limit.is_some()))
                {
                    has_limited.set(true);
                    assert!(it.limit >= LEAST_LIMIT && it.limit.is_finite(), "{it:?}");
                    assert!((it.turn + it.in_time + it.max_wait).is_finite(), "{it:?}");
                }
                let is_sound = |it: &Profile| (it.usual + it.long + it.queue).is_finite();
                assert!(published.profiles.iter().all(is_sound), "{:?}", published.profiles);
            }
        }
    });
    assert!(has_limited.get(), "no case set a limit");
}
