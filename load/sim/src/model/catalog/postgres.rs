//! Scenarios for the lab's real service, whose queries share a pool of PostgreSQL connections.
//!
//! The times are what its queries wait. The lab replaces them with what it measures.

use super::services::{DISTURBED, heavy, quiet, service};
use crate::model::{Call, Phase, Pool, Scenario, Target, Time};

pub fn postgres() -> Vec<Scenario> {
    let call = |path, time| Call::new(path, Time::exactly(time));
    let (cached, read) = (call("/catalog", 0.001), call("/orders/{id}", 0.015).on(0));
    let report = call("/reports/{id}", 0.3).on(0);
    let upload = Call { upload: Some(Time::median(0.5, 1.0)), ..call("/uploads", 0.015).on(0) };
    let browsing = [cached.weighted(0.55), read.weighted(0.4), upload.weighted(0.03)];
    let everything = [&browsing[..], &[report.clone().weighted(0.02)]].concat();
    let healthy = Phase::healthy(10);
    let shop = |name, about, pool| {
        service(name, about, [pool]).plus(quiet(30, 4.0, everything.clone())).plus(heavy(
            6,
            (45.0, 45.0),
            browsing.clone(),
        ))
    };
    let slow = Pool::pulse(healthy, Phase { slowdown: 5.0, ..healthy }, &DISTURBED);
    vec![
        shop("pg-calm", "a shop on 10 PostgreSQL connections", Pool::steady(healthy))
            .aiming(Target::Healthy),
        shop("pg-hog", "one client asks for 40 reports a second", Pool::steady(healthy))
            .plus(heavy(1, (0.0, 40.0), [report])),
        shop("pg-slow", "every query takes five times as long", slow),
    ]
}
