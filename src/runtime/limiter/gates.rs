//! One worker's gates: one for each upstream cluster that it has sent a request to.

use crate::admit::gate::queue::{Ticket, Verdict};
use crate::admit::gate::worker::WorkerGate;
use crate::config::{Config, Per};
use crate::request::digest::fingerprint;
use crate::runtime::gate_list::{self, Listing, MAX_GATES};
use crate::store::Store;
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};
use hashbrown::{HashMap, HashSet};
use std::sync::Arc;

/// Waiting requests that leave in one callback. Envoy carries out each reply inside the callback of
/// the one before, so a few hundred would overflow the stack. The rest follow within a tick.
const MAX_RELEASED: usize = 32;

/// The controller watches a gate for a while after each reminder.
const REMIND_EVERY: Seconds = seconds(1.0);
const READ_LIST_WHEN_IDLE: Seconds = seconds(5.0);

pub struct Gates {
    store: Store,
    config: Arc<Config>,
    worker: u64,
    /// The host cannot take one back, so it is made only once a request may have to wait.
    pub doorbell: Option<u32>,
    /// Each cluster's entry, by id. Those that found no room lead to the shared gate's.
    by_cluster: HashMap<Vec<u8>, usize>,
    /// In order of id. An id is never used again, so a request cannot end at another's gate.
    entries: Vec<Entry>,
    last_id: usize,
    /// The entries that may have requests waiting. A gateway has hundreds that have none.
    queueing: Vec<usize>,
    list_read: Seconds,
}

struct Entry {
    id: usize,
    gate: Box<WorkerGate>,
    listing: Listing,
    fingerprint: u64,
    reminded: Seconds,
}

fn position(entries: &[Entry], id: usize) -> Option<usize> {
    entries.binary_search_by_key(&id, |entry| entry.id).ok()
}

fn find(entries: &mut [Entry], id: usize) -> Option<&mut Entry> {
    entries.get_mut(position(entries, id)?)
}

impl Gates {
    pub fn new(store: &Store, config: Arc<Config>) -> Self {
        Self {
            store: store.clone(),
            config,
            worker: store.host.random(),
            doorbell: None,
            by_cluster: HashMap::new(),
            entries: Vec::new(),
            queueing: Vec::new(),
            last_id: 0,
            list_read: -Seconds::INFINITY,
        }
    }

    /// The gate of the current request, ready to decide on it.
    pub fn choose(&mut self, now: Seconds) -> usize {
        let cluster = match self.config.ceiling.as_ref().map(|ceiling| ceiling.per) {
            Some(Per::Limiter) => Vec::new(),
            _ => self.store.host.property(b"xds\0cluster_name").unwrap_or_default(),
        };
        let id = self.open(cluster);
        let Some(Entry { gate, .. }) = find(&mut self.entries, id) else {
            return id;
        };
        gate.freshen(now);
        if gate.may_queue() && !self.queueing.contains(&id) {
            self.queueing.push(id);
            let make = || self.store.host.doorbell(self.worker);
            gate.doorbell = *self.doorbell.get_or_insert_with(make);
        }
        id
    }

    fn open(&mut self, cluster: Vec<u8>) -> usize {
        if let Some(id) = self.by_cluster.get(&cluster) {
            return *id;
        }
        // A dynamic forward proxy makes a cluster for every host that its clients name.
        let remember = self.by_cluster.len() < 2 * MAX_GATES || cluster.is_empty();
        let listing = match cluster.is_empty() {
            true => Some(gate_list::shared(&self.store)),
            false if remember => gate_list::add(&self.store, &String::from_utf8_lossy(&cluster)),
            false => None,
        };
        let id = match listing {
            Some(listing) => self.add_entry(listing),
            None => {
                self.store.telemetry.fault(Fault::TooManyClusters, "");
                self.open(Vec::new())
            }
        };
        if remember {
            self.by_cluster.insert(cluster, id);
        }
        id
    }

