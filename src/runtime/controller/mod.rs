//! The controller of one limiter. The service has one for each limiter, and so has each filter
//! root, but only the leader's does anything.

mod gauges;
pub mod governor;
mod signals;

use super::election::{Leadership, PublicConfig};
use super::gate_list;
use crate::admit::orders::{Desk, Orders};
use crate::config::{Config, Per, Policy};
use crate::fleet::{Ceiling, Link, Portion};
use crate::measure::heavy;
use crate::measure::upstream_stats::{Reading, StatsReader};
use crate::request::digest::fingerprint;
use crate::store::Store;
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};
use governor::Governor;
use hashbrown::HashMap;

pub(super) use gauges::Gauges;

const UPKEEP_PERIOD: Seconds = seconds(1.0);
const STATS_PERIOD: Seconds = seconds(0.5);
/// A gate with no traffic is released after this long, or after that long if there are too many.
pub const IDLE_GATE_KEPT: Seconds = seconds(3600.0);
const IDLE_WHEN_CROWDED: Seconds = seconds(2.0);

pub struct Controller {
    store: Store,
    leadership: Leadership,
    term: Option<Term>,
}

/// What a controller keeps in memory for as long as it leads.
#[derive(Default)]
struct Term {
    config_id: u64,
    governors: Vec<Governor>,
    stats: StatsReader,
    stats_failing: bool,
    /// Whether it asks Redis or Envoy's stats for news.
    polls: bool,
    fleet: Option<Link>,
    /// Followed only outside a fleet, where no link does.
    orders: Orders,
    last_upkeep: Seconds,
}

impl Controller {
    pub fn of_filter(store: &Store) -> Self {
        Self { store: store.clone(), leadership: Leadership::new(store, false), term: None }
    }

    pub fn of_service(store: &Store) -> Self {
        Self { store: store.clone(), leadership: Leadership::new(store, true), term: None }
    }

    /// Never stands for leader: for a root that cannot make calls, in a proxy that has a service.
    pub fn abstain(&mut self) {
        self.leadership.abstains = true;
    }

    pub fn holds_lease(&self) -> bool {
        self.term.is_some()
    }

    /// Whether it leads, and has nothing to do on time unless a filter has news.
    pub fn only_waits(&self) -> bool {
        self.term.as_ref().is_some_and(|term| !term.polls)
    }

    /// Says whether any gate has traffic, and so needs the fast tick.
    pub fn tick(&mut self, now: Seconds) -> bool {
        let Some(mandate) = self.leadership.renew(now) else {
            self.term = None;
            return false;
        };
        if mandate.newly_elected {
            self.term = None;
        }
        let config = &mandate.published.config;
        let term = self.term.get_or_insert_default();
        if term.config_id != mandate.config_id {
            term.adopt(&self.store, config, mandate.config_id, now);
        }
        term.wake(&self.store, &mandate.woken_gates, now);
        let syncing =
            term.fleet.as_mut().is_some_and(|fleet| fleet.tick(config, &mut term.governors, now));
        term.follow_cap(&self.store, now);
        term.step(&self.store, config, now);
        let busy = syncing || term.governors.iter().any(|governor| governor.is_watched(now));
        if now - term.last_upkeep >= UPKEEP_PERIOD {
            term.last_upkeep = now;
            term.release_idle_gates(&self.store, config, now);
            self.record_gauges(&mandate.published, now);
        }
        busy
    }

    /// Those that belong to the limiter as a whole.
    fn record_gauges(&self, published: &PublicConfig, now: Seconds) {
        let (host, telemetry) = (&self.store.host, &self.store.telemetry);
        let ranking = heavy::ranking(&self.store, &heavy::CLIENTS, &heavy::RECENT, now);
        let heaviest = ranking.first.iter().map(|hitter| hitter.requests.0).fold(0.0, f64::max);
        let anonymous = ranking
            .first
            .iter()
            .find(|hitter| hitter.source() == "anonymous")
            .map_or(0.0, |hitter| hitter.requests.0);
        let keyed = published.has_keys;
        let permille = |requests: f64| {
            if keyed { (1e3 * requests / ranking.head.requests.0.max(1.0)) as u64 } else { 0 }
        };
        let capacity = telemetry.gauge("table_capacity");
        host.record(capacity, published.config.table.clients().into());
        host.record(telemetry.gauge("top_client_permille"), permille(heaviest));
        host.record(telemetry.gauge("anonymous_permille"), permille(anonymous));
        host.record(telemetry.gauge("controller_is_service"), self.leadership.is_service.into());
        host.add(telemetry.counter("controller_heartbeats"), 1);
        if host.read(capacity) == 0 {
            telemetry.fault(Fault::MetricsDropped, "");
        }
    }

    /// Takes the reply to a call. `status` is `None` if there was no response.
    pub fn reply(&mut self, token: u32, status: Option<u16>, body: &[u8], now: Seconds) -> bool {
        self.term.as_mut().is_some_and(|term| {
            term.stats.reply(now, token, status, body)
                || term.fleet.as_mut().is_some_and(|fleet| fleet.reply(token, status, body, now))
        })
    }

    /// Frees the lease, so that the next leader need not wait for it to expire.
    pub fn resign(&mut self) {
        self.term = None;
        self.leadership.resign();
    }
}

