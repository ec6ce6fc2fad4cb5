//! Ordinary days for mixed services, with their workers under half busy.

use super::services::{
    DISTURBED, call, catalog, completions, group, heavy, orders, pulse, quiet, service, shop,
};
use crate::model::{
    Arrivals, Body, Call, Cancels, Curve, Group, Pool, Role, Scenario, Target, Time,
};

pub fn healthy() -> Vec<Scenario> {
    let all = [uneven_times(), slow_clients(), changes()].concat();
    all.into_iter().map(|scenario| scenario.aiming(Target::Healthy)).collect()
}

fn api() -> Call {
    call("/api/items/{id}", 0.02).on(0)
}

fn uneven_times() -> Vec<Scenario> {
    let long_tail = Call { time: Time { mean: 0.03, sigma: 1.5 }, ..api() };
    let pauses = [12.0, 17.0, 22.0, 27.0].map(|at| at..at + 0.4).into();
    let pay = Call { slowdown: pulse(1.0, 37.5), ..call("/pay", 0.04) };
    let poll = Call::new("/poll/{uuid}", Time { mean: 3.0, sigma: 0.8 });
    let pages = [call("/wiki/{slug}", 0.08).on(0), call("/export", 1.2).on(0).weighted(0.1)];
    vec![
        shop("shop", "cached, read and report endpoints, with no disturbance"),
        service("long-tail", "400/s at 30 ms with sigma 1.5, on 40 workers", [Pool::of(40)])
            .plus(quiet(40, 10.0, [long_tail])),
        service(
            "gc",
            "the workers freeze for 400 ms four times",
            [Pool { pauses, ..Pool::of(24) }],
        )
        .plus(quiet(40, 8.0, [api()]))
        .edit(|it| it.scoring.in_time = 0.8),
        service("slow-partner", "/pay uses no pool, and goes from 40 ms to 1.5 s", [Pool::of(12)])
            .plus(quiet(40, 8.0, [api().weighted(2.0), pay])),
        shop("random-polls", "40 long polls a second start, of about 3 s each").plus(heavy(
            80,
            (0.0, 0.5),
            [poll],
        )),
        service("tiny", "3 requests a second, a few of them slow", [Pool::of(4)])
            .plus(quiet(6, 0.5, pages)),
        service("steady-errors", "30% of requests get 500 throughout", [Pool::of(16)]).plus(quiet(
            40,
            8.0,
            [Call { error_share: 0.3, ..api() }],
        )),
        service("llm-calm", "a language model streams 2 s answers", [Pool::of(48)]).plus(quiet(
            20,
            0.5,
            [completions(2.0)],
        )),
    ]
}

fn slow_clients() -> Vec<Scenario> {
    let upload = Call { upload: Some(Time::median(0.5, 1.0)), ..call("/upload", 0.02).on(0) };
    let suggest = Call {
        cancels: Some(Cancels { share: 0.6, after: Time { mean: 0.05, sigma: 0.5 } }),
        ..call("/suggest", 0.08).on(0)
    };
    let lasting = |median| Body::Trailing(Time::median(median, 0.6));
    let download = Call { body: lasting(1.5), ..call("/files/{uuid}", 0.01).on(0) };
    let events = Call { body: lasting(4.0), ..call("/events", 0.002) };
    let get = Call { grpc: true, ..call("/shop.Orders/Get", 0.015).on(0) };
    let watch = Call { grpc: true, body: lasting(4.0), ..call("/shop.Orders/Watch", 0.002) };
    vec![
        service("uploads", "20 uploads a second start, sent over about 0.5 s", [Pool::of(12)])
            .plus(quiet(10, 2.0, [api()]))
            .plus(heavy(40, (0.0, 0.5), [upload])),
        service("type-ahead", "100 searches a second start, most soon cancelled", [Pool::of(24)])
            .plus(quiet(30, 4.0, [api()]))
            .plus(heavy(20, (0.0, 5.0), [suggest])),
        shop("slow-readers", "slow downloads and event streams start").plus(heavy(
            40,
            (0.0, 0.75),
            [download, events],
        )),
        service("grpc-streams", "gRPC calls, and 20 streams a second start", [Pool::of(12)])
            .plus(quiet(30, 8.0, [get]))
            .plus(heavy(40, (0.0, 0.5), [watch])),
    ]
}

fn changes() -> Vec<Scenario> {
    let scored_from_start = |it: &mut Scenario| it.scoring.from = 0.0;
    let refilling = |from, to| Curve::ramp(from, to, &(0.0..20.0));
    let hit = Call { weight: refilling(0.0, 0.95), ..call("/products/{slug}", 0.002) };
    let miss = Call { weight: refilling(1.0, 0.05), ..call("/products/{slug}", 0.06).on(0) };
    let every_five = Curve::periodic(0.0, 150.0, &DISTURBED, 5.0, 1.0);
    let batch = Group {
        arrivals: Arrivals::Batches { size: 25 },
        ..group(Role::Heavy, 1, every_five, [call("/sync/{id}", 0.04).on(0)])
    };
    let drifting = Pool { drift: Curve::ramp(1.0, 5.0, &DISTURBED), ..Pool::of(64) };
    let search = Call { weight: pulse(0.02, 1.0), ..call("/search", 0.25).on(0) };
    vec![
        shop("cold-shop", "the shop with 2 s exports, scored from the first request")
            .edit(|it| it.pools[0] = Pool::of(24))
            .plus(quiet(4, 0.5, [call("/exports/{uuid}", 2.0).on(0)]))
            .edit(scored_from_start),
        service("cold-cache", "one path goes from all misses to 95% hits", [Pool::of(40)])
            .plus(quiet(30, 10.0, [hit, miss]))
            .edit(scored_from_start),
        service("periodic-batch", "every 5 s one client sends 150, 25 at a time", [Pool::of(24)])
            .plus(quiet(40, 5.0, [catalog(), orders()]))
            .plus(batch),
        shop("nightly-export", "one client starts two 4 s exports a second")
            .edit(|it| it.pools[0] = Pool::of(32))
            .plus(heavy(1, (0.0, 2.0), [call("/exports/{uuid}", 4.0).on(0)])),
        service("latency-drift", "requests slow from 20 ms to 100 ms with no queue", [drifting])
            .plus(quiet(30, 10.0, [api()])),
        service("mix-shift", "a 250 ms endpoint goes from 2% of calls to half", [Pool::of(64)])
            .plus(quiet(40, 5.0, [api(), search])),
    ]
}
