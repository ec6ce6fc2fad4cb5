//! The status view: who is throttled, and why the ceiling moved.

mod view;

pub use view::*;

use crate::admit::gate::{GATES, Gate};
use crate::config::Fleet;
use crate::fleet::View;
use crate::host::{Host, Seconds};
use crate::measure::heavy::{self, Hitter, RANKED};
use crate::policy::journal::rounded;
use crate::request::digest::Digest;
use crate::runtime::controller::governor::State;
use crate::runtime::election::{Election, Published};
use crate::runtime::registry;
use crate::store::Store;
use crate::telemetry::cluster_label;
use std::rc::Rc;

/// A limiter whose filters have been gone this long is left out.
const GONE: Seconds = 10.0;

pub fn collect(host: &Rc<dyn Host>, now: Seconds) -> Status {
    let names = registry::names(host);
    let limiters =
        names.into_iter().filter_map(|name| limiter(&Store::new(host.clone(), &name), name, now));
    Status { version: crate::VERSION.into(), limiters: limiters.collect() }
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then(|| rounded(value))
}

fn limiter(store: &Store, name: String, now: Seconds) -> Option<LimiterStatus> {
    let election = Election::read(store);
    if now - election.config.renewed > GONE {
        return None;
    }
    let lease = election.lease;
    let ranking = heavy::ranking(store, now);
    let ranked = |score: fn(&Hitter) -> f64| {
        let client = |hitter: &Hitter| ClientStatus {
            source: hitter.source(),
            digest: Digest(hitter.digest).to_string(),
            key: hitter.key(),
            requests: rounded(hitter.requests / ranking.head.span),
            rejected: rounded(hitter.rejected / ranking.head.span),
        };
        heavy::top(&ranking.first, RANKED, score).iter().map(client).collect()
    };
    let config = Published::read(store).unwrap_or_default().config;
    Some(LimiterStatus {
        name,
        shadow: config.shadow,
        fleet: config.fleet.as_ref().map(|config| fleet(store, config, now)),
        controller: ControllerStatus {
            run_by: if lease.is_service() { "service" } else { "filter" }.into(),
            age: rounded((now - lease.renewed).max(0.0)),
        },
        upstreams: store
            .names(&GATES)
            .iter()
            .map(|cluster| upstream(store, cluster, now))
            .collect(),
        heaviest: ranked(|hitter| hitter.requests),
        most_rejected: ranked(|hitter| hitter.rejected),
    })
}

fn fleet(store: &Store, config: &Fleet, now: Seconds) -> FleetStatus {
    let view = View::read(store, &View::key(store));
    FleetStatus {
        connected: view.is_connected(),
        problem: (view.failing != 0).then(|| view.problem.text().into()),
        synced_ago: (view.synced > 0.0).then(|| rounded((now - view.synced).max(0.0))),
        replicas: view.replicas(config),
        cap: view.cap(now),
        backlog: view.backlog,
    }
}

fn upstream(store: &Store, cluster: &str, now: Seconds) -> UpstreamStatus {
    let state = State::read(store, cluster);
    let gate = Gate::read(store, &Gate::key(store, cluster));
    let changes =
        state.journal.0.iter().filter(|change| change.at > 0.0).map(|change| ChangeStatus {
            ago: rounded((now - change.at).max(0.0)),
            from: finite(change.from),
            to: finite(change.to),
            reason: change.cause.to_string(),
        });
    UpstreamStatus {
        cluster: cluster_label(cluster),
        state: state.condition().name().into(),
        ceiling: finite(gate.head.limits.rate),
        in_flight: gate.in_flight(),
        in_flight_limit: finite(gate.head.limits.load),
        queued: gate.queued() as u32,
        signals: SignalsStatus {
            latency_p95: state.signals.latency_p95().map(rounded),
            normal_latency: state.auto.normal_latency().map(rounded),
            error_rate: state.signals.error_rate().map(rounded),
            saturation: state.signals.saturation().map(rounded),
        },
        changes: changes.collect(),
    }
}
