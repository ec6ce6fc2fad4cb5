//! A number that is the same in proxies with the same secret, which they compare through Redis.
//! It comes from the filter: the controller service may not have been given the secret.

use crate::request::digest::{SECRET_VARIABLE, Secret};
use crate::store::{Kind, Record, Store};

const MARK: Kind = Kind::new("fleet_secret_mark");

pub fn publish(store: &Store) {
    let secret = Secret::new(&store.host.env(SECRET_VARIABLE).unwrap_or_default());
    // No key holds a NUL, so this is no part of a client's digest.
    let mark = (secret.digest(b"\0mark").0 as u32).max(1);
    store.update(&store.key(&MARK, b""), |record: &mut Record<u32>| record.head = mark);
}

/// Zero if no filter has published one.
pub fn read(store: &Store) -> u32 {
    store.read::<u32, u8, u8>(&store.key(&MARK, b"")).head
}
