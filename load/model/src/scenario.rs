//! A scenario as data: who sends what, to which upstream, and how it is scored.

use crate::{CLIENT_HEADER, Curve, Outcome, Service};
use serde_json::{Value, json};
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: String,
    /// One line on what happens.
    pub about: String,
    /// Clients stop making new requests at this time.
    pub duration: f64,
    pub disturbed: Range<f64>,
    pub groups: Vec<Group>,
    pub service: Service,
    pub scoring: Scoring,
    /// What the operator told each proxy's limiter. The oracle honours the quota.
    pub numbers: Option<Numbers>,
    /// Proxies that share the upstream and nothing else.
    pub proxies: usize,
    pub workers_per_proxy: usize,
    /// Until this time requests go straight to the upstream, and no limiter is running.
    pub proxies_start: f64,
}

impl Scenario {
    /// The same load for a limiter that is told only how to tell clients apart.
    pub fn without_numbers(self) -> Self {
        Self { numbers: None, ..self }
    }

    /// The filter's JSON config.
    pub fn limiter_config(&self) -> Value {
        let key = json!([{ "header": CLIENT_HEADER }]);
        let Some(numbers) = &self.numbers else {
            return json!({ "client": { "key": key } });
        };
        json!({
            "client": { "key": key, "rate": numbers.quota, "burst": numbers.quota_burst },
            "ceiling": {
                "rate": numbers.ceiling,
                "burst": numbers.ceiling_burst,
                "min": numbers.ceiling_min,
                "max": numbers.ceiling_max,
            },
            "adapt": {
                "latency_p95": format!("{:.0}ms", numbers.latency_p95 * 1e3),
                "error_rate": numbers.error_rate,
            },
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    pub quota: f64,
    pub quota_burst: u32,
    pub ceiling: f64,
    pub ceiling_burst: u32,
    pub ceiling_min: f64,
    pub ceiling_max: f64,
    pub latency_p95: f64,
    pub error_rate: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    /// Requests first sent from here to the end of the run are scored.
    pub from: f64,
    /// The oracle shares out capacity once in each window of this length.
    pub window: f64,
    /// An answer counts if it comes this soon after the request was first sent.
    pub in_time: f64,
}

/// Open-loop clients that behave alike.
#[derive(Clone, Debug)]
pub struct Group {
    pub role: Role,
    pub clients: usize,
    /// Each client's rate, before retries.
    pub rate: Curve,
    pub arrivals: Arrivals,
    /// Each request is one of these, drawn by weight.
    pub calls: Vec<Call>,
    pub retries: Retries,
    /// How long a client waits for each attempt.
    pub timeout: f64,
}

impl Group {
    /// Poisson clients that make normal calls, wait a second and never retry.
    pub fn new(role: Role, clients: usize, rate: Curve) -> Self {
        Self {
            role,
            clients,
            rate,
            arrivals: Arrivals::Poisson,
            calls: vec![Call::NORMAL],
            retries: Retries { times: 0, gap: 0.0 },
            timeout: 1.0,
        }
    }

    /// How long after its `attempts`-th attempt ended in `outcome` a client tries again.
    pub fn retry_after(&self, attempts: u32, outcome: Outcome) -> Option<f64> {
        (outcome != Outcome::Answered(200) && attempts <= self.retries.times)
            .then_some(self.retries.gap)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Heavy,
    /// Also counted in [`Score::quiet_failed`](crate::Score::quiet_failed).
    Quiet,
    /// Measured by the attempts each request needs to be admitted, and not otherwise scored.
    Newcomer,
}

#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    Poisson,
    /// `size` requests at one instant, from any of the group's clients.
    Clumps {
        size: u32,
    },
    /// `size` requests at one instant, from one client.
    Batches {
        size: u32,
    },
    /// A client makes up an id, uses it `uses` times `spacing` apart, and never again.
    Rotating {
        uses: u32,
        spacing: f64,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Retries {
    pub times: u32,
    pub gap: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub path: &'static str,
    pub kind: Kind,
    pub weight: f64,
    /// False for calls that could not be answered 200 in time even by an idle upstream.
    pub scored: bool,
}

impl Call {
    pub const NORMAL: Self = Self { path: "/api", kind: Kind::Normal, weight: 1.0, scored: true };

    pub const fn unscored(path: &'static str, kind: Kind) -> Self {
        Self { path, kind, weight: 1.0, scored: false }
    }
}

/// What the upstream does with a request. A proxy cannot see this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Normal,
    /// Answered 200 after this long, using no worker.
    Held(f64),
    /// Answered 500 at once, using no worker.
    Fails,
    /// Answered 200 in a twentieth of the service time, using no worker: a cache hit.
    Fast,
    /// Keeps a worker this many times longer than normal.
    Costly(f64),
}

impl Kind {
    /// Worker time, in normal requests.
    pub fn cost(self) -> f64 {
        match self {
            Self::Normal => 1.0,
            Self::Costly(times) => times,
            Self::Held(_) | Self::Fails | Self::Fast => 0.0,
        }
    }
}
