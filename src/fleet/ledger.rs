//! The buckets that the controller keeps track of, and the batch of them that is on its way to Redis.
//!
//! A batch is sent again, under the same number, until Redis has answered it. Redis remembers each
//! sender's last number, so a batch whose answer was lost is not counted twice. A gap in the
//! numbers shows that Redis has lost data, and every debt in the client table is then sent to it.

use super::account::{Account, Answer, Keeping, LAG, MEMORY, QUICK, Turn};
use super::handover::Handover;
use super::outbox::Spend;
use super::profile::Metered;
use super::wire::{Pipeline, Problem};
use crate::admit::orders::{Order, Orders};
use crate::admit::quota::{Table, Walk};
use crate::store::take;
use crate::units::{Seconds, TokenRate, Tokens, seconds};
use bytemuck::{Pod, Zeroable, bytes_of};
use hashbrown::HashMap;
use std::collections::VecDeque;

/// The buckets in one call, and those remembered.
const BATCH: usize = 1_024;
const ACCOUNTS: usize = 50_000;
/// Half the time for which `buckets.lua` remembers a number.
const RESEND_FOR: Seconds = seconds(1_800.0);
/// Long enough for the last debts that are being given back to reach Redis.
const DISTRUST_FOR: Seconds = seconds(5.0);
/// The sets of the client table that one tick reads, while restoring.
const SETS_PER_TICK: usize = 1_024;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct BatchId {
    sender: u64,
    sequence: f64,
    made: Seconds,
}

pub struct Batch {
    pub id: BatchId,
    pub spends: Vec<Spend>,
}

pub struct Ledger {
    prefix: String,
    accounts: HashMap<u64, Account>,
    /// Buckets near their limit, and the rest. One that has moved up also stays in the second.
    soon: VecDeque<u64>,
    later: VecDeque<u64>,
    /// Doubted buckets, each with the time at which it joins a queue.
    doubted: VecDeque<(Seconds, u64)>,
    /// Those that Redis has yet to answer. There are several only after a handover.
    batches: VecDeque<Batch>,
    last_batch: BatchId,
    /// How far the list of debtors has been read.
    cursor: f64,
    restoring: Option<Walk>,
    pub metered: Vec<Metered>,
    /// The scopes of the grants that stand in for those buckets.
    metered_grants: Vec<u32>,
    /// Until then Redis may hold less than is owed.
    distrusted_until: Seconds,
}

impl Ledger {
    pub fn new(prefix: String, sender: u64) -> Self {
        Self {
            prefix,
            accounts: HashMap::new(),
            soon: VecDeque::new(),
            later: VecDeque::new(),
            doubted: VecDeque::new(),
            batches: VecDeque::new(),
            last_batch: BatchId { sender, ..BatchId::zeroed() },
            cursor: 0.0,
            restoring: None,
            metered: Vec::new(),
            metered_grants: Vec::new(),
            distrusted_until: Seconds::ZERO,
        }
    }

    fn metered(&self, scope: u32) -> Option<Metered> {
        self.metered.iter().copied().find(|it| it.scope == scope)
    }

    pub fn note_grants(&mut self, orders: &Orders, now: Seconds) {
        self.metered_grants.clear();
        for grant in orders.in_force(Order::GRANT, now) {
            if self.metered(grant.subject.scope).is_some() {
                self.metered_grants.push(grant.grant_scope);
            }
        }
    }

    fn keeping(&self, scope: u32, now: Seconds) -> Keeping {
        match self.metered(scope).is_some() || self.metered_grants.contains(&scope) {
            false => Keeping::Fixed,
            true if self.restoring.is_some() || now < self.distrusted_until => Keeping::Restored,
            true => Keeping::Followed,
        }
    }

