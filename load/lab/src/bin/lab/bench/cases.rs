//! What is measured, and what each figure is held against.

use super::traffic::{Key, Traffic};
use crate::native;
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::path::PathBuf;
use tidegate_lab::config::{
    self, ADMIN_CLUSTER, Bootstrap, Build, Listener, MAIN, Plugin, UPSTREAM, cluster, http_filter,
    http2_cluster, merge,
};
use tidegate_lab::model::CLIENT_HEADER;
use tidegate_lab::{Protocol, jwt};

const RATELIMIT_CLUSTER: &str = "ratelimit";
pub const IDLE_CLUSTERS: usize = 500;
const RULES: usize = 200;
const OVERRIDES: usize = 10_000;

/// What the cases' Envoys refer to.
pub struct Fixtures {
    pub upstream: SocketAddr,
    pub ratelimit: SocketAddr,
    pub llm: SocketAddr,
    pub noop: PathBuf,
    pub reader: PathBuf,
}

#[derive(Clone)]
pub enum Filter {
    None,
    /// With per-client buckets, and its own quota headers.
    LocalRatelimit,
    RatelimitService,
    Noop,
    /// A module that reads each chunk of a response, and does nothing with it.
    Reader,
    Tidegate(Value),
}

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub filter: Filter,
    pub traffic: Traffic,
    pub workers: usize,
    pub build: Build,
    /// The case that differs from this one only in the thing measured.
    pub against: Option<&'static str>,
    /// The case whose cost is first taken from both, to compare what each adds to it.
    pub above: Option<&'static str>,
    /// The highest acceptable ratio to that case.
    pub target: Option<f64>,
}

/// Quotas and a ceiling that are charged on every request and never reached.
/// A key that fails to resolve is denied, so that it shows as a wrong status.
fn roomy(patch: Value) -> Filter {
    Filter::Tidegate(roomy_config(patch))
}

fn roomy_config(patch: Value) -> Value {
    let config = json!({
        "exempt_paths": ["/healthz"],
        "client": {"rate": 100_000, "burst": 200_000, "missing": "deny"},
        "ceiling": {"rate": 1_000_000},
    });
    let mut config = merge(config, patch);
    if config["client"]["key"].is_null() {
        config["client"]["key"] = json!([{"header": CLIENT_HEADER}]);
    }
    config
}

/// Only the last rule matches the benchmark's requests, and only its override lets a client in.
fn many_rules() -> Filter {
    let prefix = |rule| {
        if rule == RULES { "/api".into() } else { format!("/service-{rule}/") }
    };
    let rules: Vec<_> = (1..=RULES).map(|rule| json!({"name": format!("rule{rule}"), "match": {"path_prefix": prefix(rule)}, "cost": 2})).collect();
    roomy(json!({"client": {"burst": 0}, "rules": rules, "overrides": overrides(OVERRIDES)}))
}

/// One limit on the client's key, one on a key of its own, and one for everyone.
fn stacked_limits() -> Filter {
    roomy(json!({"limits": [
        {"name": "monthly", "windows": ["1000000000/month"]},
        {"name": "site", "key": [{"header": "host"}], "rate": 1_000_000},
        {"name": "api", "match": {"path": "/api/**"}, "key": "everyone", "rate": 1_000_000},
    ]}))
}

fn token_limit() -> Filter {
    let limit = json!({"name": "tokens", "rate": 1_000_000, "cost": {"from": "llm_usage"}});
    roomy(json!({"limits": [limit]}))
}

pub fn overrides(count: usize) -> Value {
    (0..count).map(|client| json!({"key": Key::name(client), "rate": 100_000 + client})).collect()
}

