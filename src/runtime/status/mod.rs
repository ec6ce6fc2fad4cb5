//! The status view: who is throttled, and why the ceiling moved.

mod listener;
mod view;

pub use listener::respond;
pub use view::*;

use crate::admit::gate::Gate;
use crate::admit::gate::limits::Published;
use crate::admit::orders::{self, Order};
use crate::config::Fleet;
use crate::fleet::View;
use crate::host::Host;
use crate::measure::heavy::{self, By, Hitter, Period, RANKED};
use crate::policy::journal::rounded;
use crate::request::digest::Digest;
use crate::runtime::checkpoint::{self, Checkpoint};
use crate::runtime::election::{Election, PublicConfig};
use crate::runtime::gate_list::{self, Listing};
use crate::runtime::{history, registry};
use crate::store::Store;
use crate::telemetry::cluster_label;
use crate::units::{Seconds, seconds};
use std::rc::Rc;

/// A limiter whose filters have been gone this long is left out.
const GONE: Seconds = seconds(10.0);
/// The upstreams of one limiter whose history is given. Each is some 5 KB of the view.
const MAX_CHARTED: usize = 50;

pub fn collect(host: &Rc<dyn Host>, with_history: bool, now: Seconds) -> Status {
    let names = registry::names(host);
    let limiters = names
        .into_iter()
        .filter_map(|name| limiter(&Store::new(host.clone(), &name), name, with_history, now));
    Status { version: crate::VERSION.into(), limiters: limiters.collect() }
}

fn ago(time: Seconds, now: Seconds) -> f64 {
    rounded((now - time).0.max(0.0))
}

fn finite(value: f64) -> Option<f64> {
    value.is_finite().then(|| rounded(value))
}

fn limiter(store: &Store, name: String, with_history: bool, now: Seconds) -> Option<LimiterStatus> {
    let election = Election::read(store);
    if now - election.config.renewed > GONE {
        return None;
    }
    let lease = election.lease;
    let config = PublicConfig::read(store).unwrap_or_default().config;
    let gates = gate_list::read(store);
    let orders = orders::read(store).first;
    let Rankings { heaviest, most_rejected, endpoints } =
        rankings(store, &gates, &heavy::RECENT, now);
    let mut charts_left = if with_history { MAX_CHARTED } else { 0 };
    Some(LimiterStatus {
        orders: orders.iter().filter_map(|it| order(it, now)).collect(),
        name,
        shadow: config.shadow,
        fleet: config.fleet.as_ref().map(|config| fleet(store, config, &orders, now)),
        controller: ControllerStatus {
            run_by: if lease.is_service() { "service" } else { "filter" }.into(),
            age: ago(lease.renewed, now),
        },
        upstreams: gates.iter().map(|gate| upstream(store, gate, &mut charts_left, now)).collect(),
        heaviest,
        most_rejected,
        endpoints,
        last_hour: rankings(store, &gates, &heavy::HOUR, now),
        last_day: rankings(store, &gates, &heavy::DAY, now),
    })
}

fn order(order: &Order, now: Seconds) -> Option<OrderStatus> {
    let digest = Digest(order.digest).to_string();
    let (kind, digest) = match order.subject.kind {
        _ if now >= order.until => return None,
        Order::BLOCK => ("block", digest),
        Order::GRANT => ("grant", digest),
        Order::CEILING => ("ceiling", String::new()),
        _ => return None,
    };
    let ([source, limit], ends_in) = (order.label(), ago(now, order.until));
    Some(OrderStatus { kind: kind.into(), source, digest, limit, amount: order.amount, ends_in })
}

fn fleet(store: &Store, config: &Fleet, orders: &[Order], now: Seconds) -> FleetStatus {
    let unsent = |order: &&Order| order.delivery != Order::DELIVERED && now < order.kept_until;
    let view = View::read(store, &View::key(store));
    FleetStatus {
        connected: view.is_connected(),
        problem: (view.failing != 0).then(|| view.problem.text().into()),
        synced_ago: (view.synced > Seconds::ZERO).then(|| ago(view.synced, now)),
        replicas: view.replicas(config),
        cap: view.cap(now).map(|cap| cap.0),
        backlog: view.backlog,
        unsent_orders: orders.iter().filter(unsent).count() as u32,
    }
}

