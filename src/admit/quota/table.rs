//! The client table: a fixed number of sets in shared data, each holding a bounded run of clients.
//!
//! A client's set never depends on the table's size, which only bounds each set's length. So a
//! resize moves nobody, and old and new configs can share the table while a listener drains.

use super::debts::Debt;
use super::reset::WallClock;
use super::sizes::Sizes;
use super::slot::{self, Client};
use crate::config::Config;
use crate::host::MetricId;
use crate::request::digest::ClientId;
use crate::store::{Key, Kind, Loaded, MAX_ATTEMPTS, Store, TRAILER_BYTES};
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};
use std::ops::Range;
use std::rc::Rc;

const CLIENTS: Kind = Kind::new("clients");

/// With the default size a full set just fits a 4 KiB allocation, and all of them 32 MB.
pub(super) const SETS: u64 = 7_400;
/// Room for a client with two buckets and a little more. A set grows for clients that need more.
const BYTES_PER_CLIENT: usize = 64;
/// A set is sized this many standard deviations above its mean, so about one in a million
/// overflows at full capacity.
const MARGIN: f64 = 4.7;
/// A client that owes nothing is forgotten after this long.
pub(super) const FORGET_AFTER: Seconds = seconds(600.0);
/// A client that sends this many requests a second is as worth keeping as one with half its quota used.
const HEAVY_USE: f64 = 100.0;

pub struct Table {
    store: Store,
    key: Key,
    /// How many clients a set holds, however large they are.
    ways: usize,
    sizes: Rc<Sizes>,
    clock: Rc<WallClock>,
    occupancy: MetricId,
    evictions: MetricId,
}

/// A client that has been read, and may be changed and then stored.
pub struct Slot {
    pub id: ClientId,
    pub client: Client,
    set: Loaded,
    place: Range<usize>,
}

#[derive(Default)]
struct Turnover {
    added: i64,
    forgotten: i64,
    evicted: i64,
}

impl Table {
    pub fn new(store: &Store, config: &Config) -> Self {
        let mean = f64::from(config.table.clients()) / SETS as f64;
        Self {
            store: store.clone(),
            key: store.key(&CLIENTS, &[0, 0]),
            ways: (mean + MARGIN * mean.sqrt() + 2.0).max(8.0) as usize,
            sizes: Rc::new(Sizes::new(config)),
            clock: Rc::new(WallClock::new(store.host.clone())),
            occupancy: store.telemetry.gauge("table_clients"),
            evictions: store.telemetry.counter("table_evictions"),
        }
    }

    /// Frees the memory of every client.
    pub fn erase(store: &Store) {
        (0..SETS as u16).for_each(|set| store.erase(&store.key(&CLIENTS, &set.to_le_bytes())));
        store.host.record(store.telemetry.gauge("table_clients"), 0);
    }

    /// For one whose config lacks the clients' terms.
    pub fn with_sizes(self, sizes: Sizes) -> Self {
        Self { sizes: Rc::new(sizes), ..self }
    }

    /// Applies `change` to the client, and stores the client if it returns `Ok`.
    /// `None` means that the update lost too many races.
    pub fn update<T, E>(
        &mut self,
        now: Seconds,
        id: ClientId,
        mut change: impl FnMut(&mut Client) -> Result<T, E>,
    ) -> Option<Result<T, E>> {
        let mut result = None;
        let stored =
            self.update_client(now, id, &mut |client| result.insert(change(client)).is_ok());
        result.filter(|_| stored)
    }

    /// Applies and stores a change that cannot fail.
    pub fn edit(&mut self, now: Seconds, id: ClientId, mut change: impl FnMut(&mut Client)) {
        self.update_client(now, id, &mut |client| {
            change(client);
            true
        });
    }

    pub(super) fn debts_in(&mut self, set: u64, now: Seconds) -> Vec<Debt> {
        self.turn_to(set);
        let set = self.store.read_bytes(&self.key);
        slot::entries(&set).flat_map(|entry| entry.debts(&self.sizes, &self.clock, now)).collect()
    }

    pub fn set_of(id: ClientId) -> u64 {
        id % SETS
    }

    pub fn clients_in(&mut self, set: u64) -> Vec<ClientId> {
        self.turn_to(set);
        slot::entries(&self.store.read_bytes(&self.key)).map(|entry| entry.id()).collect()
    }

    fn turn_to(&mut self, set: u64) {
        if let Some(index) = self.key.bytes.last_chunk_mut() {
            *index = (set as u16).to_le_bytes();
        }
    }

    fn update_client(
        &mut self,
        now: Seconds,
        id: ClientId,
        change: &mut dyn FnMut(&mut Client) -> bool,
    ) -> bool {
        for _ in 0..MAX_ATTEMPTS {
            let mut slot = self.open(now, id);
            if !change(&mut slot.client) || self.commit(slot, now) {
                return true;
            }
        }
        self.store.telemetry.fault(Fault::Contention, "");
        false
    }

    pub fn open(&mut self, now: Seconds, id: ClientId) -> Slot {
        self.turn_to(Self::set_of(id));
        let mut set = self.store.load(&self.key);
        let place = slot::locate(&set.bytes, id).unwrap_or_else(|| {
            self.store.telemetry.fault(Fault::CorruptRecord, "");
            set.bytes.clear();
            0..0
        });
        let stored = set.bytes.get(place.clone()).unwrap_or_default();
        Slot { id, client: Client::load(stored, id, &self.sizes, &self.clock, now), set, place }
    }

    /// Stores the client, unless its set has changed since it was opened.
    pub fn commit(&mut self, Slot { id, client, mut set, place }: Slot, now: Seconds) -> bool {
        let mut turnover = Turnover { added: place.is_empty().into(), ..Turnover::default() };
        client.store(&mut set.bytes, place);
        if turnover.added > 0 || self.overflows(&set.bytes) {
            self.make_room(&mut set.bytes, id, now, &mut turnover);
        }
        self.turn_to(Self::set_of(id));
        let stored = self.store.swap(&self.key, set);
        let growth = turnover.added - turnover.forgotten - turnover.evicted;
        for (metric, amount) in [(self.occupancy, growth), (self.evictions, turnover.evicted)] {
            if stored && amount != 0 {
                self.store.host.add(metric, amount);
            }
        }
        stored
    }

    fn overflows(&self, set: &[u8]) -> bool {
        set.len() + TRAILER_BYTES > self.ways * BYTES_PER_CLIENT
            && slot::entries(set).count() > self.ways
    }

    /// Drops idle clients, then those who have used least of their quota, until the set fits.
    fn make_room(&self, set: &mut Vec<u8>, keep: ClientId, now: Seconds, turnover: &mut Turnover) {
        loop {
            let others = slot::entries(set).filter(|entry| entry.id() != keep);
            let least = others
                .map(|entry| {
                    let (share, use_now) = entry.stake(&self.sizes, &self.clock, now);
                    let idle = share == 0.0 && entry.idle_for(now) > FORGET_AFTER;
                    let worth = share + use_now / (use_now + HEAVY_USE);
                    (if idle { 0.0 } else { worth }, idle, entry.place)
                })
                .min_by(|a, b| a.0.total_cmp(&b.0));
            match least {
                Some((_, idle, place)) if idle || self.overflows(set) => {
                    *(if idle { &mut turnover.forgotten } else { &mut turnover.evicted }) += 1;
                    set.drain(place);
                    if !idle && !self.overflows(set) {
                        return;
                    }
                }
                _ => return,
            }
        }
    }
}
