//! What the controller last heard from Redis, for the workers, the status view and its successor.

use super::wire::Problem;
use crate::config::Fleet;
use crate::store::{Key, Kind, Store};
use crate::units::{Seconds, TokenRate};
use bytemuck::{Pod, Zeroable};

const VIEW: Kind = Kind::new("fleet");

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct View {
    /// This proxy's name in the roster.
    pub replica: u64,
    /// When a sync last succeeded; zero if none has.
    pub synced: Seconds,
    pub cap: TokenRate,
    pub cap_until: Seconds,
    /// Zero until Redis has been reached.
    pub replicas: u32,
    /// Buckets waiting for their turn in a batch.
    pub backlog: u32,
    /// Not zero if the last sync failed, for the reason in `problem`.
    pub failing: u32,
    pub problem: Problem,
}

impl View {
    pub fn key(store: &Store) -> Key {
        store.key(&VIEW, b"")
    }

    pub fn read(store: &Store, key: &Key) -> Self {
        bytemuck::try_pod_read_unaligned(&store.read_bytes(key)).unwrap_or(Self::zeroed())
    }

    pub fn write(&self, store: &Store) {
        store.update_bytes(&Self::key(store), &mut |bytes| {
            *bytes = bytemuck::bytes_of(self).to_vec();
            true
        });
    }

    pub fn is_connected(&self) -> bool {
        self.synced > Seconds::ZERO && self.failing == 0
    }

    pub fn replicas(&self, fleet: &Fleet) -> u32 {
        if self.replicas > 0 { self.replicas } else { fleet.replicas() }
    }

    /// The operator's cap, while it lasts.
    pub fn cap(&self, now: Seconds) -> Option<TokenRate> {
        (now < self.cap_until).then_some(self.cap)
    }
}
