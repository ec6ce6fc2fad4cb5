//! A walk over every debt in the client table, a few sets at a time.

use super::Table;
use super::table::SETS;
use crate::request::digest::ClientId;
use crate::units::{Seconds, Tokens};

pub struct Debt {
    pub client: ClientId,
    pub scope: u32,
    pub rate: f32,
    pub owed: Tokens,
    /// The smallest bucket that the debt could belong to.
    pub least_burst: Tokens,
}

#[derive(Default)]
pub struct Walk {
    next_set: u64,
}

impl Walk {
    /// The debts in the next set, or `None` after the last.
    pub fn next(&mut self, table: &mut Table, now: Seconds) -> Option<Vec<Debt>> {
        let set = Some(self.next_set).filter(|set| *set < SETS)?;
        self.next_set += 1;
        Some(table.debts_in(set, now))
    }
}
