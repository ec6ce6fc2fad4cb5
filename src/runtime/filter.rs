//! One root of the filter: a limiter, a member of the election, and a controller in case it wins.

use crate::config::{Config, ConfigError};
use crate::host::Host;
use crate::request::Headers;
use crate::request::digest::{SECRET_VARIABLE, Secret};
use crate::runtime::controller::Controller;
use crate::runtime::election::{HEARTBEAT, Member, PublicConfig};
use crate::runtime::limiter::StreamId;
use crate::runtime::limiter::{Action, Limiter};
use crate::runtime::{naming, refused_config, tick};
use crate::store::{Kind, Store};
use crate::units::Seconds;
use std::rc::Rc;
use std::sync::Arc;

const SECRET: Kind = Kind::new("secret");

pub struct Filter {
    pub limiter: Limiter,
    pub controller: Controller,
    member: Member,
    ticked: Seconds,
    /// Zero until the first tick: the VM that Envoy configures only to test a config never ticks.
    last_heartbeat: Seconds,
    /// Whether the limiter or the controller has work that needs the fast tick.
    busy: bool,
    controlling: bool,
    /// It has nothing to do, and another root keeps its config in force.
    dormant: bool,
}

impl Filter {
    pub fn new(
        host: Rc<dyn Host>,
        config: Arc<Config>,
        config_text: &Arc<Vec<u8>>,
        plugin_name: &str,
        now: Seconds,
    ) -> Result<Self, ConfigError> {
        let secret = secret(&host, &config)?;
        let name = naming::limiter(&host, &config, plugin_name);
        let store = Store::new(host, &name);
        refused_config::note_accepted(&store, plugin_name, config_text);
        let published = PublicConfig::encode(&config, config_text, secret)
            .map_err(|_| ConfigError::new("", "the config is not a JSON object"))?;
        Ok(Self {
            limiter: Limiter::new(&store, config, secret, now),
            controller: Controller::of_filter(&store),
            member: Member::new(&store, config_text, published, now),
            ticked: Seconds::ZERO,
            last_heartbeat: Seconds::ZERO,
            busy: false,
            controlling: false,
            dormant: false,
        })
    }

    pub fn request(
        &mut self,
        id: StreamId,
        headers: Headers,
        complete: bool,
        now: Seconds,
    ) -> Action {
        if std::mem::take(&mut self.dormant) {
            // An operator's order may have come since the last tick.
            self.limiter.tick(&mut Vec::new(), now);
        }
        self.member.note_request(now);
        self.busy = true;
        self.limiter.request(id, headers, complete, now)
    }

    /// The time until the next tick is wanted. It can change with any request.
    pub fn tick_period(&self) -> Seconds {
        if self.limiter.is_queueing() {
            tick::QUEUEING
        } else if self.busy || self.controlling {
            tick::BUSY
        } else if self.controller.holds_lease() || self.last_heartbeat == Seconds::ZERO {
            tick::CONTROLLING
        } else if self.dormant {
            tick::DORMANT
        } else {
            tick::IDLE
        }
    }

    /// Returns the queued requests whose wait is over.
    pub fn tick(&mut self, now: Seconds) -> Vec<(StreamId, Action)> {
        let resolved = self.limiter.serve_queues(now);
        if now - self.ticked < tick::BUSY - tick::QUEUEING {
            return resolved;
        }
        self.ticked = now;
        let mut woken = Vec::new();
        self.busy = self.limiter.tick(&mut woken, now)
            || now - self.member.last_request() < HEARTBEAT * 2.0;
        // Sparse traffic wakes a gate more often than a heartbeat is due, and must not put that off.
        let heartbeat = now - self.last_heartbeat >= HEARTBEAT - tick::BUSY
            || self.last_heartbeat == Seconds::ZERO
            || !woken.is_empty();
        if heartbeat {
            self.last_heartbeat = now;
            let is_idle = !self.busy && woken.is_empty() && !self.controller.holds_lease();
            self.dormant = is_idle && self.member.rest(now);
            if !self.dormant {
                self.member.heartbeat(&woken, &|| self.limiter.take_over(), now);
            }
        }
        // The roots of a listener that drains would answer with the terms of its old config.
        if self.limiter.has_command && self.member.is_in_force() {
            self.limiter.serve_operator(now);
        }
        if heartbeat && !self.dormant || self.controller.holds_lease() {
            self.controlling = self.controller.tick(now);
        }
        resolved
    }

    /// The root is going away in good order.
    pub fn close(&mut self, now: Seconds) {
        if self.last_heartbeat > Seconds::ZERO || self.member.last_request() > Seconds::ZERO {
            self.limiter.close(now);
            self.controller.resign();
            self.member.leave();
        }
    }
}

/// The secret that keys are digested with: the operator's, or else one made for this process.
fn secret(host: &Rc<dyn Host>, config: &Config) -> Result<Secret, ConfigError> {
    match (given_secret(host), config.needs_secret()) {
        (Some(_), _) | (None, None) => Ok(secret_of_vm(host)),
        (None, Some(field)) => {
            let place = "in the VM's environment, in every plugin with this vm_id";
            Err(ConfigError::new(field, format!("needs {SECRET_VARIABLE} {place}")))
        }
    }
}

fn given_secret(host: &Rc<dyn Host>) -> Option<Secret> {
    let given = host.env(SECRET_VARIABLE).filter(|secret| !secret.trim_ascii().is_empty());
    given.map(|secret| Secret::new(&secret))
}

pub(super) fn secret_of_vm(host: &Rc<dyn Host>) -> Secret {
    given_secret(host).unwrap_or_else(|| process_secret(&Store::process_wide(host.clone())))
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