pub fn all() -> Vec<Case> {
    let usual = Traffic::USUAL;
    let keyed = |key| Traffic { key, ..usual };
    let clients = |clients| Traffic { clients, ..usual };
    let http2 = Traffic { protocol: Protocol::Http2, ..usual };
    let grpc = Traffic { grpc: true, ..http2 };
    let streams = Traffic { events: 1000, ..usual };
    let client = |client: Value| roomy(json!({"client": client}));
    let plain = || roomy(json!({}));
    let base = |name, filter, traffic| Case {
        name,
        filter,
        traffic,
        workers: 1,
        build: Build::Wasm,
        against: None,
        above: None,
        target: None,
    };
    let peer = |name, filter| Case { against: Some("noop"), ..base(name, filter, usual) };
    let held = |name, filter, traffic, against, target| Case {
        against: Some(against),
        target: Some(target),
        ..base(name, filter, traffic)
    };
    let native = |name, filter, traffic, against, above| Case {
        build: Build::Native,
        above: Some(above),
        ..held(name, filter, traffic, against, 1.0)
    };
    let in_debt = || client(json!({"rate": "1/min"}));
    let on_four = |case| Case { workers: 4, ..case };
    let mut cases = vec![
        peer("no-filter", Filter::None),
        peer("local-ratelimit", Filter::LocalRatelimit),
        peer("ratelimit-service", Filter::RatelimitService),
        base("noop", Filter::Noop, usual),
        held("tidegate", plain(), usual, "noop", 1.25),
        // Every client is always within five requests of a rejection.
        held("near-quota", client(json!({"rate": 1000, "burst": 5})), usual, "noop", 1.35),
        // The slow refill keeps every client in debt, and so in the table.
        held("100k-clients", in_debt(), clients(100_000), "noop", 1.35),
        held("many-rules", many_rules(), usual, "noop", 1.35),
        held("stacked-limits", stacked_limits(), usual, "tidegate", 1.1),
        base("reader-stream", Filter::Reader, streams),
        held("llm-stream", token_limit(), streams, "reader-stream", 1.25),
        base("noop-jwt", Filter::Noop, keyed(Key::Jwt)),
        held(
            "jwt",
            client(json!({"key": [{"jwt_claim": "sub"}]})),
            keyed(Key::Jwt),
            "noop-jwt",
            1.35,
        ),
        base("noop-address", Filter::Noop, keyed(Key::Address)),
        held(
            "address",
            client(json!({"key": [{"address": {}}]})),
            keyed(Key::Address),
            "noop-address",
            1.35,
        ),
        base("noop-http2", Filter::Noop, http2),
        held("http2", plain(), http2, "noop-http2", 1.35),
        base("noop-grpc", Filter::Noop, grpc),
        held("grpc", plain(), grpc, "noop-grpc", 1.35),
        held(
            "rejection",
            client(json!({"rate": "1/day", "burst": 1})),
            Traffic { status: 429, ..usual },
            "tidegate",
            0.6,
        ),
        on_four(base("spread-keys", plain(), usual)),
        on_four(held("hot-key", plain(), clients(1), "spread-keys", 1.15)),
        native("native", plain(), usual, "local-ratelimit", "no-filter"),
        base("local-100k-clients", Filter::LocalRatelimit, clients(100_000)),
        native(
            "native-100k-clients",
            in_debt(),
            clients(100_000),
            "local-100k-clients",
            "no-filter",
        ),
        on_four(base("no-filter-hot-key", Filter::None, clients(1))),
        on_four(base("local-hot-key", Filter::LocalRatelimit, clients(1))),
        on_four(native(
            "native-hot-key",
            plain(),
            clients(1),
            "local-hot-key",
            "no-filter-hot-key",
        )),
    ];
    for (name, wasm) in [
        ("native-near-quota", "near-quota"),
        ("native-many-rules", "many-rules"),
        ("native-stacked-limits", "stacked-limits"),
        ("native-llm-stream", "llm-stream"),
        ("native-address", "address"),
        ("native-http2", "http2"),
        ("native-grpc", "grpc"),
        ("native-rejection", "rejection"),
    ] {
        let twin = cases.iter().find(|case| case.name == wasm).cloned();
        let (build, against) = (Build::Native, Some(wasm));
        cases.extend(twin.map(|twin| Case { name, build, against, target: None, ..twin }));
    }
    cases
}

