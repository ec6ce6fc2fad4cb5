//! One controller's part in the election: taking the lease, and renewing it.

use super::{Election, HEARTBEAT, Lease, PublicConfig, Worker, lost_workers};
use crate::request::digest::fingerprint;
use crate::store::Store;
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};
use std::rc::Rc;

/// A worker that has not renewed its entry for this long has trapped.
const WORKER_LOST: Seconds = seconds(5.0);
/// The service also falls silent while Envoy compiles a new module, but not for this long.
const SERVICE_LOST: Seconds = seconds(3.0);

pub struct Leadership {
    pub is_service: bool,
    pub abstains: bool,
    store: Store,
    id: u64,
    config_id: u64,
    /// The config with that id, if this release can lead its filters.
    published: Option<Rc<PublicConfig>>,
    /// When this root took the lease from a service that has not come back.
    service_missing: Option<Seconds>,
}

/// What the leader has to act on in one tick.
pub struct Mandate {
    pub config_id: u64,
    pub published: Rc<PublicConfig>,
    /// Another controller may have led since this one's last tick.
    pub newly_elected: bool,
    pub woken_gates: Vec<u64>,
}

impl Leadership {
    pub fn new(store: &Store, is_service: bool) -> Self {
        Self {
            is_service,
            abstains: false,
            store: store.clone(),
            id: store.host.random() | 1,
            config_id: 0,
            published: None,
            service_missing: None,
        }
    }

    /// Takes or renews the lease. `None` means that this controller does not lead.
    pub fn renew(&mut self, now: Seconds) -> Option<Mandate> {
        if self.abstains {
            return None;
        }
        let (election, bid) =
            (Election::read(&self.store), Lease::new(self.id, self.is_service, now));
        let lease = election.lease;
        if !lease.yields_to(&bid) {
            return None;
        }
        let exists = election.removed_for(now).is_none();
        let Some(published) = exists.then(|| self.follow(election.config.id)).flatten() else {
            if lease.is_held_by(self.id) {
                self.resign();
            }
            return None;
        };
        let fresh = lease.is_held_by(self.id) && now - lease.renewed < HEARTBEAT;
        let (previous, woken_gates) = match fresh && election.woken_gates.is_empty() {
            true => (lease, Vec::new()),
            false => self.take_lease(bid)?,
        };
        self.notice_missing_service(&previous, now);
        let newly_elected = !previous.is_held_by(self.id);
        Some(Mandate { config_id: self.config_id, published, newly_elected, woken_gates })
    }

    /// Frees the lease, so that the next leader need not wait for it to expire.
    pub fn resign(&self) {
        Election::update(&self.store, |election| election.lease.give_up(self.id));
    }

    /// Returns the lease as it was, and the gates that workers have woken.
    fn take_lease(&self, bid: Lease) -> Option<(Lease, Vec<u64>)> {
        let (previous, woken_gates, lost) = Election::update(&self.store, |election| {
            let Election { lease, workers, woken_gates, .. } = election;
            lease.yields_to(&bid).then(|| {
                // Timed by the last renewal: when all of Envoy was paused, nobody is lost.
                let silent = |worker: &mut Worker| lease.renewed - worker.renewed > WORKER_LOST;
                let lost: Vec<_> = workers.extract_if(.., silent).collect();
                (std::mem::replace(lease, bid), std::mem::take(woken_gates), lost)
            })
        })??;
        lost_workers::add(&self.store, &lost);
        Some((previous, woken_gates))
    }

    fn follow(&mut self, config_id: u64) -> Option<Rc<PublicConfig>> {
        if config_id != self.config_id && config_id != 0 {
            let text = PublicConfig::read_text(&self.store);
            if fingerprint(&text) == config_id {
                let published = PublicConfig::decode(&text).filter(|config| config.by_this_release);
                (self.config_id, self.published) = (config_id, published.map(Rc::new));
            } else {
                // Two roots published at once. With no config in force, one does it again.
                Election::update(&self.store, |election| election.config.id = 0);
            }
        }
        self.published.clone()
    }

    fn notice_missing_service(&mut self, previous: &Lease, now: Seconds) {
        let telemetry = &self.store.telemetry;
        if previous.is_held_by(self.id) {
            if self.service_missing.take_if(|since| now - *since > SERVICE_LOST).is_some() {
                telemetry.fault(Fault::ServiceLost, "");
            }
        } else if previous.is_service_of_another_release() {
            self.service_missing = None;
            log::info!(
                "tidegate {}: the controller service is of another release; a filter leads until Envoy restarts",
                telemetry.label
            );
        } else {
            self.service_missing = (previous.is_service() && !self.is_service).then_some(now);
        }
    }
}
