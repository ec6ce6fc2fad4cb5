//! Overloads with unusual clients, endpoints and sizes.

use super::mixed::slowing;
use super::services::{DISTURBED, call, group, heavy, orders, quiet, reports, service, shop};
use crate::model::{Arrivals, Call, Curve, Group, Phase, Pool, Role, Scenario, Time};

pub fn shapes() -> Vec<Scenario> {
    let graphql = |mean| [Call::new("/graphql", Time { mean, sigma: 0.5 }).on(0)];
    let slowed = |name, about, workers, time, rate: f64| {
        service(name, about, [slowing(workers, 4.0)])
            .plus(quiet(30, rate / 150.0, [call("/api", time).on(0)]))
            .plus(heavy(4, (rate / 5.0, rate / 5.0), [call("/api", time).on(0)]))
    };
    let hog = |name, about, rate| shop(name, about).plus(group(Role::Heavy, 1, rate, [reports()]));
    let pages = (0..150).map(|nth| {
        call(&format!("/{}/{}", ["a", "b", "c", "d", "e"][nth % 5], "x".repeat(1 + nth / 5)), 0.02)
            .on(0)
    });
    let pages: Vec<_> = pages.collect();
    let phase = |start, workers| Phase { start, ..Phase::healthy(workers) };
    let phases = vec![phase(0.0, 60), phase(10.0, 24), phase(20.0, 6), phase(30.0, 60)];
    vec![
        slowed("deepens", "60 workers drop to 24, and later to 6", 60, 0.02, 1500.0)
            .edit(|it| it.pools[0].phases = phases),
        slowed(
            "quick-service",
            "2,000/s at 2 ms on 8 workers, which slow fourfold",
            8,
            0.002,
            2000.0,
        ),
        slowed(
            "large-pool",
            "2,000/s at 100 ms on 400 workers, which slow fourfold",
            400,
            0.1,
            2000.0,
        ),
        service("no-regulars", "every request has a new id, and the pool slows", [slowing(8, 4.0)])
            .plus(Group {
                arrivals: Arrivals::Rotating { uses: 1, spacing: 0.0 },
                ..heavy(1, (300.0, 300.0), [orders()])
            }),
        service(
            "many-endpoints",
            "150 endpoints on a pool that slows fourfold",
            [slowing(16, 4.0)],
        )
        .plus(quiet(30, 3.0, pages.clone()))
        .plus(heavy(4, (80.0, 80.0), pages)),
        service(
            "costly-newcomer",
            "all is /graphql; a new client's cost 20 times more",
            [Pool::of(12)],
        )
        .plus(quiet(30, 10.0, graphql(0.015)))
        .plus(heavy(1, (0.0, 50.0), graphql(0.3))),
        service("many-costly", "all is /graphql; 40 costly clients join", [Pool::of(12)])
            .plus(quiet(30, 10.0, graphql(0.015)))
            .plus(heavy(40, (0.0, 1.5), graphql(0.3))),
        hog("hog-from-start", "the hog is there before the proxy", Curve::flat(40.0)),
        hog(
            "hog-ramps",
            "the hog goes from none to 60 a second",
            Curve::ramp(0.0, 60.0, &DISTURBED),
        ),
        hog(
            "hog-for-long",
            "the hog stays for five minutes",
            Curve::pulse(0.0, 40.0, &(10.0..310.0)),
        )
        .edit(|it| (it.duration, it.disturbed) = (320.0, 10.0..310.0)),
        shop("hog-uploads", "the hog's reports have bodies, sent over 0.2 s").plus(heavy(
            1,
            (0.0, 40.0),
            [Call { upload: Some(Time::around(0.2)), ..call("/imports", 0.3).on(0) }],
        )),
        shop("hog-is-failing", "half of the hog's reports end in a 500").plus(heavy(
            1,
            (0.0, 40.0),
            [Call { error_share: 0.5, ..reports() }],
        )),
        shop("hog-beside-polls", "the hog, beside 100 long polls")
            .plus(quiet(20, 1.5, [Call::new("/poll", Time { mean: 3.0, sigma: 0.8 })]))
            .plus(heavy(1, (0.0, 40.0), [reports()])),
    ]
}
