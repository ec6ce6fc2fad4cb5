//! One root of the filter: a limiter, its entry on the board, and a controller in reserve.

use crate::admit::gate::MAX_GATES;
use crate::admit::gate::traffic::StreamId;
use crate::config::{Config, ConfigError};
use crate::host::{Host, Seconds};
use crate::request::Headers;
use crate::request::digest::{SECRET_VARIABLE, Secret, fingerprint};
use crate::runtime::controller::Controller;
use crate::runtime::election::{self, Board, Candidate, HEARTBEAT, LIMITERS, MAX_LIMITERS, Worker};
use crate::runtime::limiter::{Action, Limiter};
use crate::runtime::lost_workers::Presence;
use crate::runtime::{naming, refused_config, tick};
use crate::store::{Kind, Store};
use crate::telemetry::Fault;
use std::rc::Rc;

const SECRET: Kind = Kind::new("secret");

/// Each rollback revives a root once, and an incident can see a few. This many means two live
/// configs with one name.
const REVIVALS: u32 = 10;
/// So does serving new connections beside the config in force for this long.
const RIVALRY: Seconds = 5.0;
/// The list of limiters can be lost, and the service and the status view go by it.
const RELIST_EVERY: Seconds = 5.0;

pub struct Filter {
    pub limiter: Limiter,
    pub controller: Controller,
    store: Store,
    name: String,
    config_text: Vec<u8>,
    candidate: Candidate,
    id: u64,
    presence: Presence,
    revivals: u32,
    /// When it was last no rival to the config in force.
    unrivalled: Seconds,
    ticked: Seconds,
    /// Zero until the first tick: the VM that Envoy configures only to test a config never ticks.
    announced: Seconds,
    listed: Seconds,
    busy: bool,
    controlling: bool,
}

impl Filter {
    pub fn new(
        host: Rc<dyn Host>,
        config: Config,
        config_text: &[u8],
        plugin_name: &str,
        now: Seconds,
    ) -> Result<Self, ConfigError> {
        let secret = match (
            host.env(SECRET_VARIABLE).filter(|secret| !secret.trim_ascii().is_empty()),
            config.needs_secret(),
        ) {
            (Some(secret), _) => Secret::new(&secret),
            (None, None) => process_secret(&Store::process_wide(host.clone())),
            (None, Some(field)) => {
                return Err(ConfigError::new(
                    field,
                    format!(
                        "needs {SECRET_VARIABLE} in the VM's environment, in every plugin with this vm_id"
                    ),
                ));
            }
        };
        let name = naming::limiter(&host, &config, plugin_name);
        let store = Store::new(host, &name);
        refused_config::note_accepted(&store, plugin_name);
        let id = store.host.random();
        let (config, digest) = (Rc::new(config), fingerprint(config_text));
        Ok(Self {
            limiter: Limiter::new(&store, config.clone(), secret, now),
            controller: Controller::new(&store, Some((digest, config))),
            id,
            presence: Presence::new(id, now),
            store,
            name,
            config_text: config_text.to_vec(),
            candidate: Candidate { digest, born: now, ..Candidate::default() },
            revivals: 0,
            unrivalled: now,
            ticked: 0.0,
            announced: 0.0,
            listed: Seconds::NEG_INFINITY,
            busy: false,
            controlling: false,
        })
    }

    pub fn request(&mut self, id: StreamId, headers: Headers, now: Seconds) -> Action {
        if now - self.candidate.served >= HEARTBEAT {
            self.candidate.served = now;
            let connection =
                self.store.host.property(b"connection\0id").and_then(|id| id.try_into().ok());
            self.candidate.connection =
                self.candidate.connection.max(connection.map_or(0, u64::from_le_bytes));
        }
        self.busy = true;
        self.limiter.request(id, headers, now)
    }

    /// The time until the next tick is wanted. It can change with any request.
    pub fn tick_period(&self) -> Seconds {
        if self.limiter.is_queueing() {
            tick::QUEUEING
        } else if self.busy || self.controlling {
            tick::BUSY
        } else if self.controller.holds_lease() || self.announced == 0.0 {
            tick::CONTROLLING
        } else {
            tick::IDLE
        }
    }