    /// Gives up everything, for the next controller.
    pub fn hand_over(&mut self, now: Seconds) -> Handover {
        // Even an empty batch shows the successor whether Redis has lost data meanwhile.
        if self.batches.is_empty() && self.last_batch.sequence > 0.0 {
            self.add_batch(Vec::new(), now);
        }
        Handover {
            accounts: self.accounts.drain().map(|(_, account)| account).collect(),
            batches: self.batches.drain(..).collect(),
            restoring: self.is_restoring(),
        }
    }

    pub fn take_over(&mut self, handover: Handover, now: Seconds) {
        self.batches.extend(handover.batches);
        if handover.restoring {
            self.restoring = Some(Walk::default());
        }
        for account in handover.accounts {
            let bucket = account.unsent.bucket();
            let mut unqueued = account;
            unqueued.turn = Turn::NONE;
            self.accounts.entry(bucket).and_modify(|own| own.join(account)).or_insert(unqueued);
            self.queue(bucket, account.turn);
            self.doubted.extend(account.has_floor().then_some((now + LAG, bucket)));
        }
    }

    pub fn is_restoring(&self) -> bool {
        self.restoring.is_some() || !self.doubted.is_empty()
    }

    /// Goes on with giving Redis back the debts that it may have lost.
    pub fn restore(&mut self, table: &mut Table, now: Seconds) {
        while let Some((_, bucket)) = self.doubted.pop_front_if(|(due, _)| *due <= now) {
            self.queue(bucket, Turn::LATER);
        }
        let enough = self.doubted.len() + BATCH;
        for _ in 0..SETS_PER_TICK {
            let has_room = self.doubted.len() < enough
                && self.backlog() < 4 * BATCH
                && self.accounts.len() < ACCOUNTS / 5 * 3;
            let Some(walk) = self.restoring.as_mut().filter(|_| has_room) else {
                return;
            };
            let Some(debts) = walk.next(table, now) else {
                self.restoring = None;
                self.distrusted_until = now + DISTRUST_FOR;
                return;
            };
            for debt in
                debts.iter().filter(|debt| debt.owed > TokenRate::new(debt.rate.into()) * QUICK)
            {
                let new = Account::new(debt.client, debt.scope, now);
                let bucket = new.unsent.bucket();
                self.accounts.entry(bucket).or_insert(new).doubt(debt, now);
                self.doubted.push_back((now + LAG, bucket));
            }
        }
    }

    pub fn bucket_key(&self, client: u64, scope: u32) -> String {
        format!("{}{client:016x}:{:08x}", self.prefix, u64::from(scope))
    }

    /// The keys of the version of an operator's orders, and of the orders.
    pub fn order_keys(&self) -> [String; 2] {
        ["orders:version", "orders"].map(|name| format!("{}{name}", self.prefix))
    }

    /// Drops all that is known of a bucket that was reset.
    pub fn forget(&mut self, client: u64, scope: u32) {
        self.accounts.remove(&Spend { client, scope, ..Spend::zeroed() }.bucket());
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
        self.accounts.entry(bucket).or_insert_with(|| Account::new(spend.client, spend.scope, now));
        self.queue(bucket, if spend.is_near_limit() { Turn::SOON } else { Turn::LATER })
    }

    fn queue(&mut self, bucket: u64, turn: Turn) -> Option<&mut Account> {
        let account = self.accounts.get_mut(&bucket)?;
        if turn > account.turn {
            account.turn = turn;
            if turn == Turn::SOON { &mut self.soon } else { &mut self.later }.push_back(bucket);
        }
        Some(account)
    }

