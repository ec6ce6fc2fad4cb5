//! One bucket, as the controller knows it.
//!
//! Redis and the local meter each hold a lower bound on what the client truly owes, and each is
//! only ever raised to the other. So a client under its quota is never refused, and a flush of
//! Redis loses little. Debt may pass the burst: that is how an overshoot is paid back.
//!
//! ```text
//! Redis   owed = max(owed, what the replica last heard, −rate × LAG) + spent
//! local   owed = max(owed, Redis's answer + spent since)
//! ```

use super::outbox::Spend;
use crate::admit::quota::Table;
use crate::admit::quota::markup_scope;
use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};

/// Spending normally reaches Redis within this time.
pub const LAG: Seconds = 0.25;
/// A replica's share of a client is its part of the spending over about this long.
pub const MEMORY: Seconds = 5.0;
/// A bucket that refills within this time is not worth telling other replicas about unasked.
const QUICK: Seconds = 3.0;
/// A client that has been quiet this long counts as new.
const FORGET: Seconds = 60.0;
/// A share starts from this many tokens spread evenly, as a few requests say little.
const PRIOR: f64 = 2.0;
/// This part of a rate is split evenly, so that no replica is left with none.
const EVEN_PART: f64 = 0.05;

/// One bucket of a batch, as `buckets.lua` reads it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Line {
    client: u64,
    scope: u32,
    /// Zero only asks.
    rate: f32,
    /// Zero keeps the bucket off the list of debtors.
    burst: f64,
    spent: f64,
    known: f64,
}

/// What `buckets.lua` answers for a line.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Answer {
    /// Below zero, the credit left.
    owed: f64,
    /// The fleet's recent spending, before this line.
    usage: f64,
    rate: f64,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Turn {
    None,
    Later,
    Soon,
}

pub struct Account {
    /// What no batch has taken yet.
    pub unsent: Spend,
    pub turn: Turn,
    touched: Seconds,
    /// The fleet's debt when last heard.
    known: f64,
    known_at: Seconds,
    own_usage: f64,
    last_spent: f64,
    fleet_usage: f64,
    share_published: Seconds,
    guessing_since: Seconds,
}

impl Account {
    pub fn new(client: u64, scope: u32, now: Seconds) -> Self {
        Self {
            unsent: Spend { client, scope, ..Spend::zeroed() },
            turn: Turn::None,
            touched: now,
            known: f64::MIN,
            known_at: 0.0,
            own_usage: 0.0,
            last_spent: 0.0,
            fleet_usage: 0.0,
            share_published: f64::MIN,
            guessing_since: 0.0,
        }
    }

    pub fn add(&mut self, spend: &Spend, now: Seconds) {
        if self.unsent.guessed == 0.0 {
            self.guessing_since = now;
        }
        self.unsent.merge(spend);
        self.touched = now;
    }

    fn rate(&self) -> f64 {
        self.unsent.rate.into()
    }

    fn refill_time(&self) -> Seconds {
        self.unsent.burst / self.rate()
    }

    fn known(&self, now: Seconds) -> f64 {
        self.known - (now - self.known_at) * self.rate()
    }

    /// Whether there is a reason to keep the account. When room is short, a share is no reason.
    pub fn matters(&self, crowded: bool, now: Seconds) -> bool {
        let quiet = now - self.touched;
        match self.turn {
            Turn::None => quiet < if crowded { 1.0 } else { FORGET },
            _ => self.unsent.burst == 0.0 || quiet < QUICK + self.refill_time(),
        }
    }

    /// Whether the client sends this replica about a request a second or more.
    pub fn is_regular(&self, now: Seconds) -> bool {
        self.own_usage > MEMORY && now - self.touched < MEMORY
    }

    /// Tells the workers what a token costs while Redis cannot be asked: one over this replica's share.
    pub fn publish_share(&mut self, table: &mut Table, replicas: f64, now: Seconds) {
        if self.fleet_usage > 0.0 && now - self.share_published > FORGET / 2.0 {
            self.share_published = now;
            let share = (self.own_usage.min(self.fleet_usage) + PRIOR / replicas)
                / (self.fleet_usage + PRIOR);
            let markup = 1.0 / ((1.0 - EVEN_PART) * share + EVEN_PART / replicas);
            let scope = markup_scope(self.unsent.scope);
            table.edit(now, self.unsent.client, |client| client.set_value(scope, markup, FORGET));
        }
    }

    /// Takes what is unsent, for a batch.
    pub fn take(&mut self, now: Seconds) -> Spend {
        // Once an outage has outlasted the bucket, the guess is all there is to know. Starting
        // Redis from it keeps a throttled client from getting a new burst.
        if self.unsent.guessed > 0.0 && now - self.guessing_since + QUICK >= self.refill_time() {
            (self.known, self.known_at) =
                (self.unsent.owed.min(self.unsent.burst), self.touched + LAG);
            (self.unsent.spent, self.unsent.guessed) = (0.0, 0.0);
        }
        let taken = self.unsent;
        (self.unsent.spent, self.unsent.guessed, self.turn) = (0.0, 0.0, Turn::None);
        taken
    }

    /// The line for `taken`, as of now: a batch may be sent long after it was made.
    pub fn line(&self, taken: &Spend, now: Seconds) -> Line {
        // Aged by a further LAG, so that the time on the wire cannot ratchet the debt up.
        let known = self.known(now) - LAG * self.rate();
        // Spending that is reported late was repaid meanwhile, unless the bucket was in debt anyway.
        let late = (now - taken.since - 0.8 * LAG) * self.rate();
        let repaid = late.min(-self.known(now) - LAG * self.rate()).max(0.0);
        Line {
            client: taken.client,
            scope: taken.scope,
            rate: taken.rate,
            burst: if self.refill_time() > QUICK { taken.burst } else { 0.0 },
            spent: (taken.spent - repaid).max(0.0),
            known: if known > 0.0 { known } else { f64::NEG_INFINITY },
        }
    }

    /// Takes Redis's answer to the line for `taken`, which was sent at `sent`.
    pub fn settle(
        &mut self,
        taken: &Spend,
        answer: &Answer,
        table: &mut Table,
        sent: Seconds,
        now: Seconds,
    ) {
        if !(answer.owed.is_finite() && answer.rate > 0.0) {
            return;
        }
        if self.unsent.rate == 0.0 {
            self.unsent.rate = answer.rate as f32;
        }
        // Both usages leave out the latest line, which would favour whoever reported last.
        let kept = ((self.known_at - sent) / MEMORY).min(0.0).exp();
        self.own_usage =
            (self.own_usage + std::mem::replace(&mut self.last_spent, taken.spent)) * kept;
        self.fleet_usage = answer.usage;
        (self.known, self.known_at, self.share_published) = (answer.owed, sent, f64::MIN);

        self.unsent.owed -= taken.guessed;
        let Spend { client, scope, rate, owed, spent, .. } = self.unsent;
        let fleet_owed = self.known(now) + spent;
        let local_owed = (owed - (now - self.touched) * self.rate()).max(0.0);
        if fleet_owed > local_owed || taken.guessed > 0.0 {
            table.edit(now, client, |client| {
                let certain = client.owed(scope, rate, Seconds::INFINITY) - taken.guessed;
                client.set_owed(scope, rate, certain.max(fleet_owed));
            });
        }
    }
}
