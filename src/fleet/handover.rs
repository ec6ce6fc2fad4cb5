//! What a controller still had to tell Redis when it stopped, kept in shared data for the next.

use super::account::Account;
use super::ledger::Batch;
use crate::store::{Kind, Store, take};
use bytemuck::{bytes_of, cast_slice};

const HANDOVERS: Kind = Kind::new("fleet_handovers");
/// Room for two full ledgers. More wait only when no successor reads them.
const MAX_BYTES: usize = 16 << 20;

pub struct Handover {
    pub accounts: Vec<Account>,
    /// Those that Redis has not answered, oldest first.
    pub batches: Vec<Batch>,
    /// Whether it was still restoring debts that Redis had lost.
    pub restoring: bool,
}

impl Handover {
    pub fn leave(&self, store: &Store) {
        let head = [self.accounts.len(), self.batches.len(), self.restoring.into()];
        let mut own = [bytes_of(&head.map(|n| n as u32)), cast_slice(&self.accounts)].concat();
        for batch in &self.batches {
            let count = batch.spends.len() as u32;
            own.extend([bytes_of(&batch.id), bytes_of(&count), cast_slice(&batch.spends)].concat());
        }
        store.update_bytes(&store.key(&HANDOVERS, b""), &mut |bytes| {
            if bytes.len() + own.len() > MAX_BYTES {
                bytes.clear();
            }
            bytes.extend_from_slice(&own);
            true
        });
    }

    /// Takes all that were left.
    pub fn collect(store: &Store) -> Vec<Self> {
        let bytes = super::drain(store, &store.key(&HANDOVERS, b""));
        let mut rest = bytes.as_slice();
        std::iter::from_fn(|| Self::decode(&mut rest)).collect()
    }

    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let [accounts, batches, restoring]: [u32; 3] = take(bytes)?;
        let accounts = (0..accounts).map(|_| take(bytes)).collect::<Option<_>>()?;
        let batch = |_| {
            let (id, count): (_, u32) = (take(bytes)?, take(bytes)?);
            Some(Batch { id, spends: (0..count).map(|_| take(bytes)).collect::<Option<_>>()? })
        };
        let batches = (0..batches).map(batch).collect::<Option<_>>()?;
        Some(Self { accounts, batches, restoring: restoring != 0 })
    }
}
