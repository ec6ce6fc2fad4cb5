//! The mixed services again, with other sizes, orders and paces.

use super::mixed::{shrinking, slowing};
use super::services::{
    DISTURBED, DURATION, call, catalog, completions, group, heavy, orders, quiet, reports, service,
    shop,
};
use super::shapes::shapes;
use crate::model::{Call, Curve, Order, Phase, Pool, Role, Scenario, Target, Time};

pub fn variants() -> Vec<Scenario> {
    let healthy = ordinary_days().into_iter().map(|it| it.aiming(Target::Healthy));
    healthy.chain(overloads()).chain(shapes()).collect()
}

fn ordered(order: Order, pool: Pool) -> [Pool; 1] {
    [Pool { order, ..pool }]
}

fn ordinary_days() -> Vec<Scenario> {
    let slower =
        |call: Call, factor| Call { slowdown: Curve::pulse(1.0, factor, &DISTURBED), ..call };
    let creeping =
        |call: Call, factor| Call { slowdown: Curve::ramp(1.0, factor, &DISTURBED), ..call };
    let paused = |workers, length: f64| Pool {
        pauses: [12.0, 17.0, 22.0, 27.0].map(|at| at..at + length).into(),
        ..Pool::of(workers)
    };
    let warming = Call { slowdown: Curve::ramp(6.0, 1.0, &(0.0..8.0)), ..orders() };
    let missing = [call("/items/{id}", 0.002), call("/items/{id}", 0.05).on(0)];
    let expiring = missing
        .into_iter()
        .zip([(0.95, 0.3), (0.05, 0.7)])
        .map(|(call, (calm, cold))| Call { weight: Curve::pulse(calm, cold, &DISTURBED), ..call });
    let graphql =
        |mean, weight| Call { weight, ..Call::new("/graphql", Time { mean, sigma: 0.5 }).on(0) };
    let dearer =
        [graphql(0.015, Curve::flat(1.0)), graphql(0.3, Curve::pulse(0.01, 0.25, &DISTURBED))];
    vec![
        service("small-partner", "20/s call a partner that goes from 40 ms to 600 ms", [])
            .plus(quiet(10, 2.0, [slower(call("/pay", 0.04), 15.0)])),
        service("small-slowdown", "30/s on 8 workers go from 30 ms to 100 ms", [Pool::of(8)])
            .plus(quiet(10, 3.0, [slower(call("/api", 0.03).on(0), 3.3)])),
        shop("creeping-partner", "/pay uses no pool, and creeps from 40 ms to 2 s").plus(quiet(
            20,
            4.0,
            [creeping(call("/pay", 0.04), 50.0)],
        )),
        service("spread-partner", "the same partner, slow at once, behind 6 proxies", [])
            .plus(quiet(30, 4.0, [slower(call("/pay", 0.04), 12.0)]))
            .edit(|it| it.proxies = 6),
        service("long-pauses", "the shop freezes for 1 s four times", [paused(16, 1.0)])
            .plus(quiet(40, 8.0, [catalog().weighted(0.5), orders().weighted(0.5)]))
            .edit(|it| it.scoring.in_time += 1.5),
        service("small-pauses", "25/s freeze for 400 ms four times", [paused(6, 0.4)])
            .plus(quiet(10, 2.5, [orders()]))
            .edit(|it| it.scoring.in_time += 0.5),
        shop("hiccups", "the shop freezes for 60 ms every 1.3 s, as long polls start")
            .edit(|it| {
                it.pools[0].pauses =
                    (1..27).map(|nth| f64::from(nth) * 1.3).map(|at| at..at + 0.06).collect()
            })
            .plus(heavy(20, (0.0, 2.0), [Call::new("/poll", Time { mean: 3.0, sigma: 1.0 })])),
        service("warm-up", "a new release starts six times as slow", [Pool::of(60)])
            .plus(quiet(40, 8.0, [warming]))
            .edit(|it| it.scoring.from = 0.0),
        service("cache-expires", "one path goes from 95% hits to 30%", [Pool::of(30)]).plus(quiet(
            40,
            10.0,
            expiring.collect::<Vec<_>>(),
        )),
        service("dearer-queries", "everyone's /graphql turns a fifth costly", [Pool::of(50)])
            .plus(quiet(30, 10.0, dearer)),
        service(
            "morning",
            "demand rises tenfold over the run",
            ordered(Order::SharedCpu, Pool::of(16)),
        )
        .plus(group(Role::Quiet, 40, Curve::ramp(1.0, 10.0, &(0.0..DURATION)), [orders()])),
        service("slow-surge", "2 s requests go from 3/s to 20/s, on 100 workers", [Pool::of(100)])
            .plus(heavy(10, (0.3, 2.0), [call("/convert/{uuid}", 2.0).on(0)])),
        service("longer-answers", "a language model's answers get thrice as long", [Pool::of(100)])
            .plus(quiet(20, 0.4, [slower(completions(1.5), 3.0)])),
    ]
}

