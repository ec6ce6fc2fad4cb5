//! What the filter tells the controller, which sees only part of the config and may have no secret.

use crate::admit::quota::{Quota, Sizes, Window, limit_scope};
use crate::config::Config;
use crate::request::digest::{SECRET_VARIABLE, Secret};
use crate::store::{Kind, Record, Store, take};
use crate::units::Seconds;
use bytemuck::{Pod, Zeroable};

const SECRET_MARK: Kind = Kind::new("fleet_secret_mark");
const METERED: Kind = Kind::new("fleet_metered");
const SIZES: Kind = Kind::new("fleet_sizes");

/// A bucket whose charges are estimates.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Metered {
    pub scope: u32,
    /// For a count, the seconds in a period, and the part of one that an overshoot may take.
    pub period: f32,
    pub carried: f32,
}

pub struct Profile {
    sizes: Sizes,
    metered: Vec<Metered>,
}

impl Profile {
    pub fn new(config: &Config) -> Self {
        let mut metered = Vec::new();
        for limit in config.limits.iter().filter(|limit| limit.metering().is_some()) {
            for terms in limit.all_terms(config).filter(|terms| !terms.blocks()) {
                let quota = Quota::buckets(&terms, limit_scope(&limit.name), Seconds::ZERO, true);
                for window in quota.windows {
                    let carried = Window { metered: true, ..window }.most_carried() / window.burst;
                    let period = window.cap.map_or(0.0, |cap| cap.length.0 as f32);
                    if metered.iter().all(|known: &Metered| known.scope != window.scope) {
                        metered.push(Metered {
                            scope: window.scope,
                            period,
                            carried: carried as f32,
                        });
                    }
                }
            }
        }
        Self { sizes: Sizes::new(config), metered }
    }

    pub fn publish(&self, store: &Store) {
        let secret = Secret::new(&store.host.env(SECRET_VARIABLE).unwrap_or_default());
        // A part of the digest is enough to compare, and says less about the secret.
        let mark = (secret.digest(b"\0mark").0 as u32).max(1);
        store.update(&store.key(&SECRET_MARK, b""), |record: &mut Record<u32>| record.head = mark);
        store.write_bytes(&store.key(&SIZES, b""), &self.sizes.encode());
        store.write_bytes(&store.key(&METERED, b""), bytemuck::cast_slice(&self.metered));
    }
}

/// A number that proxies with one secret have in common. Zero if no filter has published one.
pub fn secret_mark(store: &Store) -> u32 {
    store.read::<u32, u8, u8>(&store.key(&SECRET_MARK, b"")).head
}

pub fn sizes(store: &Store) -> Sizes {
    Sizes::decode(&store.read_bytes(&store.key(&SIZES, b"")))
}

pub fn metered(store: &Store) -> Vec<Metered> {
    let bytes = store.read_bytes(&store.key(&METERED, b""));
    let mut rest = bytes.as_slice();
    std::iter::from_fn(|| take(&mut rest)).collect()
}

pub fn erase(store: &Store) {
    store.erase(&store.key(&METERED, b""));
    store.erase(&store.key(&SIZES, b""));
}