impl Term {
    /// Starts to follow a config.
    fn adopt(&mut self, store: &Store, config: &Config, config_id: u64, now: Seconds) {
        self.config_id = config_id;
        self.polls = config.fleet.is_some() || config.adapt.upstream_stats.is_some();
        if shares_one_ceiling(config) {
            gate_list::shared(store);
        } else {
            for cluster in named_clusters(config) {
                gate_list::add(store, cluster);
            }
        }
        // A counter that first appears at 1 shows no increase to alert on.
        for fault in Fault::ALL {
            store.telemetry.fault_counter(fault);
        }
        self.follow_gate_list(store, now);
        Link::adopt(&mut self.fleet, store, config);
        for governor in &mut self.governors {
            governor.wake();
            if self.fleet.is_none() {
                governor.portion = Portion::default();
            }
        }
    }

    /// Passes an operator's cap on to the governors. In a fleet the link does, with their shares.
    fn follow_cap(&mut self, store: &Store, now: Seconds) {
        if self.fleet.is_some() {
            return;
        }
        self.orders.follow(store, &Desk::read(store));
        let cap = self.orders.cap(now).map(|(rate, _)| rate);
        for governor in self.governors.iter_mut().filter(|it| it.portion.cap != cap) {
            governor.portion.cap = cap;
            governor.wake();
        }
    }

    /// Makes a governor for each gate that has none, and drops those whose gates are not listed.
    fn follow_gate_list(&mut self, store: &Store, now: Seconds) {
        let governors = self.governors.drain(..);
        let mut known: HashMap<_, _> = governors.map(|it| (it.fingerprint, it)).collect();
        for listing in gate_list::read(store) {
            let kept =
                known.remove(&fingerprint(&listing.cluster)).filter(|it| it.listing == listing);
            self.governors.push(kept.unwrap_or_else(|| Governor::new(store, listing, now)));
        }
    }

    fn wake(&mut self, store: &Store, gates: &[u64], now: Seconds) {
        if gates.iter().any(|gate| self.governors.iter().all(|known| known.fingerprint != *gate)) {
            self.follow_gate_list(store, now);
        }
        let woken = self.governors.iter_mut().filter(|it| gates.contains(&it.fingerprint));
        woken.for_each(Governor::wake);
    }

    /// Envoy does not tell a module that a cluster is gone, so a long silence has to stand for it.
    fn release_idle_gates(&mut self, store: &Store, config: &Config, now: Seconds) {
        let idle_for = |governor: &Governor| now - governor.idle_since();
        let is_named =
            |it: &Governor| named_clusters(config).any(|name| name == it.listing.cluster);
        let mut idle: Vec<_> = (self.governors.iter())
            .filter(|it| idle_for(it) > IDLE_WHEN_CROWDED && !it.listing.cluster.is_empty())
            .filter(|it| !is_named(it))
            .collect();
        idle.sort_unstable_by(|a, b| idle_for(b).0.total_cmp(&idle_for(a).0));
        let excess = self.governors.len().saturating_sub(gate_list::CROWDED);
        let count = idle.partition_point(|it| idle_for(it) > IDLE_GATE_KEPT).max(excess);
        let released: Vec<_> = idle.iter().take(count).map(|it| it.listing.clone()).collect();
        if !released.is_empty() {
            gate_list::release(store, &released);
            self.follow_gate_list(store, now);
        }
    }

    /// Polls Envoy's stats, and has each governor decide with its cluster's.
    fn step(&mut self, store: &Store, config: &Config, now: Seconds) {
        let stats =
            config.adapt.upstream_stats.as_ref().filter(|_| config.adapt.policy != Policy::Off);
        let single = shares_one_ceiling(config);
        if let Some(stats) = stats {
            let followed = self.governors.iter().filter(|governor| governor.follows_stats(now));
            let mut clusters: Vec<&str> =
                followed.map(|governor| governor.listing.cluster.as_str()).collect();
            clusters.retain(|cluster| {
                !cluster.is_empty() && !stats.clusters.iter().any(|named| named == cluster)
            });
            clusters.extend(named_clusters(config));
            self.stats.filter_is_busy =
                self.governors.iter().any(|governor| governor.is_watched(now));
            self.stats.poll(
                &*store.host,
                now,
                stats,
                STATS_PERIOD.min(config.adapt.interval() / 2.0),
                &clusters,
            );
        }
        let problem = stats.and(self.stats.problem());
        if let Some(problem) = problem.filter(|_| !self.stats_failing) {
            store.telemetry.fault(Fault::UpstreamStats, problem);
        }
        self.stats_failing = problem.is_some();
        for governor in &mut self.governors {
            let reading = match stats {
                Some(_) if single && governor.listing.cluster.is_empty() => named_clusters(config)
                    .filter_map(|cluster| self.stats.take(cluster))
                    .reduce(combined),
                Some(_) if !single => self.stats.take(&governor.listing.cluster),
                _ => None,
            };
            governor.tick(store, config, reading, now);
        }
    }
}

fn shares_one_ceiling(config: &Config) -> bool {
    config.ceiling.as_ref().is_some_and(|ceiling| ceiling.per == Per::Limiter)
}

fn named_clusters(config: &Config) -> impl Iterator<Item = &str> {
    config.adapt.upstream_stats.iter().flat_map(|stats| &stats.clusters).map(String::as_str)
}

/// One reading for several clusters: counts add up, and the worst level stands.
fn combined(a: Reading, b: Reading) -> Reading {
    Reading {
        span: a.span.max(b.span),
        completed: a.completed + b.completed,
        failed: a.failed + b.failed,
        in_flight: a.in_flight + b.in_flight,
        p95: a.p95.into_iter().chain(b.p95).reduce(Seconds::max),
        saturation: a.saturation.into_iter().chain(b.saturation).reduce(f64::max),
    }
}
