//! The controller of one limiter. The service has one for each limiter, and so has each filter
//! root, but only the leader's does anything.

mod gauges;
pub mod governor;
mod signals;

use super::election::{Leadership, Published};
use crate::admit::gate::{GATES, MAX_GATES};
use crate::config::{Config, Per, Policy};
use crate::fleet::{Ceiling, Link, Portion};
use crate::host::Seconds;
use crate::measure::heavy;
use crate::measure::upstream_stats::{Reading, StatsReader};
use crate::request::digest::fingerprint;
use crate::store::Store;
use crate::telemetry::Fault;
use governor::Governor;

const GAUGES_PERIOD: Seconds = 1.0;
const STATS_PERIOD: Seconds = 0.5;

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
    fleet: Option<Link>,
    gauges_recorded: Seconds,
}

impl Controller {
    pub fn of_filter(store: &Store) -> Self {
        Self { store: store.clone(), leadership: Leadership::new(store, false), term: None }
    }

    pub fn of_service(store: &Store) -> Self {
        Self { store: store.clone(), leadership: Leadership::new(store, true), term: None }
    }

    pub fn holds_lease(&self) -> bool {
        self.term.is_some()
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
            term.adopt(&self.store, config, mandate.config_id);
        }
        for gate in mandate.woken_gates {
            if term.governors.iter().all(|governor| governor.fingerprint != gate) {
                term.list_gates(&self.store);
            }
            term.governors
                .iter_mut()
                .filter(|governor| governor.fingerprint == gate)
                .for_each(Governor::wake);
        }
        let syncing =
            term.fleet.as_mut().is_some_and(|fleet| fleet.tick(config, &mut term.governors, now));
        term.step(&self.store, config, now);
        let busy = syncing || term.governors.iter().any(|governor| governor.is_watched(now));
        if now - term.gauges_recorded >= GAUGES_PERIOD {
            term.gauges_recorded = now;
            self.record_gauges(&mandate.published, now);
        }
        busy
    }

    /// Those that belong to the limiter as a whole.
    fn record_gauges(&self, published: &Published, now: Seconds) {
        let (host, telemetry) = (&self.store.host, &self.store.telemetry);
        let ranking = heavy::ranking(&self.store, &heavy::CLIENTS, crate::units::seconds(now));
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

    /// Frees the lease, so that the next holder need not wait for it to lapse.
    pub fn resign(&mut self) {
        self.term = None;
        self.leadership.resign();
    }
}

impl Term {
    /// Starts to follow a config.
    fn adopt(&mut self, store: &Store, config: &Config, config_id: u64) {
        self.config_id = config_id;
        if shares_one_ceiling(config) {
            store.add_name(&GATES, "", usize::MAX);
        } else {
            for cluster in named_clusters(config) {
                store.add_name(&GATES, cluster, MAX_GATES);
            }
        }
        // A counter that first appears at 1 shows no increase to alert on.
        for fault in Fault::ALL {
            store.telemetry.fault_counter(fault);
        }
        self.list_gates(store);
        Link::adopt(&mut self.fleet, store, config);
        for governor in &mut self.governors {
            governor.wake();
            if self.fleet.is_none() {
                governor.portion = Portion::default();
            }
        }
    }

    fn list_gates(&mut self, store: &Store) {
        let known: hashbrown::HashSet<u64> =
            self.governors.iter().map(|governor| governor.fingerprint).collect();
        let new = store
            .names(&GATES)
            .into_iter()
            .filter(|cluster| !known.contains(&fingerprint(cluster)));
        self.governors.extend(new.map(|cluster| Governor::new(store, cluster)));
    }

    fn step(&mut self, store: &Store, config: &Config, now: Seconds) {
        let stats =
            config.adapt.upstream_stats.as_ref().filter(|_| config.adapt.policy != Policy::Off);
        let single = shares_one_ceiling(config);
        if let Some(stats) = stats {
            let followed = self.governors.iter().filter(|governor| governor.follows_stats(now));
            let mut clusters: Vec<&str> =
                followed.map(|governor| governor.cluster.as_str()).collect();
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
                Some(_) if single && governor.cluster.is_empty() => named_clusters(config)
                    .filter_map(|cluster| self.stats.take(cluster))
                    .reduce(combined),
                Some(_) if !single => self.stats.take(&governor.cluster),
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
    let worst = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(f64::max);
    Reading {
        span: a.span.max(b.span),
        completed: a.completed + b.completed,
        failed: a.failed + b.failed,

        in_flight: a.in_flight + b.in_flight,
        p95: worst(a.p95, b.p95),
        saturation: worst(a.saturation, b.saturation),
    }
}
