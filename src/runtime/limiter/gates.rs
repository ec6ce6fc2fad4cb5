//! One worker's gates: one for each upstream cluster that it has sent a request to.

use crate::admit::gate::queue::{Ticket, Verdict};
use crate::admit::gate::worker::WorkerGate;
use crate::admit::gate::{GATES, MAX_GATES};
use crate::config::{Config, Per};
use crate::request::digest::fingerprint;
use crate::store::Store;
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};
use hashbrown::{HashMap, HashSet};
use std::rc::Rc;

/// The controller watches a gate for a while after each reminder.
const REMIND_EVERY: Seconds = seconds(1.0);

pub struct Gates {
    store: Store,
    config: Rc<Config>,
    worker: u64,
    /// The host cannot take one back, so it is made only once a request may have to wait.
    pub doorbell: Option<u32>,
    by_cluster: HashMap<Vec<u8>, usize>,
    entries: Vec<Entry>,
    /// The entries that may have requests waiting. A gateway has hundreds that have none.
    queueing: Vec<usize>,
    relisted: Seconds,
}

struct Entry {
    gate: Box<WorkerGate>,
    cluster: String,
    fingerprint: u64,
    reminded: Seconds,
}

impl Gates {
    pub fn new(store: &Store, config: Rc<Config>) -> Self {
        Self {
            store: store.clone(),
            config,
            worker: store.host.random(),
            doorbell: None,
            by_cluster: HashMap::new(),
            entries: Vec::new(),
            queueing: Vec::new(),
            relisted: -Seconds::INFINITY,
        }
    }

    /// The gate of the current request, ready to decide on it.
    pub fn choose(&mut self, now: Seconds) -> usize {
        let cluster = match self.config.ceiling.as_ref().map(|ceiling| ceiling.per) {
            Some(Per::Limiter) => Vec::new(),
            _ => self.store.host.property(b"xds\0cluster_name").unwrap_or_default(),
        };
        let index = self.open(cluster);
        let Some(Entry { gate, .. }) = self.entries.get_mut(index) else {
            return index;
        };
        gate.freshen(now);
        if gate.may_queue() && !self.queueing.contains(&index) {
            self.queueing.push(index);
            let make = || self.store.host.doorbell(self.worker);
            gate.doorbell = *self.doorbell.get_or_insert_with(make);
        }
        index
    }

    fn open(&mut self, cluster: Vec<u8>) -> usize {
        if let Some(index) = self.by_cluster.get(&cluster) {
            return *index;
        }
        let name = String::from_utf8_lossy(&cluster).into_owned();
        // A dynamic forward proxy makes a cluster for every host that its clients name.
        let limit = if name.is_empty() { usize::MAX } else { MAX_GATES };
        let remember = self.by_cluster.len() < limit.saturating_mul(2);
        let index = if remember && self.store.add_name(&GATES, &name, limit) || name.is_empty() {
            self.entries.push(Entry {
                gate: Box::new(WorkerGate::new(&self.store, &name, self.worker, &self.config)),
                fingerprint: fingerprint(&name),
                cluster: name,
                reminded: -Seconds::INFINITY,
            });
            self.entries.len() - 1
        } else {
            self.store.telemetry.fault(Fault::TooManyClusters, "");
            self.open(Vec::new())
        };
        if remember {
            self.by_cluster.insert(cluster, index);
        }
        index
    }

    pub fn get(&mut self, index: usize) -> Option<&mut WorkerGate> {
        self.named(index).map(|(gate, _)| gate)
    }

    /// The gate with its cluster's name.
    pub fn named(&mut self, index: usize) -> Option<(&mut WorkerGate, &str)> {
        self.entries.get_mut(index).map(|entry| (&mut *entry.gate, entry.cluster.as_str()))
    }

    fn that_queue(&self) -> impl Iterator<Item = &WorkerGate> {
        self.queueing.iter().filter_map(|index| Some(&*self.entries.get(*index)?.gate))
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
        self.queueing.retain(|index| {
            let Some(Entry { gate, .. }) = self.entries.get_mut(*index) else {
                return false;
            };
            if gate.is_queueing() {
                left.extend(gate.serve(now));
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
        if !woken.is_empty() && now - self.relisted >= REMIND_EVERY {
            self.relisted = now;
            self.relist();
        }
        busy
    }

    /// A list of gates that was lost would leave the next controller none to govern.
    fn relist(&self) {
        let listed: HashSet<u64> = self.store.names(&GATES).iter().map(fingerprint).collect();
        for entry in self.entries.iter().filter(|entry| !listed.contains(&entry.fingerprint)) {
            self.store.add_name(&GATES, &entry.cluster, MAX_GATES + 1);
        }
    }
}
