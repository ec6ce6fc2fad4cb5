//! Reaching the node of a Redis Cluster that holds a limiter's keys.
//!
//! All of a limiter's keys have one hash slot. Envoy's Redis cluster type sends a call to the
//! primary of the slot `xxHash64(:authority) % 16384`, so the call needs an authority that makes
//! the two agree. Other cluster types ignore it.

use xxhash_rust::xxh64::xxh64;

const SLOTS: u64 = 16_384;

/// About one name in 16,384 fits.
pub fn authority(key_prefix: &str) -> String {
    let slot = u64::from(redis_protocol::redis_keyslot(key_prefix.as_bytes()));
    let mut names = (0..u32::MAX).map(|number| format!("tidegate-{number}"));
    names.find(|name| xxh64(name.as_bytes(), 0) % SLOTS == slot).unwrap_or_default()
}
