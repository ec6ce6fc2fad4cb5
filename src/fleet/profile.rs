//! What the filter tells the controller, which sees only part of the config and may have no secret.

use crate::admit::quota::Sizes;
use crate::request::digest::{SECRET_VARIABLE, Secret};
use crate::store::{Kind, Record, Store};

const SECRET_MARK: Kind = Kind::new("fleet_secret_mark");
const SIZES: Kind = Kind::new("fleet_sizes");

pub fn publish(store: &Store, sizes: &Sizes) {
    let secret = Secret::new(&store.host.env(SECRET_VARIABLE).unwrap_or_default());
    // A part of the digest is enough to compare, and says less about the secret.
    let mark = (secret.digest(b"\0mark").0 as u32).max(1);
    store.update(&store.key(&SECRET_MARK, b""), |record: &mut Record<u32>| record.head = mark);
    store.write_bytes(&store.key(&SIZES, b""), &sizes.encode());
}

/// A number that proxies with one secret have in common. Zero if no filter has published one.
pub fn secret_mark(store: &Store) -> u32 {
    store.read::<u32, u8, u8>(&store.key(&SECRET_MARK, b"")).head
}

pub fn sizes(store: &Store) -> Sizes {
    Sizes::decode(&store.read_bytes(&store.key(&SIZES, b"")))
}

pub fn erase(store: &Store) {
    store.erase(&store.key(&SIZES, b""));
}