    fn add_entry(&mut self, listing: Listing) -> usize {
        self.last_id += 1;
        // An earlier entry for the same gate may still be reporting its last requests.
        let reporter = self.worker.wrapping_add(self.last_id as u64);
        self.entries.push(Entry {
            id: self.last_id,
            gate: Box::new(WorkerGate::new(&self.store, listing.name(), reporter, &self.config)),
            fingerprint: fingerprint(&listing.cluster),
            listing,
            reminded: -Seconds::INFINITY,
        });
        self.last_id
    }

    pub fn get(&mut self, id: usize) -> Option<&mut WorkerGate> {
        self.named(id).map(|(gate, _)| gate)
    }

    /// The gate with its cluster's name.
    pub fn named(&mut self, id: usize) -> Option<(&mut WorkerGate, &str)> {
        find(&mut self.entries, id).map(|entry| (&mut *entry.gate, entry.listing.cluster.as_str()))
    }

    fn that_queue(&self) -> impl Iterator<Item = &WorkerGate> {
        self.queueing
            .iter()
            .filter_map(|id| Some(&*self.entries.get(position(&self.entries, *id)?)?.gate))
    }

    pub fn is_queueing(&self) -> bool {
        self.that_queue().any(WorkerGate::is_queueing)
    }

    pub fn holds_places(&self) -> bool {
        self.that_queue().any(|gate| gate.flights.places.iter().any(|places| *places > 0))
    }

    /// The waiting requests whose wait is over, each with its queue.
    pub fn serve(&mut self, now: Seconds) -> Vec<(Ticket, Verdict, usize)> {
        let mut left = Vec::new();
        self.queueing.retain(|id| {
            let Some(Entry { gate, .. }) = find(&mut self.entries, *id) else {
                return false;
            };
            if gate.is_queueing() {
                left.extend(gate.serve(MAX_RELEASED - left.len(), now));
            }
            gate.is_queueing() || gate.may_queue() && gate.is_unsettled()
        });
        left
    }

    /// Reports to the gates. Adds those that the controller should watch to `woken`, and says
    /// whether any is still busy.
    pub fn tick(&mut self, woken: &mut Vec<u64>, now: Seconds) -> bool {
        let mut busy = false;
        for entry in self.entries.iter_mut().filter(|entry| entry.gate.is_unsettled()) {
            if now - entry.reminded >= REMIND_EVERY {
                entry.reminded = now;
                woken.push(entry.fingerprint);
            }
            entry.gate.tick(now);
            if entry.gate.is_unsettled() {
                busy = true;
            } else {
                // The controller stops looking at a gate with no traffic.
                entry.reminded = -Seconds::INFINITY;
            }
        }
        let period = if woken.is_empty() { READ_LIST_WHEN_IDLE } else { REMIND_EVERY };
        if !self.entries.is_empty() && now - self.list_read >= period {
            self.list_read = now;
            self.follow_list();
        }
        busy
    }

    /// Drops the gates that the leader has released, and lists again any that is still in use.
    fn follow_list(&mut self) {
        let listed: HashSet<Listing> = gate_list::read(&self.store).into_iter().collect();
        let has_room = listed.len() < MAX_GATES;
        let mut current = HashSet::new();
        self.entries.retain(|Entry { id, gate, listing, .. }| {
            let in_use = gate.is_unsettled() || gate.is_queueing();
            let relisted =
                || gate_list::add(&self.store, &listing.cluster).as_ref() == Some(listing);
            let is_current = listed.contains(listing) || in_use && relisted();
            current.extend(is_current.then_some(*id));
            is_current || in_use
        });
        let shared = self.by_cluster.get(&[][..]).copied();
        self.by_cluster.retain(|cluster, id| {
            let may_move_out = has_room && Some(*id) == shared && !cluster.is_empty();
            current.contains(id) && !may_move_out
        });
    }
}
