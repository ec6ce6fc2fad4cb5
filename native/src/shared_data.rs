//! The records that all threads share, with the rules of proxy-wasm's shared data.

use foldhash::HashMap;
use foldhash::fast::FixedState;
use parking_lot::Mutex;
use std::hash::BuildHasher;
use std::sync::LazyLock;
use tidegate::host::Versioned;

/// Enough that 64 workers seldom meet at one lock.
const SHARDS: usize = 256;

/// A cache line or two each, so that neighbours do not contend.
#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<HashMap<Box<[u8]>, Versioned>>);

static DATA: LazyLock<[Shard; SHARDS]> =
    LazyLock::new(|| std::array::from_fn(|_| Shard::default()));

fn shard(key: &[u8]) -> Option<&'static Shard> {
    DATA.get(FixedState::default().hash_one(key) as usize % SHARDS)
}

pub fn get(key: &[u8]) -> Option<Versioned> {
    shard(key)?.0.lock().get(key).cloned()
}

pub fn set(key: &[u8], value: &[u8], cas: u32) -> bool {
    let Some(mut shard) = shard(key).map(|shard| shard.0.lock()) else {
        return false;
    };
    match shard.get_mut(key) {
        None => _ = shard.insert(key.into(), (value.into(), 1)),
        Some((_, token)) if *token != cas => return false,
        Some((stored, token)) => {
            // The largest token means "absent".
            *token = (*token + 1) % u32::MAX;
            match stored.len() == value.len() {
                true => stored.copy_from_slice(value),
                false => *stored = value.into(),
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_threads_lose_no_update() {
        let add_one = || loop {
            let (mut bytes, cas) = get(b"tally").unwrap_or((Vec::new(), u32::MAX));
            bytes.push(0);
            if set(b"tally", &bytes, cas) {
                break;
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..5_000).for_each(|_| add_one()));
            }
        });
        assert_eq!(get(b"tally").unwrap().0.len(), 20_000);
        assert!(!set(b"tally", b"", u32::MAX), "a record that exists was created");
    }
}
