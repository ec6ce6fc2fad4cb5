//! One worker's lanes: one for each upstream cluster that it has sent a request to.

use crate::admit::gate::lane::Lane;
use crate::admit::gate::{GATES, Limits, MAX_GATES};
use crate::config::{Config, Per};
use crate::host::Seconds;
use crate::request::digest::fingerprint;
use crate::store::Store;
use crate::telemetry::Fault;
use hashbrown::{HashMap, HashSet};

/// The controller watches a gate for a while after each reminder.
const REMIND_EVERY: Seconds = 1.0;

pub struct Lanes {
    store: Store,
    worker: u64,
    initial: Limits,
    slow_after: Seconds,
    per: Per,
    by_cluster: HashMap<Vec<u8>, usize>,
    lanes: Vec<Entry>,
    relisted: Seconds,
}

struct Entry {
    lane: Lane,
    cluster: String,
    gate: u64,
    reminded: Seconds,
}

impl Lanes {
    pub fn new(store: &Store, config: &Config) -> Self {
        Self {
            store: store.clone(),
            worker: store.host.random(),
            initial: Limits::initial(config),
            slow_after: config.adapt.slow_after(),
            per: config.ceiling.as_ref().map(|ceiling| ceiling.per).unwrap_or_default(),
            by_cluster: HashMap::new(),
            lanes: Vec::new(),
            relisted: Seconds::NEG_INFINITY,
        }
    }

    /// The lane of the current request.
    pub fn choose(&mut self) -> usize {
        let cluster = match self.per {
            Per::Cluster => self.store.host.property(b"xds\0cluster_name").unwrap_or_default(),
            Per::Limiter => Vec::new(),
        };
        self.open(cluster)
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
            let lane = Lane::new(&self.store, &name, self.worker, self.initial, self.slow_after);
            self.lanes.push(Entry {
                lane,
                gate: fingerprint(&name),
                cluster: name,
                reminded: Seconds::NEG_INFINITY,
            });
            self.lanes.len() - 1
        } else {
            self.store.telemetry.fault(Fault::TooManyClusters, "");
            self.open(Vec::new())
        };
        if remember {
            self.by_cluster.insert(cluster, index);
        }
        index
    }

    pub fn get(&mut self, index: usize) -> Option<&mut Lane> {
        self.lanes.get_mut(index).map(|entry| &mut entry.lane)
    }

    /// Reports to the gates. Adds those that the controller should watch to `woken`, and says
    /// whether any lane is still busy.
    pub fn tick(&mut self, woken: &mut Vec<u64>, now: Seconds) -> bool {
        let mut busy = false;
        for entry in self.lanes.iter_mut().filter(|entry| entry.lane.is_unsettled()) {
            if now - entry.reminded >= REMIND_EVERY {
                entry.reminded = now;
                woken.push(entry.gate);
            }
            entry.lane.tick(now);
            if entry.lane.is_unsettled() {
                busy = true;
            } else {
                // The controller stops looking at a gate with no traffic.
                entry.reminded = Seconds::NEG_INFINITY;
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
        for entry in self.lanes.iter().filter(|entry| !listed.contains(&entry.gate)) {
            self.store.add_name(&GATES, &entry.cluster, MAX_GATES + 1);
        }
    }
}
