//! The buckets that the controller keeps track of, and the batch of them that is on its way to Redis.
//!
//! A batch is sent again, under the same number, until Redis has answered it. Redis remembers each
//! sender's last number, so a batch whose answer was lost is not counted twice.

use super::account::{Account, Answer, LAG, MEMORY, Turn};
use super::outbox::Spend;
use super::wire::{Pipeline, Problem};
use crate::admit::quota::Table;
use crate::host::Seconds;
use crate::store::take;
use bytemuck::bytes_of;
use hashbrown::HashMap;
use std::collections::VecDeque;

/// The buckets in one call, and those remembered.
const BATCH: usize = 1_024;
const ACCOUNTS: usize = 50_000;
/// Half the time for which `buckets.lua` remembers a number.
const RESEND_FOR: Seconds = 1_800.0;

pub struct Ledger {
    prefix: String,
    sender: u64,
    accounts: HashMap<u64, Account>,
    /// Buckets near their limit, and the rest. One that has moved up also stays in the second.
    soon: VecDeque<u64>,
    later: VecDeque<u64>,
    batch: Vec<Spend>,
    sequence: f64,
    batched: Seconds,
    /// How far the list of debtors has been read.
    cursor: f64,
    /// Whether Redis has yet to answer the batch.
    unanswered: bool,
}

impl Ledger {
    pub fn new(prefix: String, sender: u64) -> Self {
        Self {
            prefix,
            sender,
            accounts: HashMap::new(),
            soon: VecDeque::new(),
            later: VecDeque::new(),
            batch: Vec::new(),
            sequence: 0.0,
            batched: 0.0,
            cursor: 0.0,
            unanswered: false,
        }
    }

    pub fn backlog(&self) -> usize {
        self.soon.len() + self.later.len()
    }

    /// Whether the next batch would be well filled already.
    pub fn is_behind(&self) -> bool {
        self.backlog() >= BATCH / 2
    }

    /// Puts the bucket in line for a batch. `None` if there is no room for it.
    pub fn enqueue(&mut self, spend: &Spend, now: Seconds) -> Option<&mut Account> {
        let bucket = spend.bucket();
        if !spend.fits(self.accounts.len(), ACCOUNTS) && !self.accounts.contains_key(&bucket) {
            return None;
        }
        let account = self
            .accounts
            .entry(bucket)
            .or_insert_with(|| Account::new(spend.client, spend.scope, now));
        let (turn, queue) = match spend.is_near_limit() {
            true => (Turn::Soon, &mut self.soon),
            false => (Turn::Later, &mut self.later),
        };
        if turn > account.turn {
            account.turn = turn;
            queue.push_back(bucket);
        }
        Some(account)
    }

    pub fn sweep(&mut self, now: Seconds) {
        let crowded = self.accounts.len() > ACCOUNTS / 2;
        self.accounts.retain(|_, account| account.matters(crowded, now));
        for (queue, turn) in [(&mut self.soon, Turn::Soon), (&mut self.later, Turn::Later)] {
            queue.retain(|bucket| {
                self.accounts.get(bucket).is_some_and(|account| account.turn == turn)
            });
        }
    }

    /// At the start of an outage, before regular clients are charged as new ones. The rest get
    /// their shares after their next request.
    pub fn publish_shares(&mut self, table: &mut Table, replicas: f64, now: Seconds) {
        let regular = self.accounts.values_mut().filter(|account| account.is_regular(now));
        for account in regular.take(4 * BATCH) {
            account.publish_share(table, replicas, now);
        }
    }

    fn fill_batch(&mut self, now: Seconds) {
        // An eighth is kept for the rest: a client spread thinly looks far from its limit.
        let kept = self.later.len().min(BATCH / 8);
        for (queue, size) in [(&mut self.soon, BATCH - kept), (&mut self.later, BATCH)] {
            while self.batch.len() < size
                && let Some(bucket) = queue.pop_front()
            {
                if let Some(account) =
                    self.accounts.get_mut(&bucket).filter(|account| account.turn != Turn::None)
                {
                    self.batch.push(account.take(now));
                }
            }
        }
    }

    pub fn send(&mut self, pipeline: &mut Pipeline, now: Seconds) {
        if now - self.batched > RESEND_FOR {
            self.batch.clear();
        }
        if !std::mem::replace(&mut self.unanswered, true) {
            (self.sequence, self.batched) = (self.sequence + 1.0, now);
            self.fill_batch(now);
        }
        let has_room = self.accounts.len() < ACCOUNTS / 2;
        let page = if has_room { (BATCH / 2).saturating_sub(self.backlog()) } else { 0 };
        let mut argument =
            bytes_of(&[self.sequence, self.cursor, page as f64, LAG, MEMORY]).to_vec();
        let prefix = &self.prefix;
        let mut keys =
            vec![format!("{prefix}sender:{:016x}", self.sender), format!("{prefix}debtors")];
        for taken in &self.batch {
            let Spend { client, scope, .. } = *taken;
            let account = self
                .accounts
                .entry(taken.bucket())
                .or_insert_with(|| Account::new(client, scope, now));
            argument.extend_from_slice(bytes_of(&account.line(taken, now)));
            keys.push(format!("{prefix}{client:016x}:{:08x}", u64::from(scope)));
        }
        pipeline.eval(include_str!("buckets.lua"), &keys, &argument);
    }

    /// Takes the reply to the call that was made at `sent`.
    pub fn receive(
        &mut self,
        mut reply: &[u8],
        table: &mut Table,
        sent: Seconds,
        now: Seconds,
    ) -> Result<(), Problem> {
        let cursor = take(&mut reply).ok_or(Problem::UNEXPECTED)?;
        let mut answers =
            reply.split_off(..self.batch.len() * size_of::<Answer>()).ok_or(Problem::UNEXPECTED)?;
        (self.cursor, self.unanswered) = (cursor, false);
        for taken in self.batch.drain(..) {
            if let (Some(answer), Some(account)) =
                (take(&mut answers), self.accounts.get_mut(&taken.bucket()))
            {
                account.settle(&taken, &answer, table, sent, now);
            }
        }
        while let (Some(client), Some(scope)) = (take(&mut reply), take(&mut reply)) {
            self.enqueue(&Spend { client, scope, ..bytemuck::Zeroable::zeroed() }, now);
        }
        Ok(())
    }
}
