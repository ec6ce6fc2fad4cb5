//! What the scenarios of mixed services are built from.

use crate::model::{Body, Call, Curve, Group, Pool, Role, Scenario, Scoring, Target, Time};
use std::ops::Range;

pub const DURATION: f64 = 36.0;
pub const DISTURBED: Range<f64> = 10.0..30.0;

/// A service whose limiter is given only the key. It has no clients yet.
pub fn service(name: &str, about: &str, pools: impl Into<Vec<Pool>>) -> Scenario {
    // No window straddles a change, where the oracle would lend calm capacity to the overload.
    let window = (DISTURBED.end - DISTURBED.start) / 2.0;
    Scenario {
        name: name.into(),
        about: about.into(),
        duration: DURATION,
        disturbed: DISTURBED,
        groups: Vec::new(),
        pools: pools.into(),
        target: Target::Mixed,
        scoring: Scoring { from: DISTURBED.start, window, in_time: 0.3, mixed: true },
        numbers: None,
        proxies: 1,
        workers_per_proxy: 2,
        proxies_start: 0.0,
    }
}

/// 400 requests a second, which keep 4.7 of 10 workers busy.
pub fn shop(name: &str, about: &str) -> Scenario {
    let calls = [catalog().weighted(0.6), orders().weighted(0.38), reports().weighted(0.02)];
    service(name, about, [Pool::of(10)]).plus(quiet(40, 10.0, calls))
}

pub fn catalog() -> Call {
    call("/catalog", 0.002)
}

pub fn orders() -> Call {
    call("/orders/{id}", 0.015).on(0)
}

pub fn reports() -> Call {
    call("/reports/{id}", 0.3).on(0)
}

/// A language model's answer, which works for as long as it streams.
pub fn completions(mean: f64) -> Call {
    let call = Call::new("/v1/chat/completions", Time { mean, sigma: 0.5 }).on(0);
    Call { body: Body::Generated, ..call }
}

pub fn call(path: &str, time: f64) -> Call {
    Call::new(path, Time::around(time))
}

pub fn group(role: Role, clients: usize, rate: Curve, calls: impl Into<Vec<Call>>) -> Group {
    Group { calls: calls.into(), timeout: 2.0, ..Group::new(role, clients, rate) }
}

pub fn quiet(clients: usize, rate: f64, calls: impl Into<Vec<Call>>) -> Group {
    group(Role::Quiet, clients, Curve::flat(rate), calls)
}

/// Each client has a `(calm, disturbed)` rate.
pub fn heavy(clients: usize, rate: (f64, f64), calls: impl Into<Vec<Call>>) -> Group {
    group(Role::Heavy, clients, pulse(rate.0, rate.1), calls)
}

pub fn pulse(calm: f64, disturbed: f64) -> Curve {
    Curve::pulse(calm, disturbed, &DISTURBED)
}