fn overloads() -> Vec<Scenario> {
    let hog = |name, about, order| {
        shop(name, about)
            .plus(heavy(1, (0.0, 40.0), [reports()]))
            .edit(|it| it.pools[0].order = order)
    };
    let browsing = |name, about, pools: [Pool; 1]| {
        let calls = || [catalog().weighted(0.6), orders().weighted(0.4)];
        service(name, about, pools).plus(quiet(30, 5.0, calls())).plus(heavy(
            6,
            (50.0, 50.0),
            calls(),
        ))
    };
    let api = |name, about, pool, time: Time, rates: (f64, f64, f64)| {
        let calls = || [Call::new("/api", time).on(0)];
        service(name, about, [pool]).plus(quiet(10, rates.0, calls())).plus(heavy(
            3,
            (rates.1, rates.2),
            calls(),
        ))
    };
    let bounded = Phase { queue_bound: Some(20), ..Phase::healthy(8) };
    let upload = Call { upload: Some(Time::median(0.5, 1.0)), ..call("/upload", 0.02).on(0) };
    vec![
        hog("hog-cpu", "the hog, where requests share 10 cores", Order::SharedCpu),
        hog("hog-random", "the hog, where the pool serves in any order", Order::Random),
        shop("hog-slow", "one client asks for 6 exports a second, of 2 s each").plus(heavy(
            1,
            (0.0, 6.0),
            [call("/export", 2.0).on(0)],
        )),
        shop("hog-beside-uploads", "the hog, beside 20 slow uploads a second")
            .plus(quiet(20, 1.0, [upload]))
            .plus(heavy(1, (0.0, 40.0), [reports()])),
        shop("hog-spread", "the hog, behind 3 proxies")
            .plus(heavy(1, (0.0, 40.0), [reports()]))
            .edit(|it| it.proxies = 3),
        browsing("db-random", "db-slow, in any order", ordered(Order::Random, slowing(8, 5.0))),
        browsing("db-cpu", "db-slow, on shared cores", ordered(Order::SharedCpu, slowing(8, 5.0))),
        browsing(
            "db-refuses",
            "db-slow, with 503 past 20 waiting",
            [Pool::pulse(bounded, Phase { slowdown: 5.0, ..bounded }, &DISTURBED)],
        ),
        browsing(
            "db-creeps",
            "the pool slows eightfold over 10 s",
            [Pool { drift: Curve::ramp(1.0, 8.0, &(10.0..20.0)), ..Pool::of(8) }],
        ),
        service(
            "one-caller",
            "one client is all the traffic; the pool slows fivefold",
            [slowing(8, 5.0)],
        )
        .plus(heavy(1, (200.0, 200.0), [orders()])),
        service("two-callers", "the same, from two clients", [slowing(8, 5.0)]).plus(heavy(
            2,
            (100.0, 100.0),
            [orders()],
        )),
        api(
            "few-and-slow",
            "500 ms requests on 8 workers; 3 clients go to 8/s",
            Pool::of(8),
            Time::around(0.5),
            (0.4, 1.0, 8.0),
        ),
        api(
            "tail-surge",
            "sigma 1.5 on 10 workers; 3 clients go to 200/s",
            Pool::of(10),
            Time { mean: 0.03, sigma: 1.5 },
            (6.0, 20.0, 200.0),
        ),
        api(
            "one-worker",
            "4 workers at 50 ms drop to 1",
            shrinking(4, 1),
            Time::around(0.05),
            (0.8, 10.0, 10.0),
        ),
    ]
}
