//! Versioned records in the host's shared data, updated by compare-and-swap.

#[cfg(test)]
mod tests;

use crate::host::Host;
use crate::telemetry::{Fault, Telemetry};
use bytemuck::Pod;
use std::rc::Rc;

/// Every record ends with these bytes and then its kind's version.
const MAGIC: &[u8] = b"tidegat";
pub const TRAILER_BYTES: usize = MAGIC.len() + 1;

/// An attempt fails only when another worker's succeeds, so this many in a row means a fault.
pub const MAX_ATTEMPTS: usize = 128;

/// The host takes a token of 0 as "overwrite"; this one makes a write create-if-absent.
const ABSENT: u32 = u32::MAX;

/// A kind of record. A change to its layout needs a new version, and an upgrade from the last.
pub struct Kind {
    pub name: &'static str,
    /// Each turns the bytes of one version into those of the next, starting from version 1.
    /// `None` means that they were corrupt.
    pub upgrades: &'static [Upgrade],
}

pub type Upgrade = fn(&[u8]) -> Option<Vec<u8>>;

impl Kind {
    /// A kind that is still in version 1.
    pub const fn new(name: &'static str) -> Self {
        Self { name, upgrades: &[] }
    }

    fn version(&self) -> u8 {
        self.upgrades.len() as u8 + 1
    }

    fn upgrade(&self, version: u8, bytes: Vec<u8>) -> Option<Vec<u8>> {
        let pending = self.upgrades.get(usize::from(version).checked_sub(1)?..)?;
        // An erased record is empty in every version.
        let pending = if bytes.is_empty() { &[] } else { pending };
        pending.iter().try_fold(bytes, |bytes, upgrade| upgrade(&bytes))
    }
}

/// Where one record is kept.
#[derive(Clone)]
pub struct Key {
    pub bytes: Vec<u8>,
    kind: &'static Kind,
}

/// A record as it was read.
pub struct Loaded {
    pub bytes: Vec<u8>,
    cas: u32,
    /// Where it is kept, if a newer release's record has its key.
    beside: Option<Key>,
}

/// One limiter's part of the shared data.
#[derive(Clone)]
pub struct Store {
    pub host: Rc<dyn Host>,
    pub telemetry: Rc<Telemetry>,
    prefix: String,
}

/// A fixed head followed by two lists. An absent record reads as zeroes and empty lists.
#[derive(Clone)]
pub struct Record<Head, A = u8, B = u8> {
    pub head: Head,
    pub first: Vec<A>,
    pub second: Vec<B>,
}

impl<Head: Pod, A: Pod, B: Pod> Record<Head, A, B> {
    pub fn empty() -> Self {
        Self { head: Head::zeroed(), first: Vec::new(), second: Vec::new() }
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::empty());
        }
        let head = take(&mut bytes)?;
        let [first, second]: [u32; 2] = take(&mut bytes)?;
        let first = (0..first).map(|_| take(&mut bytes)).collect::<Option<_>>()?;
        let second = (0..second).map(|_| take(&mut bytes)).collect::<Option<_>>()?;
        bytes.is_empty().then_some(Self { head, first, second })
    }

    pub fn encode(&self) -> Vec<u8> {
        let counts = [self.first.len() as u32, self.second.len() as u32];
        let parts = [
            bytemuck::bytes_of(&self.head),
            bytemuck::bytes_of(&counts),
            bytemuck::cast_slice(&self.first),
            bytemuck::cast_slice(&self.second),
        ];
        parts.concat()
    }
}

/// Reads a value off the front of `bytes`.
pub fn take<T: Pod>(bytes: &mut &[u8]) -> Option<T> {
    bytemuck::try_pod_read_unaligned(bytes.split_off(..size_of::<T>())?).ok()
}

/// Writes a value at the front of `bytes`, and moves past it.
pub fn put<T: Pod>(bytes: &mut &mut [u8], value: &T) {
    if let Some(front) = bytes.split_off_mut(..size_of::<T>()) {
        front.copy_from_slice(bytemuck::bytes_of(value));
    }
}

impl Store {
    pub fn new(host: Rc<dyn Host>, limiter: &str) -> Self {
        let telemetry = Rc::new(Telemetry::new(host.clone(), limiter));
        Self { host, telemetry, prefix: format!("tidegate\0{limiter}\0") }
    }

    /// The part that belongs to no one limiter.
    pub fn process_wide(host: Rc<dyn Host>) -> Self {
        Self { prefix: "tidegate\0\0".into(), ..Self::new(host, "all") }
    }

    pub fn key(&self, kind: &'static Kind, id: &[u8]) -> Key {
        Key { bytes: [self.prefix.as_bytes(), kind.name.as_bytes(), b"\0", id].concat(), kind }
    }