fn published(store: &Store, cluster: &str, now: Seconds) -> Option<Published> {
    Published::read(store, &Published::key(store, cluster), now)
}

fn rankings(store: &Store, gates: &[Listing], period: &Period, now: Seconds) -> Rankings {
    let ranking = heavy::ranking(store, &heavy::CLIENTS, period, now);
    let ranked = |by: By| {
        let client = |hitter: &Hitter| ClientStatus {
            source: hitter.source(),
            digest: Digest(hitter.digest).to_string(),
            key: hitter.key(),
            requests: rounded(hitter.requests.per(ranking.head.span).0),
            rejected: rounded(hitter.rejected.per(ranking.head.span).0),
            in_flight: rounded(hitter.time / ranking.head.span),
        };
        by.top(&ranking.first, RANKED).iter().map(client).collect()
    };
    Rankings {
        heaviest: ranked(By::Time),
        most_rejected: ranked(By::Rejections),
        endpoints: endpoints(store, gates, period, now),
    }
}

fn endpoints(
    store: &Store,
    gates: &[Listing],
    period: &Period,
    now: Seconds,
) -> Vec<EndpointStatus> {
    let ranking = heavy::ranking(store, &heavy::ENDPOINTS, period, now);
    let endpoint = |hitter: &Hitter| {
        let cluster = hitter.source();
        let gate = gates.iter().find(|gate| gate.cluster == cluster);
        let published = gate.and_then(|gate| published(store, gate.name(), now));
        EndpointStatus {
            cluster: cluster_label(&cluster),
            template: hitter.key().unwrap_or_default(),
            bounded: published.is_some_and(|it| it.profile(hitter.id as u32).bound().is_some()),
            requests: rounded(hitter.requests.per(ranking.head.span).0),
            rejected: rounded(hitter.rejected.per(ranking.head.span).0),
            in_flight: rounded(hitter.time / ranking.head.span),
        }
    };
    By::Time.top(&ranking.first, 2 * RANKED).iter().map(endpoint).collect()
}

fn upstream(
    store: &Store,
    gate: &Listing,
    charts_left: &mut usize,
    now: Seconds,
) -> UpstreamStatus {
    let mut history = Vec::new();
    for mut point in if *charts_left > 0 { history::read(store, gate.name()) } else { Vec::new() } {
        point[0] = ago(seconds(point[0]), now);
        history.extend((point[0] < history::SPAN.0).then(|| point.map(finite)));
    }
    *charts_left -= usize::from(!history.is_empty());
    let Checkpoint { head: summary, .. } = store.read(&checkpoint::key(store, gate.name()));
    let limits = published(store, gate.name(), now).map(|published| published.limits);
    let queued = Gate::queued(store, gate.name(), now);
    let changes = summary.journal.0.iter().filter(|change| change.at.0 > 0.0);
    let changes = changes.map(|change| ChangeStatus {
        ago: ago(change.at, now),
        from: finite(change.from.0),
        to: finite(change.to.0),
        reason: change.cause.to_string(),
    });
    UpstreamStatus {
        cluster: cluster_label(&gate.cluster),
        state: summary.condition().into(),
        unrelieved: summary.unrelieved().map(Into::into),
        ceiling: finite(summary.own_ceiling.0).filter(|_| summary.stamp.0 > 0.0),
        in_flight: summary.in_flight as u32,
        in_flight_limit: limits.and_then(|limits| finite(limits.in_flight().0)),
        queued,
        signals: SignalsStatus {
            latency_p95: summary.latency_p95.get().map(rounded),
            normal_latency: summary.normal_latency.get().map(rounded),
            error_rate: summary.error_rate.get().map(rounded),
            saturation: summary.saturation.get().map(rounded),
        },
        changes: changes.collect(),
        history,
    }
}