impl Case {
    pub fn bootstrap(&self, fixtures: &Fixtures) -> Bootstrap {
        let mut bootstrap = Bootstrap::default().workers(self.workers).build(self.build);
        let mut listener = Listener::new(MAIN);
        let mut route = config::route("/", UPSTREAM);
        match self.traffic.key {
            Key::Header => {}
            Key::Jwt => listener = listener.filters([jwt::filter("payload")]),
            Key::Address => {
                listener = listener
                    .with_manager(json!({"use_remote_address": true, "xff_num_trusted_hops": 1}))
            }
        }
        let bucket =
            json!({"max_tokens": 1_000_000, "tokens_per_fill": 1_000_000, "fill_interval": "1s"});
        let module = |path| {
            let plugin = Plugin::from_text("").module(path);
            Some(plugin.with(json!({"failure_policy": "FAIL_CLOSED"})).filter())
        };
        let filter = match &self.filter {
            Filter::None => None,
            Filter::LocalRatelimit => Some(merge(
                native::local_ratelimit(Some(bucket.clone()), bucket),
                json!({"typed_config": {"enable_x_ratelimit_headers": "DRAFT_VERSION_03"}}),
            )),
            Filter::Noop => module(&fixtures.noop),
            Filter::Reader => module(&fixtures.reader),
            Filter::RatelimitService => {
                bootstrap = bootstrap.cluster(http2_cluster(RATELIMIT_CLUSTER, fixtures.ratelimit));
                route["route"]["rate_limits"] = native::per_client();
                let service = json!({"transport_api_version": "V3", "grpc_service": {"envoy_grpc": {"cluster_name": RATELIMIT_CLUSTER}}});
                let config = json!({"domain": "bench", "timeout": "5s", "failure_mode_deny": true, "rate_limit_service": service});
                Some(http_filter("ratelimit", "RateLimit", config))
            }
            Filter::Tidegate(config) => {
                bootstrap = bootstrap.controller();
                Some(Plugin::tidegate(config.clone()).filter())
            }
        };
        let cluster = match self.traffic.protocol {
            _ if self.traffic.events > 0 => cluster(UPSTREAM, fixtures.llm),
            Protocol::Http1 => cluster(UPSTREAM, fixtures.upstream),
            Protocol::Http2 => http2_cluster(UPSTREAM, fixtures.upstream),
        };
        bootstrap.listener(listener.filters(filter).route(route)).cluster(cluster)
    }
}

pub fn idle_path(cluster: usize) -> String {
    format!("/{cluster}/")
}

/// A gateway with a route to each of [`IDLE_CLUSTERS`] clusters.
pub fn idle_gateway(upstream: SocketAddr, with_tidegate: bool) -> Bootstrap {
    let mut bootstrap = Bootstrap::default().admin_cluster();
    let mut listener = Listener::new(MAIN);
    if let (true, Filter::Tidegate(config)) = (
        with_tidegate,
        roomy(json!({"adapt": {"upstream_stats": {"admin_cluster": ADMIN_CLUSTER}}})),
    ) {
        bootstrap = bootstrap.controller();
        listener = listener.filters([Plugin::tidegate(config).filter()]);
    }
    for index in 0..IDLE_CLUSTERS {
        let name = format!("service-{index}");
        listener = listener.route(config::route(&idle_path(index), &name));
        bootstrap = bootstrap.cluster(cluster(&name, upstream));
    }
    bootstrap.listener(listener)
}

/// Limiter 0 is on the listener [`MAIN`], and each of the others on one of its own.
pub fn many_limiters(upstream: SocketAddr, count: usize, patch: Value) -> Bootstrap {
    let config = roomy_config(patch);
    let listener = |index| {
        let name = if index == 0 { MAIN.into() } else { format!("limiter-{index}") };
        let filter = Plugin::tidegate(config.clone()).name(&name).filter();
        Listener::new(&name).filters([filter]).route(config::route("/", UPSTREAM))
    };
    let bootstrap = Bootstrap::default().controller().cluster(cluster(UPSTREAM, upstream));
    (0..count).map(listener).fold(bootstrap, Bootstrap::listener)
}