    pub fn load(&self, key: &Key) -> Loaded {
        let (mut bytes, cas) = self.host.get(&key.bytes).unwrap_or((Vec::new(), ABSENT));
        if let Some(version) = bytes.pop() {
            let ours = bytes.ends_with(MAGIC);
            if ours && version > key.kind.version() {
                // After a rollback the newer release's record is left whole for its return.
                self.telemetry.fault(Fault::NewerRecord, "");
                let bytes = [key.bytes.as_slice(), &[0, key.kind.version()]].concat();
                let key = Key { bytes, ..*key };
                let loaded = self.load(&key);
                return Loaded { beside: loaded.beside.or(Some(key)), ..loaded };
            }
            bytes.truncate(bytes.len().saturating_sub(MAGIC.len()));
            bytes = key.kind.upgrade(version, bytes).filter(|_| ours).unwrap_or_else(|| {
                self.telemetry.fault(Fault::CorruptRecord, "");
                Vec::new()
            });
        }
        Loaded { bytes, cas, beside: None }
    }

    /// Stores the record, unless another worker has changed it since it was loaded.
    pub fn swap(&self, key: &Key, Loaded { mut bytes, cas, beside }: Loaded) -> bool {
        bytes.extend_from_slice(MAGIC);
        bytes.push(key.kind.version());
        self.host.set(&beside.as_ref().unwrap_or(key).bytes, &bytes, cas)
    }

    /// Applies `change`, again after each lost race, and stores the bytes if it returns true.
    /// False means that no attempt won.
    pub fn update_bytes(&self, key: &Key, change: &mut dyn FnMut(&mut Vec<u8>) -> bool) -> bool {
        for _ in 0..MAX_ATTEMPTS {
            let mut loaded = self.load(key);
            if !change(&mut loaded.bytes) || self.swap(key, loaded) {
                return true;
            }
        }
        self.telemetry.fault(Fault::Contention, "");
        false
    }

    pub fn write_bytes(&self, key: &Key, value: &[u8]) {
        self.update_bytes(key, &mut |bytes| std::mem::replace(bytes, value.into()) != value);
    }

    /// Empties the record if it exists. Envoy has no way to delete its key.
    pub fn erase(&self, key: &Key) {
        self.write_bytes(key, b"");
    }

    /// True for an erased record too.
    pub fn exists(&self, key: &Key) -> bool {
        self.host.get(&key.bytes).is_some()
    }

    pub fn read_bytes(&self, key: &Key) -> Vec<u8> {
        let mut value = Vec::new();
        self.update_bytes(key, &mut |bytes| {
            value = std::mem::take(bytes);
            false
        });
        value
    }

    /// `change` may run several times, so it must alter nothing but the record.
    pub fn update<Head: Pod, A: Pod, B: Pod, R>(
        &self,
        key: &Key,
        mut change: impl FnMut(&mut Record<Head, A, B>) -> R,
    ) -> Option<R> {
        let mut result = None;
        let stored = self.update_bytes(key, &mut |bytes| {
            let mut record = self.decode(bytes);
            result = Some(change(&mut record));
            std::mem::replace(bytes, record.encode()) != *bytes
        });
        result.filter(|_| stored)
    }

    pub fn read<Head: Pod, A: Pod, B: Pod>(&self, key: &Key) -> Record<Head, A, B> {
        self.decode(&self.read_bytes(key))
    }

    fn decode<Head: Pod, A: Pod, B: Pod>(&self, bytes: &[u8]) -> Record<Head, A, B> {
        Record::decode(bytes).unwrap_or_else(|| {
            self.telemetry.fault(Fault::CorruptRecord, "");
            Record::empty()
        })
    }

    /// The names added under `kind`, oldest first.
    pub fn names(&self, kind: &'static Kind) -> Vec<String> {
        let bytes = self.read_bytes(&self.key(kind, b""));
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(Into::into).collect()
    }

    /// Lists `name` under `kind`, unless `limit` others are there already.
    pub fn add_name(&self, kind: &'static Kind, name: &str, limit: usize) -> bool {
        let mut listed = false;
        self.update_bytes(&self.key(kind, b""), &mut |bytes| {
            let entry = [name.as_bytes(), b"\0"].concat();
            let names = bytes.split_inclusive(|byte| *byte == 0);
            let known = names.clone().any(|known| known == entry);
            listed = known || names.count() < limit;
            bytes.extend(entry);
            listed && !known
        });
        listed
    }

    pub fn remove_name(&self, kind: &'static Kind, name: &str) {
        self.update_bytes(&self.key(kind, b""), &mut |bytes| {
            let names = bytes.split_inclusive(|byte| *byte == 0);
            let others = names.filter(|known| known.strip_suffix(b"\0") != Some(name.as_bytes()));
            *bytes = others.flatten().copied().collect();
            true
        });
    }
}
