//! The workers that fell silent, and have neither come back nor been replaced.

use super::Worker;
use crate::store::{Kind, Record, Store};
use crate::telemetry::Fault;
use crate::units::Seconds;

const LOST: Kind = Kind::new("lost_workers");
const MAX_LOST: usize = 1_024;

type Lost = Record<(), Worker>;

/// For the leader, when it takes silent workers out of the election.
pub(super) fn add(store: &Store, workers: &[Worker]) {
    for worker in workers {
        store.telemetry.fault(Fault::WorkerLost, "");
        store.update(&store.key(&LOST, b""), |lost: &mut Lost| {
            lost.first.push(*worker);
            lost.first.truncate(MAX_LOST);
        });
    }
}

/// A live root, as a sign that a lost worker is well again.
pub struct Presence {
    id: u64,
    /// When it was made, until it has been taken for a lost root's replacement.
    born: Option<Seconds>,
}

impl Presence {
    pub fn new(id: u64, now: Seconds) -> Self {
        Self { id, born: Some(now) }
    }

    /// Strikes this root off the list, or else one that it replaces. Envoy makes a new root when it
    /// reloads a trapped VM, and for each worker when the config changes.
    pub fn report(&mut self, store: &Store) {
        let key = store.key(&LOST, b"");
        let lost: Lost = store.read(&key);
        let own = lost.first.iter().find(|worker| worker.id == self.id);
        let replaced = || lost.first.iter().find(|worker| Some(worker.renewed) < self.born);
        let found = own.or_else(replaced).map(|worker| worker.id);
        if let Some(id) = found {
            let struck = store.update(&key, |lost: &mut Lost| {
                lost.first.extract_if(.., |worker| worker.id == id).count() > 0
            });
            self.born.take_if(|_| id != self.id && struck == Some(true));
        }
        let count = lost.first.len() - usize::from(found.is_some());
        store.host.record(store.telemetry.gauge("workers_lost"), count as u64);
    }
}
