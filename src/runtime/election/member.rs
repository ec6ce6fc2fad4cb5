//! One filter root's part in the election: its heartbeat, and putting its config forward.

use super::lost_workers::Presence;
use super::{Candidate, Election, HEARTBEAT, PublicConfig};
use crate::request::digest::fingerprint;
use crate::runtime::gate_list::MAX_GATES;
use crate::runtime::registry;
use crate::store::Store;
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};

/// An incident can see a few rollbacks. This many to one root means two live configs with one name.
const MAX_ROLLBACKS: u32 = 10;
/// So does serving new connections beside the config in force for this long.
const MAX_COMPETITION: Seconds = seconds(5.0);
/// The registry can be lost, and the service and the status view go by it.
const REGISTER_EVERY: Seconds = seconds(5.0);

pub struct Member {
    store: Store,
    id: u64,
    presence: Presence,
    candidate: Candidate,
    published_text: Vec<u8>,
    /// Stands for the config in the log. Equal text gives an equal number in every proxy.
    config_number: u32,
    rollbacks: u32,
    /// When it last did not compete with the config in force.
    at_peace: Seconds,
    registered: Seconds,
    /// Its last heartbeat.
    renewed: Seconds,
}

impl Member {
    pub fn new(store: &Store, config_text: &[u8], published_text: Vec<u8>, now: Seconds) -> Self {
        let (id, config_id) = (store.host.random(), fingerprint(&published_text));
        Self {
            store: store.clone(),
            id,
            presence: Presence::new(id, now),
            candidate: Candidate { id: config_id, loaded: now, ..Candidate::default() },
            published_text,
            config_number: (fingerprint(config_text) >> 32) as u32,
            rollbacks: 0,
            at_peace: now,
            registered: -Seconds::INFINITY,
            renewed: Seconds::ZERO,
        }
    }

    /// Looks at one request in each heartbeat, since asking for its connection costs a host call.
    pub fn note_request(&mut self, now: Seconds) {
        let own = &mut self.candidate;
        if now - own.last_request >= HEARTBEAT {
            own.last_request = now;
            let id = self.store.host.property(b"connection\0id").and_then(|id| id.try_into().ok());
            own.newest_connection = own.newest_connection.max(id.map_or(0, u64::from_le_bytes));
        }
    }

    /// Up to a heartbeat early, and zero if there has been none.
    pub fn last_request(&self) -> Seconds {
        self.candidate.last_request
    }

    pub fn is_in_force(&self) -> bool {
        Election::read(&self.store).config.id == self.candidate.id
    }

    /// For a root with nothing to report. True if another is keeping its config in force, and it
    /// has done the little that is left of a heartbeat. Of roots that rest, the last to beat cannot.
    pub fn rest(&mut self, now: Seconds) -> bool {
        if self.renewed <= self.candidate.last_request {
            return false;
        }
        let incumbent = Election::read(&self.store).config;
        let kept_by_another = incumbent.id == self.candidate.id
            && incumbent.renewed > self.renewed
            && now - incumbent.renewed < HEARTBEAT * 2.0;
        if kept_by_another {
            self.presence.report(&self.store);
            if self.candidate.last_request > Seconds::ZERO {
                Election::update(&self.store, |election| election.renew_worker(self.id, now));
            }
        }
        kept_by_another
    }

    /// Shows that this root is alive, and tells the leader which gates have traffic. Calls
    /// `publish` before its config comes into force.
    pub fn heartbeat(&mut self, woken_gates: &[u64], publish: &dyn Fn(), now: Seconds) {
        self.renewed = now;
        self.presence.report(&self.store);
        let (own, incumbent) = (self.candidate, Election::read(&self.store).config);
        let differs = incumbent.id != own.id;
        let replaces = differs && own.replaces(&incumbent, now);
        let rolled_back = differs && !replaces && own.is_rolled_back_to(&incumbent, now);
        let takes_over = replaces || rolled_back;
        if takes_over {
            publish();
            PublicConfig::write_text(&self.store, &self.published_text);
        }
        // A rollback counts as a new load, or the config it undoes would still be the newer.
        let loaded = if rolled_back { now } else { own.loaded };
        self.renew(takes_over.then_some(loaded), woken_gates, now);
        if takes_over || !woken_gates.is_empty() {
            registry::call_for_service(&self.store);
        }
        if takes_over || now - self.registered >= REGISTER_EVERY {
            self.registered = now;
            registry::register(&self.store, now);
        }
        self.detect_shared_name(differs && own.competes_with(&incumbent, now), rolled_back, now);
    }

    /// With `take_over_as_of`, this root's config comes into force as if loaded at that time.
    fn renew(&self, take_over_as_of: Option<Seconds>, woken_gates: &[u64], now: Seconds) {
        let (own, telemetry) = (&self.candidate, &self.store.telemetry);
        let updated = Election::update(&self.store, |election| {
            // Another root with this config may have been quicker.
            let first = take_over_as_of.filter(|_| election.config.id != own.id);
            if let Some(loaded) = first {
                election.config = Candidate { id: own.id, loaded, ..Candidate::default() };
            }
            if election.config.id == own.id {
                election.config.renew(own, now);
            }
            if own.last_request > Seconds::ZERO {
                election.renew_worker(self.id, now);
            }
            election.woken_gates.extend(woken_gates);
            election.woken_gates.truncate(MAX_GATES);
            (first.is_some(), election.lease.renewed)
        });
        let (took_over, lease_renewed) = updated.unwrap_or_default();
        if took_over {
            let (limiter, version, config) = (&telemetry.label, crate::VERSION, self.config_number);
            log::info!("tidegate {limiter}: version {version} is running config {config:08x}");
        }
        if lease_renewed > Seconds::ZERO {
            let age_ms = (now - lease_renewed).0 * 1e3;
            self.store.host.record(telemetry.gauge("controller_age_ms"), age_ms as u64);
        }
    }

    fn detect_shared_name(&mut self, competing: bool, rolled_back: bool, now: Seconds) {
        self.rollbacks += u32::from(rolled_back);
        let too_long = competing && now - self.at_peace > MAX_COMPETITION;
        if !competing || too_long {
            self.at_peace = now;
        }
        if too_long || rolled_back && self.rollbacks >= MAX_ROLLBACKS {
            self.store.telemetry.fault(Fault::NameShared, "");
        }
    }

    /// Keeps the leader from taking this root for a trapped one.
    pub fn leave(&self) {
        Election::update(&self.store, |election| {
            election.workers.retain(|worker| worker.id != self.id)
        });
    }
}
