//! Windows: counts in periods aligned to UTC.

use crate::config::Period;
use crate::testing::{ANN, BOB, Proxy, START, for_all, header, test};
use crate::units::seconds;
use proptest::collection::vec;
use serde_json::json;
use std::collections::HashMap;

fn unix(date: &str) -> f64 {
    let time = humantime::parse_rfc3339_weak(date).unwrap();
    time.duration_since(std::time::UNIX_EPOCH).unwrap().as_secs_f64()
}

fn capped(window: &str) -> Proxy {
    Proxy::new(2, json!({"client": {"windows": [window]}}))
}

/// Sets the wall clock, a millisecond later on the monotonic one.
fn step_to(proxy: &Proxy, time: f64) {
    proxy.skip(0.001);
    proxy.host.wall_clock.set(seconds(time));
}

#[test]
fn each_period_admits_exactly_its_count() {
    let visits = vec((0..40u32, 1..30usize), 1..30);
    for_all(150, (1..25usize, 1..12u32, visits), |(count, length, visits)| {
        let (proxy, mut used) = (capped(&format!("{count}/{length}s")), HashMap::new());
        for (rest, requests) in visits {
            proxy.skip(f64::from(rest) / 8.0);
            let used = used.entry(proxy.now() as u32 / length).or_insert(0);
            let room = requests.min(count - *used);
            assert_eq!(proxy.burst(requests, ANN), room);
            *used += room;
        }
    });
}

#[test]
fn periods_follow_the_calendar() {
    for (window, now, start, end) in [
        ("3/day", "2027-01-02 15:00:00", "2027-01-02", "2027-01-03"),
        ("3/week", "2027-01-03 23:59:59", "2026-12-28", "2027-01-04"),
        ("3/month", "2027-02-01 00:00:00", "2027-02-01", "2027-03-01"),
        ("3/month", "2028-02-29 12:00:00", "2028-02-01", "2028-03-01"),
        ("3/month", "2027-12-31 12:00:00", "2027-12-01", "2028-01-01"),
        ("3/3months", "2027-05-20 12:00:00", "2027-04-01", "2027-07-01"),
        // The stored form of a reset wraps round in July 2029.
        ("3/year", "2028-05-20 12:00:00", "2028-01-01", "2029-01-01"),
        ("3/year", "2029-05-20 12:00:00", "2029-01-01", "2030-01-01"),
    ] {
        let (proxy, now) = (capped(window), unix(now));
        let [start, end] = [start, end].map(|day| unix(&format!("{day} 00:00:00")));
        step_to(&proxy, now);
        assert_eq!(proxy.burst(9, ANN), 3);
        for reply in [(); 20].map(|()| proxy.rejection(ANN)) {
            let told = |name| header(&reply, name).unwrap();
            assert!(told("ratelimit-policy").ends_with(&format!(";q=3;w={}", end - start)));
            assert!(told("ratelimit").ends_with(&format!(";r=0;t={}", end - now)), "{reply:?}");
            let late = now + told("retry-after").parse::<f64>().unwrap() - end;
            assert!((0.0..=60.0).contains(&late), "{window}: {late}");
        }
        for (time, admitted) in [(end - 0.5, 0), (end, 3)] {
            proxy.skip(1.0);
            step_to(&proxy, time);
            assert_eq!(proxy.burst(9, ANN), admitted, "{window}");
        }
    }
}

#[test]
fn a_clock_that_steps_back_neither_refills_nor_freezes() {
    // Back into the period before, and back by hours.
    for (back, admitted_later) in [(2.0, [0, 5]), (7202.0, [5, 5])] {
        let (proxy, start) = (capped("5/10s"), START + 100_001.0);
        step_to(&proxy, start);
        assert_eq!(proxy.burst(9, ANN), 5);
        step_to(&proxy, start - back);
        assert!(proxy.admits_on(0, BOB));
        assert_eq!(proxy.burst(9, ANN), 0);
        let later = [2.0, 12.0].map(|passed| {
            proxy.skip(1.0);
            step_to(&proxy, start - back + passed);
            proxy.burst(9, ANN)
        });
        assert_eq!(later, admitted_later);
    }
}

#[test]
fn a_refund_does_not_reach_into_the_next_period() {
    let config = json!({"client": {"windows": ["2/10s"]}, "ceiling": {"rate": 1}, "queue": {"max_wait": "5s"}});
    let proxy = Proxy::new(1, config);
    proxy.skip(9.9);
    assert!(proxy.admits(ANN));
    let waiting = proxy.open(ANN);
    proxy.skip(0.2);
    let _next = [(); 2].map(|()| proxy.open(ANN));
    proxy.hang_up(&waiting);
    assert_eq!(proxy.rejection(ANN).details, "tidegate_rejected_quota");
}

#[test]
fn a_count_outlasts_a_change_of_its_cap() {
    let mut proxy = capped("10/day");
    assert_eq!(proxy.burst(8, ANN), 8);
    for (window, admitted) in [("3/day", 0), ("12/day", 4)] {
        proxy.update(json!({"client": {"windows": [window]}}));
        assert_eq!(proxy.burst(99, ANN), admitted);
    }
}

#[test]
fn a_window_with_a_fraction_has_no_periods() {
    for window in ["5/100ms", "2.5/s", "5/3years"] {
        assert_eq!(Period::of(serde_json::from_value(json!(window)).unwrap()), None);
    }
    let proxy = capped("2/500ms");
    assert_eq!(proxy.burst(9, ANN), 2);
    proxy.skip(0.25);
    assert_eq!(proxy.burst(9, ANN), 1);
}
