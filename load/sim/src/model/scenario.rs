//! A scenario as data: who sends what, to which upstream, and how it is scored.

use crate::model::{CLIENT_HEADER, Call, Curve, Outcome, Pool, Request, Target};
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
    pub pools: Vec<Pool>,
    pub target: Target,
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
        // With no `latency_p95` it is not held to one.
        let target = if self.target == Target::Standard { Target::Lost(0.03) } else { self.target };
        Self { numbers: None, target, ..self }
    }

    pub fn is_healthy(&self) -> bool {
        self.target == Target::Healthy
    }

    pub fn call(&self, request: &Request) -> &Call {
        &self.groups[request.group].calls[request.call]
    }

    /// Every group's calls, each with its rate at `time`.
    pub fn rates(&self, time: f64) -> impl Iterator<Item = (&Call, f64)> {
        self.groups.iter().flat_map(move |group| {
            let weights: f64 = group.calls.iter().map(|call| call.weight.at(time)).sum();
            let rate = group.rate.at(time) * group.clients as f64 / weights;
            group.calls.iter().map(move |call| (call, rate * call.weight.at(time)))
        })
    }

    /// How many healthy workers of `pool` the demand at `time` would keep busy.
    pub fn demand_on(&self, pool: usize, time: f64) -> f64 {
        let calls = self.rates(time).filter(|(call, _)| call.pool == Some(pool));
        calls.map(|(call, rate)| rate * call.work(time)).sum()
    }

    /// The mean work of the scored requests sent to `pool` at `time`, if there are any.
    pub fn mean_work(&self, pool: usize, time: f64) -> Option<f64> {
        let calls = self.rates(time).filter(|(call, _)| call.scored && call.pool == Some(pool));
        let (work, requests) = calls.fold((0.0, 0.0), |(work, requests), (call, rate)| {
            (work + rate * call.work(time), requests + rate)
        });
        (work > 0.0).then(|| work / requests)
    }

    /// The most requests a second that the pools could answer over `span`, in the mix then sent.
    pub fn capacity(&self, span: &Range<f64>) -> f64 {
        let each = self.pools.iter().enumerate().filter_map(|(index, pool)| {
            let work = self.mean_work(index, span.start.midpoint(span.end))?;
            Some(pool.capacity(span, work) / work)
        });
        each.sum()
    }

    /// The workers of every pool at the start.
    pub fn workers(&self) -> usize {
        self.pools.iter().map(|pool| pool.phases[0].workers).sum()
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
    /// Whether requests differ. If so, `in_time` and clients' timeouts start after a request's own
    /// unloaded time, and each pool is shared on its own.
    pub mixed: bool,
}

impl Scoring {
    /// The part of a request's unloaded time that does not count as waiting.
    pub fn allowance(&self, unloaded: f64) -> f64 {
        if self.mixed { unloaded } else { 0.0 }
    }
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
            calls: vec![Call::usual()],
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
    /// Also counted in [`Score::quiet_failed`](crate::model::Score::quiet_failed).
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
