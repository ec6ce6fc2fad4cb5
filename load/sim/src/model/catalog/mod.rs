//! The named scenarios.

mod further;
mod healthy;
mod mixed;
mod postgres;
mod services;
mod shapes;
mod standard;
mod variants;
mod world;

pub use further::further;
pub use healthy::healthy;
pub use mixed::mixed;
pub use postgres::postgres;
pub use standard::standard;
pub use variants::variants;
pub use world::world;

use crate::model::{
    Arrivals, Call, Curve, Group, Numbers, Phase, Pool, Role, Scenario, Scoring, Target, Time,
};
use std::ops::Range;

pub fn all() -> Vec<Scenario> {
    [standard(), further(), healthy(), mixed(), variants(), postgres()].concat()
}

/// A group by the name of its function, one named scenario, or `world-N`.
pub fn select(name: &str) -> Result<Vec<Scenario>, String> {
    let numbered = || Some(world(name.strip_prefix("world-")?.parse().ok()?));
    Ok(match name {
        "all" => all(),
        "standard" => standard(),
        "further" => further(),
        "healthy" => healthy(),
        "mixed" => mixed(),
        "variants" => variants(),
        "postgres" => postgres(),
        _ => vec![named(name).or_else(numbered).ok_or_else(|| {
            let names: Vec<_> = all().into_iter().map(|scenario| scenario.name).collect();
            format!("the named scenarios are {}", names.join(", "))
        })?],
    })
}

pub fn named(name: &str) -> Option<Scenario> {
    all().into_iter().find(|scenario| scenario.name == name)
}

const DURATION: f64 = 36.0;
const DISTURBED: Range<f64> = 8.0..24.0;
/// 600 requests a second.
const HEALTHY: Phase = Phase::healthy(12);
const SLOW: Phase = Phase { slowdown: 3.0, ..HEALTHY };

/// The usual mix, 390 requests a second, on a healthy upstream.
fn usual(name: &str, about: &str) -> Scenario {
    Scenario {
        name: name.into(),
        about: about.into(),
        duration: DURATION,
        disturbed: DISTURBED,
        groups: vec![
            Group::new(Role::Heavy, 6, Curve::flat(45.0)),
            Group::new(Role::Quiet, 30, Curve::flat(4.0)),
        ],
        pools: vec![Pool::steady(HEALTHY)],
        target: Target::NearReference,
        scoring: Scoring { from: DISTURBED.start, window: 4.0, in_time: 0.3, mixed: false },
        numbers: Some(Numbers {
            quota: 50.0,
            quota_burst: 100,
            ceiling: 500.0,
            ceiling_burst: 800,
            ceiling_min: 100.0,
            ceiling_max: 800.0,
            latency_p95: 0.3,
            error_rate: 0.01,
        }),
        proxies: 1,
        workers_per_proxy: 2,
        proxies_start: 0.0,
    }
}

impl Scenario {
    fn plus(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }

    fn edit(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn aiming(self, target: Target) -> Self {
        Self { target, ..self }
    }

    fn each_group(self, change: impl FnMut(&mut Group)) -> Self {
        self.edit(|scenario| scenario.groups.iter_mut().for_each(change))
    }

    /// The upstream is in `phase` while disturbed.
    fn suffering(self, phase: Phase) -> Self {
        Self { pools: vec![Pool::pulse(HEALTHY, phase, &self.disturbed)], ..self }
    }

    /// Replaces the clients: `heavy` heavy ones and 30 quiet, each at a `(calm, disturbed)` rate.
    fn demand(self, heavy: usize, heavy_rate: (f64, f64), quiet_rate: (f64, f64)) -> Self {
        let group = |role, clients, (calm, disturbed)| {
            Group::new(role, clients, Curve::pulse(calm, disturbed, &self.disturbed))
        };
        Self {
            groups: vec![group(Role::Heavy, heavy, heavy_rate), group(Role::Quiet, 30, quiet_rate)],
            ..self
        }
    }

    fn spiking(self) -> Self {
        self.demand(24, (10.0, 48.0), (4.0, 8.0))
    }
}

fn while_disturbed(rate: f64) -> Curve {
    Curve::pulse(0.0, rate, &DISTURBED)
}

fn unscored(clients: usize, rate: Curve, call: Call) -> Group {
    Group { calls: vec![call.unscored()], ..Group::new(Role::Heavy, clients, rate) }
}

fn long_polls(clients: usize, rate: Curve, path: &str) -> Group {
    unscored(clients, rate, Call::new(path, Time::exactly(0.8)))
}

fn id_flood(uses: u32, spacing: f64) -> Group {
    Group {
        arrivals: Arrivals::Rotating { uses, spacing },
        ..Group::new(Role::Heavy, 1, while_disturbed(1000.0))
    }
}
