//! The contestants. Each peer is sized from the scenario's healthy upstream, as its operator would size it.

use clap::ValueEnum;
use serde_json::{Value, json};
use std::net::SocketAddr;
use tidegate_lab::config::{
    ADMIN_CLUSTER, Bootstrap, Listener, MAIN, Plugin, UPSTREAM, either_protocol_cluster,
    http_filter, merge, route,
};
use tidegate_lab::model::{Call, Scenario};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    ValueEnum,
    serde::Deserialize,
    serde::Serialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Setup {
    /// Tidegate's default policy, with the controller service and upstream stats
    Auto,
    /// Tidegate's default policy, as a filter alone
    AutoNoService,
    /// Tidegate told only which header names the client, with the service
    NoNumbers,
    /// Tidegate told only which header names the client, as a filter alone
    NoNumbersNoService,
    /// Tidegate's step policy, with the service and upstream stats
    Step,
    /// Envoy's local_ratelimit at 95% of healthy capacity
    Static,
    /// Envoy's admission_control behind the static limit
    AdmissionControl,
    /// Envoy's adaptive_concurrency, measuring its minimum RTT
    AdaptiveMeasured,
    /// Envoy's adaptive_concurrency, given a fixed minimum RTT
    AdaptiveFixed,
    /// Envoy's circuit breaker on requests in flight
    Breaker,
    /// No limiter
    Unprotected,
}

/// The peers of a mixed service are given the numbers of the like-request upstream.
const USUAL_WORKERS: usize = 12;

impl Setup {
    pub fn name(self) -> String {
        self.value().get_name().to_owned()
    }

    pub fn about(self) -> String {
        self.value().get_help().map(ToString::to_string).unwrap_or_default()
    }

    fn value(self) -> clap::builder::PossibleValue {
        self.to_possible_value().expect("no variant is skipped")
    }

    pub fn is_tidegate(self) -> bool {
        self <= Self::Step
    }

    /// Whether the scenarios' targets are meant for it.
    pub fn has_targets(self) -> bool {
        self < Self::Step
    }

    /// The set-ups that a scenario is played through unless others are named.
    pub fn usual(scenario: &Scenario) -> &'static [Self] {
        use Setup::*;
        match (scenario.scoring.mixed, scenario.is_healthy()) {
            (true, true) => &[NoNumbers],
            (true, false) => &[NoNumbers, AdaptiveMeasured, AdaptiveFixed, Breaker],
            (false, _) => &Self::value_variants()[..Unprotected as usize],
        }
    }

    /// The scenario as this set-up knows it. With no quota configured, the oracle applies none.
    pub fn adapt(self, scenario: Scenario) -> Scenario {
        match self {
            Self::NoNumbers | Self::NoNumbersNoService => scenario.without_numbers(),
            _ => scenario,
        }
    }

    pub fn bootstrap(self, scenario: &Scenario, upstream: SocketAddr) -> Bootstrap {
        let in_front = |listener: Listener, patch| {
            // Envoy's default timeout of 15 s would cut streams short.
            let rest = merge(route("/", UPSTREAM), json!({"route": {"timeout": "0s"}}));
            let cluster = merge(either_protocol_cluster(UPSTREAM, upstream), patch);
            Bootstrap::default().listener(listener.route(rest)).cluster(cluster)
        };
        let proxy = |filters: Vec<Value>| in_front(Listener::new(MAIN).filters(filters), json!({}));
        let tidegate =
            |patch| proxy(vec![Plugin::tidegate(merge(scenario.limiter_config(), patch)).filter()]);
        let watching = |policy| {
            tidegate(json!({"adapt": {"policy": policy, "upstream_stats": {"admin_cluster": ADMIN_CLUSTER}}})).admin_cluster().controller()
        };
        let capacity = scenario.capacity(&(0.0..1.0));
        let proxies = scenario.proxies as f64;
        let workers = if scenario.scoring.mixed { USUAL_WORKERS } else { scenario.workers() };
        let workers = workers.div_ceil(scenario.proxies);
        let quotas = || local_ratelimit(scenario, bucket(1e6, 1_000_000));
        let fixed_rate = || local_ratelimit(scenario, bucket(0.95 * capacity / proxies, 100));
        let bootstrap = match self {
            Self::Auto => watching("auto"),
            Self::Step => watching("step"),
            Self::NoNumbers => tidegate(json!({})).controller(),
            Self::AutoNoService | Self::NoNumbersNoService => tidegate(json!({})),
            Self::Static => proxy(vec![fixed_rate()]),
            Self::AdmissionControl => {
                // It counts only failures, so a timeout has to turn slowness into one.
                let timeout = json!({"route": {"timeout": seconds(scenario.scoring.in_time)}});
                let listener = Listener::new(MAIN)
                    .filters([fixed_rate(), admission_control()])
                    .route(merge(route(Call::USUAL_PATH, UPSTREAM), timeout));
                in_front(listener, json!({}))
            }
            Self::AdaptiveMeasured => proxy(vec![
                quotas(),
                adaptive_concurrency(
                    workers,
                    json!({"interval": "60s", "buffer": {"value": 100}, "min_concurrency": workers}),
                ),
            ]),
            Self::AdaptiveFixed => proxy(vec![
                quotas(),
                adaptive_concurrency(
                    workers,
                    json!({"fixed_value": seconds(8.0 * Call::USUAL_TIME.mean), "buffer": {"value": 0}}),
                ),
            ]),
            Self::Breaker => {
                // 40 for 12 workers: a queue that still drains in time when the upstream is three times slower.
                let requests = (workers * 10).div_ceil(3);
                let breaker =
                    json!({"circuit_breakers": {"thresholds": [{"max_requests": requests}]}});
                in_front(Listener::new(MAIN).filters([quotas()]), breaker)
            }
            Self::Unprotected => proxy(vec![]),
        };
        bootstrap.workers(scenario.workers_per_proxy)
    }
}

fn seconds(seconds: f64) -> String {
    format!("{seconds:.3}s")
}

fn bucket(rate: f64, burst: u32) -> Value {
    json!({"max_tokens": burst, "tokens_per_fill": rate.round().max(1.0) as u32, "fill_interval": "1s"})
}

fn local_ratelimit(scenario: &Scenario, shared: Value) -> Value {
    let quota = scenario.numbers.map(|numbers| bucket(numbers.quota, numbers.quota_burst));
    crate::native::local_ratelimit(quota, shared)
}

/// A short window and a high threshold, so that it reacts within the length of a disturbance.
fn admission_control() -> Value {
    let config = json!({
        "success_criteria": {},
        "sampling_window": "5s",
        "sr_threshold": {"default_value": {"value": 95}, "runtime_key": "admission.threshold"},
    });
    http_filter("admission_control", "AdmissionControl", config)
}

/// Its limit grows through any calm spell; capping it shortens the way back down.
fn adaptive_concurrency(workers: usize, min_rtt: Value) -> Value {
    let controller = json!({
        "concurrency_limit_params": {"concurrency_update_interval": "0.1s", "max_concurrency_limit": 8 * workers},
        "min_rtt_calc_params": min_rtt,
    });
    http_filter(
        "adaptive_concurrency",
        "AdaptiveConcurrency",
        json!({"gradient_controller_config": controller}),
    )
}