    /// Returns the queued requests whose wait is over.
    pub fn tick(&mut self, now: Seconds) -> Vec<(StreamId, Action)> {
        let resolved = self.limiter.poll_queue(now);
        if now - self.ticked < tick::BUSY - tick::QUEUEING {
            return resolved;
        }
        self.ticked = now;
        let mut woken = Vec::new();
        self.busy =
            self.limiter.tick(&mut woken, now) || now - self.candidate.served < 2.0 * HEARTBEAT;
        let heartbeat = now - self.announced >= HEARTBEAT - tick::BUSY || self.announced == 0.0;
        if heartbeat || !woken.is_empty() {
            self.announce(&woken, now);
        }
        if heartbeat || self.controller.holds_lease() {
            self.controlling = self.controller.tick(now);
        }
        resolved
    }

    fn announce(&mut self, woken: &[u64], now: Seconds) {
        self.announced = now;
        self.presence.report(&self.store);
        let (store, own) = (&self.store, &self.candidate);
        let key = election::key(store);
        let incumbent = store.read::<election::Head, Worker, u64>(&key).head.config;
        let contested = incumbent.digest != own.digest;
        let revived =
            contested && !own.succeeds(&incumbent, now) && own.is_revived(&incumbent, now);
        let publish = contested && own.succeeds(&incumbent, now) || revived;
        if publish || now - self.listed >= RELIST_EVERY {
            self.listed = now;
            Store::process_wide(store.host.clone()).add_name(&LIMITERS, &self.name, MAX_LIMITERS);
        }
        if publish {
            store.update_bytes(&election::config_key(store), &mut |text| {
                text.clone_from(&self.config_text);
                true
            });
        }
        let updated = store.update(&key, |board: &mut Board| {
            let config = &mut board.head.config;
            // Another root with this config may have been quicker.
            let published = publish && config.digest != own.digest;
            if published {
                *config = Candidate {
                    digest: own.digest,
                    born: if revived { now } else { own.born },
                    ..Candidate::default()
                };
            }
            if config.digest == own.digest {
                config.merge(own, now);
            }
            board.first.retain(|worker| worker.id != self.id);
            board.first.extend((own.served > 0.0).then_some(Worker { id: self.id, seen: now }));
            board.second.extend(woken);
            board.second.truncate(MAX_GATES);
            (published, board.head.lease.renewed)
        });
        let (published, renewed) = updated.unwrap_or_default();
        if published {
            let (limiter, config) = (&store.telemetry.label, own.digest >> 32);
            log::info!(
                "tidegate {limiter}: version {} is running config {config:08x}",
                crate::VERSION
            );
        }
        if renewed > 0.0 {
            store
                .host
                .record(store.telemetry.gauge("controller_age_ms"), ((now - renewed) * 1e3) as u64);
        }
        self.revivals += u32::from(revived);
        let rival = contested && own.rivals(&incumbent, now);
        let lasting = rival && now - self.unrivalled > RIVALRY;
        if !rival || lasting {
            self.unrivalled = now;
        }
        if lasting || revived && self.revivals >= REVIVALS {
            store.telemetry.fault(Fault::NameShared, "");
        }
    }

    /// The root is going away in good order.
    pub fn close(&mut self, now: Seconds) {
        if self.announced > 0.0 || self.candidate.served > 0.0 {
            self.limiter.close(now);
            self.controller.resign();
            self.store.update(&election::key(&self.store), |board: &mut Board| {
                board.first.retain(|worker| worker.id != self.id)
            });
        }
    }
}

/// The first root to ask makes the secret; all others read it.
fn process_secret(store: &Store) -> Secret {
    let fresh = [store.host.random(), store.host.random()];
    let mut secret = Vec::new();
    store.update_bytes(&store.key(&SECRET, b""), &mut |stored| {
        let absent = stored.is_empty();
        if absent {
            stored.extend(bytemuck::bytes_of(&fresh));
        }
        secret.clone_from(stored);
        absent
    });
    Secret::new(&secret)
}
