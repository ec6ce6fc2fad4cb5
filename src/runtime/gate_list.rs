//! The clusters that have a gate. Workers add to the list, and the leader releases idle ones.
//!
//! Envoy never frees a gauge or a key of shared data, and behind a dynamic forward proxy clients
//! can make any number of clusters. So only the first [`MAX_OWN_NAMES`] are kept under their own
//! names. Later ones take turns with a fixed set of spare names.

use super::checkpoint;
use super::controller::Gauges;
use crate::admit::gate::Gate;
use crate::admit::gate::limits::Published;
use crate::measure::samples::Samples;
use crate::store::{Key, Kind, Store, take};
use hashbrown::HashSet;

/// A count of own names given out, then `CLUSTER\0SPARE\0` for each gate.
const GATES: Kind = Kind { name: "gates", upgrades: &[add_spare_names] };

/// With more gates than this, the leader releases those that have been idle longest.
pub const CROWDED: usize = 2_000;
/// Further clusters share one gate, whose name is empty.
pub const MAX_GATES: usize = CROWDED + 100;
pub const MAX_OWN_NAMES: u32 = 5_000;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Listing {
    pub cluster: String,
    /// Empty if the cluster has its own name.
    spare: String,
}

impl Listing {
    /// What its records and gauges are kept under.
    pub fn name(&self) -> &str {
        if self.spare.is_empty() { &self.cluster } else { &self.spare }
    }
}

/// The stored form of a [`Listing`]. Each worker searches the list once for every cluster it
/// meets, so nothing is copied.
type Entry<'a> = [&'a [u8]; 2];

fn entries(list: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let mut words = list.get(size_of::<u32>()..).unwrap_or_default().split(|byte| *byte == 0);
    std::iter::from_fn(move || Some([words.next()?, words.next()?]))
}

fn own_names(mut list: &[u8]) -> u32 {
    take(&mut list).unwrap_or(0)
}

fn encode<'a>(own_names: u32, entries: impl Iterator<Item = Entry<'a>>) -> Vec<u8> {
    let mut list = own_names.to_le_bytes().to_vec();
    for word in entries.flatten() {
        list.extend_from_slice(word);
        list.push(0);
    }
    list
}

fn listing(entry: Entry) -> Listing {
    let [cluster, spare] = entry.map(|word| String::from_utf8_lossy(word).into_owned());
    Listing { cluster, spare }
}

fn free_spare(list: &[u8]) -> Option<String> {
    let taken: HashSet<_> = entries(list).map(|[_, spare]| spare).collect();
    let mut spares = (0..MAX_GATES).map(|number| format!("spare~{number}"));
    spares.find(|spare| !taken.contains(spare.as_bytes()))
}

/// Version 1 was the clusters' names alone.
fn add_spare_names(bytes: &[u8]) -> Option<Vec<u8>> {
    let names = bytes.strip_suffix(b"\0")?.split(|byte| *byte == 0);
    Some(encode(names.clone().count() as u32, names.map(|name| [name, b""])))
}

fn key(store: &Store) -> Key {
    store.key(&GATES, b"")
}

/// Oldest first.
pub fn read(store: &Store) -> Vec<Listing> {
    entries(&store.read_bytes(&key(store))).map(listing).collect()
}

/// The gate for all clusters without one of their own. There is always room for it.
pub fn shared(store: &Store) -> Listing {
    add(store, "").unwrap_or_default()
}

/// Finds the cluster's listing, or makes one if there is room.
pub fn add(store: &Store, cluster: &str) -> Option<Listing> {
    let cluster = cluster.replace('\0', "_");
    let had_own_name = cluster.is_empty() || store.exists(&Gate::key(store, &cluster));
    let mut found = None;
    store.update_bytes(&key(store), &mut |list| {
        found = entries(list).find(|[known, _]| *known == cluster.as_bytes()).map(listing);
        if found.is_some() || entries(list).count() >= MAX_GATES && !cluster.is_empty() {
            return false;
        }
        let gets_own_name = !had_own_name && own_names(list) < MAX_OWN_NAMES;
        let spare =
            if had_own_name || gets_own_name { Some(String::new()) } else { free_spare(list) };
        let new = spare.as_ref().map(|spare| [cluster.as_bytes(), spare.as_bytes()]);
        found = new.map(listing);
        *list = encode(own_names(list) + u32::from(gets_own_name), entries(list).chain(new));
        true
    });
    found
}

/// Takes gates off the list, and frees what was known of their upstreams.
pub fn release(store: &Store, gates: &[Listing]) {
    for gate in gates {
        let name = gate.name();
        for key in [Published::key, Samples::key, checkpoint::key, super::history::key] {
            store.erase(&key(store, name));
        }
        // A cluster that comes back finds its ceiling's bucket as it left it.
        if !gate.spare.is_empty() {
            store.erase(&Gate::key(store, name));
        }
        Gauges::new(store, name).clear(store);
    }
    let released: HashSet<_> = gates.iter().map(|gate| gate.cluster.as_bytes()).collect();
    store.update_bytes(&key(store), &mut |list| {
        let kept = entries(list).filter(|[cluster, _]| !released.contains(cluster));
        *list = encode(own_names(list), kept);
        !gates.is_empty()
    });
}