    pub fn sweep(&mut self, now: Seconds) {
        let crowded = self.accounts.len() > ACCOUNTS / 2;
        self.accounts.retain(|_, account| account.matters(crowded, now));
        for (queue, turn) in [(&mut self.soon, Turn::SOON), (&mut self.later, Turn::LATER)] {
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

    fn take_spends(&mut self, now: Seconds) -> Vec<Spend> {
        let mut spends = Vec::new();
        // An eighth is kept for the rest: a client spread thinly looks far from its limit.
        let kept = self.later.len().min(BATCH / 8);
        for (queue, size) in [(&mut self.soon, BATCH - kept), (&mut self.later, BATCH)] {
            while spends.len() < size
                && let Some(bucket) = queue.pop_front()
            {
                if let Some(account) =
                    self.accounts.get_mut(&bucket).filter(|account| account.turn != Turn::NONE)
                {
                    if account.knows_only_guesses(now) {
                        self.distrusted_until = now + DISTRUST_FOR;
                    }
                    spends.push(account.take(now));
                }
            }
        }
        spends
    }

    fn add_batch(&mut self, spends: Vec<Spend>, now: Seconds) {
        self.last_batch.sequence += 1.0;
        self.last_batch.made = now;
        self.batches.push_back(Batch { id: self.last_batch, spends });
    }

    /// `orders_heard` is the version of an operator's orders that this replica has followed.
    pub fn send(
        &mut self,
        pipeline: &mut Pipeline,
        orders_heard: f64,
        unix_time: Seconds,
        now: Seconds,
    ) {
        if self.batches.is_empty() {
            let spends = self.take_spends(now);
            self.add_batch(spends, now);
        }
        let has_room = self.accounts.len() < ACCOUNTS / 2;
        let page = if has_room { (BATCH / 2).saturating_sub(self.backlog()) } else { 0 };
        let Some(batch) = self.batches.front_mut() else {
            return;
        };
        if now - batch.id.made > RESEND_FOR {
            // Redis may have counted it and forgotten so. Restoring makes up for it if not.
            batch.spends.iter_mut().for_each(|spend| spend.spent = Tokens::ZERO);
        }
        let BatchId { sender, sequence, .. } = batch.id;
        let mut argument =
            bytes_of(&[sequence, self.cursor, page as f64, LAG.0, MEMORY.0, QUICK.0, orders_heard])
                .to_vec();
        let prefix = &self.prefix;
        let mut keys = vec![format!("{prefix}sender:{sender:016x}"), format!("{prefix}debtors")];
        let spends = batch.spends.clone();
        keys.extend(self.order_keys());
        for taken in &spends {
            let Spend { client, scope, .. } = *taken;
            let keeping = self.keeping(scope, now);
            let carry = self.metered(scope).map_or([0.0; 2], |it| [it.period, it.carried]);
            let account = self
                .accounts
                .entry(taken.bucket())
                .or_insert_with(|| Account::new(client, scope, now));
            argument.extend_from_slice(bytes_of(&account.line(taken, keeping, unix_time, now)));
            argument.extend_from_slice(bytes_of(&carry));
            keys.push(self.bucket_key(client, scope));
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
        let [cursor, lost]: [f64; 2] = take(&mut reply).ok_or(Problem::UNEXPECTED)?;
        let lines = self.batches.front().map_or(0, |batch| batch.spends.len());
        let mut answers =
            reply.split_off(..lines * size_of::<Answer>()).ok_or(Problem::UNEXPECTED)?;
        let batch = self.batches.pop_front().ok_or(Problem::UNEXPECTED)?;
        self.cursor = cursor;
        if lost != 0.0 || now - batch.id.made > RESEND_FOR {
            self.restoring = Some(Walk::default());
        }
        for taken in batch.spends {
            let keeping = self.keeping(taken.scope, now);
            if let (Some(answer), Some(account)) =
                (take(&mut answers), self.accounts.get_mut(&taken.bucket()))
            {
                let ahead = account.settle(&taken, answer, keeping, table, sent, now);
                let again = ahead || account.has_floor();
                self.doubted.extend(again.then_some((now + LAG, taken.bucket())));
            }
        }
        while let (Some(client), Some(scope)) = (take(&mut reply), take(&mut reply)) {
            self.enqueue(&Spend { client, scope, ..bytemuck::Zeroable::zeroed() }, now);
        }
        Ok(())
    }
}
