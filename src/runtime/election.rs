//! Where one limiter's roots and its controller meet: whose config is in force, who holds the
//! controller's lease, which workers are alive, and which gates have traffic.

use crate::host::Seconds;
use crate::store::{Key, Kind, Record, Store};
use bytemuck::{Pod, Zeroable};

const BOARD: Kind = Kind::new("board");

const CONFIG: Kind = Kind::new("config");

/// The process-wide list of limiters.
pub const LIMITERS: Kind = Kind::new("limiters");
pub const MAX_LIMITERS: usize = 1_000;

/// Roots and the lease holder renew their entries this often.
pub const HEARTBEAT: Seconds = 0.25;
/// A lease or a config that has not been renewed for this long is free to take.
const LAPSE: Seconds = 1.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Lease {
    pub holder: u64,
    pub is_service: u64,
    pub renewed: Seconds,
}

impl Lease {
    pub fn lapsed(&self, now: Seconds) -> bool {
        self.holder == 0 || now - self.renewed > LAPSE
    }

    /// The service displaces a filter root; otherwise a holder keeps the lease while it renews it.
    pub fn open_to(&self, holder: u64, is_service: bool, now: Seconds) -> bool {
        self.holder == holder || self.lapsed(now) || is_service && self.is_service == 0
    }
}

/// A config, and what speaks for its being the one in force.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Candidate {
    pub digest: u64,
    pub born: Seconds,
    pub seen: Seconds,
    pub served: Seconds,
    /// The highest connection id it has served, and when that last rose.
    pub connection: u64,
    pub connected: Seconds,
    /// A connection id from just after it came into force.
    pub settled: u64,
}

impl Candidate {
    fn serving(&self, now: Seconds) -> bool {
        self.served > 0.0 && now - self.served < LAPSE
    }

    /// A newer config wins, unless it is only warming while the old one serves.
    pub fn succeeds(&self, other: &Self, now: Seconds) -> bool {
        let gone = other.digest == 0 || now - other.seen > LAPSE;
        gone || self.born > other.born && (self.serving(now) || !other.serving(now))
    }

    /// On a rollback Envoy revives the old root without configuring it again. What shows it is
    /// that new connections come to it, and no longer to the listener that now drains.
    pub fn is_revived(&self, other: &Self, now: Seconds) -> bool {
        self.serving(now)
            && self.connection > other.connection
            && now - other.connected.max(other.born) > LAPSE
    }

    /// A draining listener has only connections from before its successor. Newer ones mean a
    /// rollback, which is soon settled, or a second config under the same name.
    pub fn rivals(&self, other: &Self, now: Seconds) -> bool {
        self.serving(now) && other.serving(now) && (1..self.connection).contains(&other.settled)
    }

    /// Adds what another root with the same config has seen.
    pub fn merge(&mut self, own: &Self, now: Seconds) {
        if own.connection > self.connection {
            (self.connection, self.connected) = (own.connection, now);
        }
        if self.settled == 0 || now - self.born < LAPSE {
            self.settled = self.connection;
        }
        (self.born, self.seen, self.served) =
            (self.born.max(own.born), now, self.served.max(own.served));
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Head {
    pub lease: Lease,
    pub config: Candidate,
}

/// A root that has served requests.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Worker {
    pub id: u64,
    pub seen: Seconds,
}

/// The second list holds the fingerprints of clusters with new traffic.
pub type Board = Record<Head, Worker, u64>;

pub fn key(store: &Store) -> Key {
    store.key(&BOARD, b"")
}

/// Holds the text of the config in force.
pub fn config_key(store: &Store) -> Key {
    store.key(&CONFIG, b"")
}
