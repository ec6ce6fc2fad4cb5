//! Leader election. Envoy runs a root of each filter on every thread, and perhaps a controller
//! service too. One of them at a time holds the limiter's lease, and runs its controller.
//!
//! The same record says which config that leader follows, and which workers are alive.

mod candidate;
mod leadership;
mod lost_workers;
mod member;
mod public_config;

pub use leadership::Leadership;
pub use member::Member;
pub use public_config::PublicConfig;

use crate::request::digest::fingerprint;
use crate::store::{Key, Kind, Record, Store};
use crate::units::{Seconds, seconds};
use bytemuck::{Pod, Zeroable};
use candidate::Candidate;

/// Every release must go on reading this version: two that could not would each elect a leader.
const ELECTION: Kind = Kind::new("board");

/// Roots and the leader renew their entries this often.
pub const HEARTBEAT: Seconds = seconds(0.25);
/// A lease or a config that has not been renewed for this long is free to take.
const EXPIRY: Seconds = seconds(1.0);
/// A limiter has been removed once none of its roots has ticked for this long. That leaves its
/// leader time to send Redis the last of what clients spent.
const REMOVED_AFTER: Seconds = seconds(3.0);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Lease {
    /// Zero if there is none.
    holder: u64,
    /// Zero for a filter root. A service puts the fingerprint of its release here.
    service: u64,
    pub renewed: Seconds,
}

impl Lease {
    fn new(holder: u64, is_service: bool, now: Seconds) -> Self {
        Self { holder, service: if is_service { this_release() } else { 0 }, renewed: now }
    }

    /// A holder keeps the lease while it renews it, except that the service displaces a filter.
    fn yields_to(&self, bid: &Self) -> bool {
        let expired = self.holder == 0 || bid.renewed - self.renewed > EXPIRY;
        expired || self.is_held_by(bid.holder) || bid.is_service() && !self.is_service()
    }

    fn is_held_by(&self, holder: u64) -> bool {
        self.holder == holder
    }

    pub fn is_service(&self) -> bool {
        self.service != 0
    }

    fn is_service_of_another_release(&self) -> bool {
        self.is_service() && self.service != this_release()
    }

    fn give_up(&mut self, holder: u64) {
        if self.is_held_by(holder) {
            (self.holder, self.service) = (0, 0);
        }
    }
}

fn this_release() -> u64 {
    fingerprint(crate::VERSION)
}

/// A root that has served requests.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Worker {
    id: u64,
    renewed: Seconds,
}

pub struct Election {
    pub lease: Lease,
    /// The config in force.
    pub config: Candidate,
    workers: Vec<Worker>,
    /// Fingerprints of the clusters that have had traffic since the leader last looked.
    woken_gates: Vec<u64>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head(Lease, Candidate);

type Stored = Record<Head, Worker, u64>;

impl Election {
    pub fn read(store: &Store) -> Self {
        Self::from_stored(store.read(&key(store)))
    }

    /// `change` may run several times. `None` means that it lost too many races.
    fn update<R>(store: &Store, mut change: impl FnMut(&mut Self) -> R) -> Option<R> {
        store.update(&key(store), |stored: &mut Stored| {
            let mut election = Self::from_stored(std::mem::replace(stored, Record::empty()));
            let result = change(&mut election);
            let Self { lease, config, workers, woken_gates } = election;
            *stored = Record { head: Head(lease, config), first: workers, second: woken_gates };
            result
        })
    }

    fn renew_worker(&mut self, id: u64, now: Seconds) {
        self.workers.retain(|worker| worker.id != id);
        self.workers.push(Worker { id, renewed: now });
    }

    /// For how long the limiter has had no filter, if it has been removed.
    pub fn removed_for(&self, now: Seconds) -> Option<Seconds> {
        Some(now - self.config.renewed).filter(|silence| *silence > REMOVED_AFTER)
    }

    fn from_stored(stored: Stored) -> Self {
        let Record { head: Head(lease, config), first: workers, second: woken_gates } = stored;
        Self { lease, config, workers, woken_gates }
    }
}

fn key(store: &Store) -> Key {
    store.key(&ELECTION, b"")
}
