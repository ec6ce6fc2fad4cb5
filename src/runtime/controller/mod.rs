//! The controller of one limiter. The service runs one for each limiter, and so does each filter
//! root; only the one that holds the lease does anything.

mod gauges;
pub mod governor;
mod signals;

use super::election::{self, Board, HEARTBEAT, Lease, Worker};
use super::lost_workers;
use crate::admit::gate::{GATES, MAX_GATES};
use crate::config::{Config, Per, Policy};
use crate::fleet::{Ceiling, Link, Portion};
use crate::host::Seconds;
use crate::measure::heavy;
use crate::measure::upstream_stats::{Reading, StatsReader};
use crate::request::digest::fingerprint;
use crate::store::{Key, Store};
use crate::telemetry::Fault;
use governor::Governor;
use std::rc::Rc;

/// A worker that has not renewed its entry for this long has trapped.
const WORKER_LOST: Seconds = 5.0;
/// The service also falls silent while Envoy compiles a new module, but not for this long.
const SERVICE_LOST: Seconds = 3.0;
const STATS_PERIOD: Seconds = 0.5;

pub struct Controller {
    store: Store,
    board_key: Key,
    id: u64,
    is_service: bool,
    /// The digest of the config last published, and that config if this release can read it.
    config: (u64, Option<Rc<Config>>),
    /// Present while this controller holds the lease.
    term: Option<Term>,
    /// When this root took the lease from a service that has not come back.
    service_missing: Option<Seconds>,
}

#[derive(Default)]
struct Term {
    config_digest: u64,
    governors: Vec<Governor>,
    stats: StatsReader,
    stats_failing: bool,
    fleet: Option<Link>,
    reviewed: Seconds,
}

impl Controller {
    /// A filter root passes its own config, which saves parsing it again.
    pub fn new(store: &Store, own_config: Option<(u64, Rc<Config>)>) -> Self {
        Self {
            store: store.clone(),
            board_key: election::key(store),
            id: store.host.random() | 1,
            is_service: own_config.is_none(),
            config: own_config.map_or((0, None), |(digest, config)| (digest, Some(config))),
            term: None,
            service_missing: None,
        }
    }

    pub fn holds_lease(&self) -> bool {
        self.term.is_some()
    }

    /// Says whether any gate has traffic, and so needs the fast tick.
    pub fn tick(&mut self, now: Seconds) -> bool {
        let Some((config, woken)) = self.renew_lease(now) else {
            self.term = None;
            return false;
        };
        let term = self.term.get_or_insert_default();
        if term.config_digest != self.config.0 {
            term.adopt(&self.store, &config, self.config.0);
        }
        for gate in woken {
            if term.governors.iter().all(|governor| governor.fingerprint != gate) {
                term.list_gates(&self.store);
            }
            term.governors
                .iter_mut()
                .filter(|governor| governor.fingerprint == gate)
                .for_each(Governor::wake);
        }
        let syncing =
            term.fleet.as_mut().is_some_and(|fleet| fleet.tick(&config, &mut term.governors, now));
        term.step(&self.store, &config, now);
        if now - term.reviewed >= 1.0 {
            term.reviewed = now;
            self.review(&config, now);
        }
        syncing
            || self
                .term
                .iter()
                .flat_map(|term| &term.governors)
                .any(|governor| governor.is_watched(now))
    }

    /// The config in force and the gates with new traffic, if this controller holds the lease.
    fn renew_lease(&mut self, now: Seconds) -> Option<(Rc<Config>, Vec<u64>)> {
        let board: Board = self.store.read(&self.board_key);
        let lease = board.head.lease;
        if !lease.open_to(self.id, self.is_service, now) {
            return None;
        }
        let config = self.load_config(board.head.config.digest)?;
        if lease.holder == self.id && now - lease.renewed < HEARTBEAT && board.second.is_empty() {
            return Some((config, Vec::new()));
        }
        let (previous, lost, woken) =
            self.store.update(&self.board_key, |board: &mut Board| {
                board.head.lease.open_to(self.id, self.is_service, now).then(|| {
                    let own =
                        Lease { holder: self.id, is_service: self.is_service.into(), renewed: now };
                    // Timed by the last renewal: when all of Envoy was paused, nobody is lost.
                    let renewed = board.head.lease.renewed;
                    let silent = |worker: &mut Worker| renewed - worker.seen > WORKER_LOST;
                    let lost: Vec<_> = board.first.extract_if(.., silent).collect();
                    (
                        std::mem::replace(&mut board.head.lease, own),
                        lost,
                        std::mem::take(&mut board.second),
                    )
                })
            })??;
        if previous.holder != self.id {
            self.term = None;
            self.service_missing = (previous.is_service != 0 && !self.is_service).then_some(now);
        } else if self.service_missing.take_if(|since| now - *since > SERVICE_LOST).is_some() {
            self.store.telemetry.fault(Fault::ServiceLost, "");
        }
        lost_workers::add(&self.store, &lost);
        Some((config, woken))
    }

    /// A controller that cannot read the config, being an older release, leaves the lease to others.
    fn load_config(&mut self, digest: u64) -> Option<Rc<Config>> {
        if digest != self.config.0 && digest != 0 {
            let text = self.store.read_bytes(&election::config_key(&self.store));
            if fingerprint(&text) == digest {
                self.config = (digest, Config::parse(&text).ok().map(Rc::new));
            } else {
                // Two roots published at once. Clearing the entry makes one do it again.
                self.store
                    .update(&self.board_key, |board: &mut Board| board.head.config.digest = 0);
            }
        }
        self.config.1.clone()
    }

    /// Records the gauges that belong to the limiter as a whole.
    fn review(&self, config: &Config, now: Seconds) {
        let (host, telemetry) = (&self.store.host, &self.store.telemetry);
        let ranking = heavy::ranking(&self.store, now);
        let heaviest = ranking.first.iter().map(|hitter| hitter.requests).fold(0.0, f64::max);
        let anonymous = ranking
            .first
            .iter()
            .find(|hitter| hitter.source() == "anonymous")
            .map_or(0.0, |hitter| hitter.requests);
        let keyed = config.key_sources().next().is_some();
        let permille = |requests: f64| {
            if keyed { (1e3 * requests / ranking.head.requests.max(1.0)) as u64 } else { 0 }
        };
        let capacity = telemetry.gauge("table_capacity");
        host.record(capacity, config.table.clients().into());
        host.record(telemetry.gauge("top_client_permille"), permille(heaviest));
        host.record(telemetry.gauge("anonymous_permille"), permille(anonymous));
        host.record(telemetry.gauge("controller_is_service"), self.is_service.into());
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
        self.store.update(&self.board_key, |board: &mut Board| {
            if board.head.lease.holder == self.id {
                (board.head.lease.holder, board.head.lease.is_service) = (0, 0);
            }
        });
    }
}

impl Term {
    fn adopt(&mut self, store: &Store, config: &Config, digest: u64) {
        self.config_digest = digest;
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
