//! What one request takes from the quotas that it is held to.

use crate::admit::decision::Reason;
use crate::admit::quota::{Client, Exceeded, InFlightCap, Table};
use crate::admit::reply::Refusal;
use crate::admit::terms::{Account, Treatment};
use crate::fleet::Reporter;
use crate::request::Caller;
use crate::request::digest::ClientId;
use crate::units::{Seconds, Tokens};

pub struct Charge {
    /// The caller's account or, once the request is decided, the one that has least room.
    pub account: Account,
    others: Vec<Account>,
    pub cost: Tokens,
    /// Set if the request is refused whatever the buckets hold.
    barred: Option<Reason>,
    /// Whether the quotas hold the charge.
    made: bool,
}

/// The client whose fair share a request takes. Of several it is the heaviest, and all count the
/// request, so that a key repeated with made-up values finds no fresh share.
pub fn share_holder(caller: &Caller, table: &mut Table, now: Seconds) -> ClientId {
    if caller.aliases.is_empty() {
        return caller.id;
    }
    let named = || caller.aliases.iter().copied().chain([caller.id]);
    let mut recent_use = |id| {
        let read = table.update(now, id, |client| Err::<(), _>(client.recent_use));
        read.and_then(Result::err).unwrap_or_default()
    };
    let uses = named().map(|id| (id, recent_use(id)));
    let holder = uses.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(caller.id, |(id, _)| id);
    for id in named().filter(|id| *id != holder) {
        table.edit(now, id, |client| client.recent_use += 1.0);
    }
    holder
}

/// Charges one account. `visit` sees its client's slot in the same swap, if it is within its quota.
fn charge(
    account: &mut Account,
    cost: Tokens,
    table: &mut Table,
    now: Seconds,
    visit: &mut dyn FnMut(&mut Client),
) -> Result<(), Refusal> {
    let quota = &mut account.quota;
    let charged = table.update(now, account.client, |client| match quota.charge(client, cost) {
        Ok(()) => {
            visit(client);
            Ok(Ok(()))
        }
        // A refusal stores nothing, unless the buckets have yet to take up new terms.
        Err(exceeded) if quota.take_up_terms(client) => Ok(Err(exceeded)),
        Err(exceeded) => Err(exceeded),
    });
    match charged.map(Result::flatten) {
        Some(Ok(())) => Ok(()),
        Some(Err(Exceeded::Tokens { wait })) => {
            Err(Refusal { reason: Reason::Quota, wait: Some(wait) })
        }
        Some(Err(Exceeded::InFlight)) => Err(Refusal::briefly(Reason::ClientInFlight)),
        None => Err(Refusal::briefly(Reason::Contention)),
    }
}

fn refund(account: &mut Account, cost: Tokens, table: &mut Table, now: Seconds) {
    if !account.quota.is_empty() {
        table.edit(now, account.client, |client| account.quota.refund(client, cost));
    }
}

impl Charge {
    pub fn new(treatment: &mut Treatment, fleet: Option<&Reporter>) -> Self {
        let mut charge = Self {
            account: std::mem::take(&mut treatment.account),
            others: std::mem::take(&mut treatment.others),
            cost: treatment.cost,
            barred: treatment.barred,
            made: false,
        };
        charge.accounts().for_each(|account| account.quota.split = fleet.and_then(Reporter::split));
        charge
    }

    pub fn accounts(&mut self) -> impl Iterator<Item = &mut Account> {
        [&mut self.account].into_iter().chain(&mut self.others)
    }

    /// Charges every account, or none. If it does, `visit` sees the slot of the client `visited`.
    pub fn make(
        &mut self,
        table: &mut Table,
        now: Seconds,
        visited: ClientId,
        visit: &mut dyn FnMut(&mut Client),
    ) -> Result<(), Refusal> {
        if let Some(reason) = self.barred {
            return Err(Refusal::for_good(reason));
        }
        if self.others.is_empty() && self.account.client == visited {
            charge(&mut self.account, self.cost, table, now, visit)?;
        } else {
            self.make_all(table, now)?;
            table.edit(now, visited, visit);
        }
        self.made = true;
        Ok(())
    }

    /// Tries every account even after a refusal, so that the wait that is told is enough for all.
    fn make_all(&mut self, table: &mut Table, now: Seconds) -> Result<(), Refusal> {
        let cost = self.cost;
        let charge = |account| charge(account, cost, table, now, &mut |_| {}).err();
        let refusals = Vec::from_iter(self.accounts().map(charge));
        let urgency = |(account, refusal): (&mut Account, &Option<Refusal>)| {
            let left = account.quota.windows.iter().map(|window| window.remaining()).min();
            (refusal.and_then(|refusal| refusal.wait), std::cmp::Reverse(left.unwrap_or(u64::MAX)))
        };
        let urgencies = self.accounts().zip(&refusals).map(urgency).enumerate();
        let (tightest, _) =
            urgencies.reduce(|a, b| if b.1 > a.1 { b } else { a }).unwrap_or_default();
        let refused = refusals.get(tightest).copied().flatten();
        for (account, refusal) in self.accounts().zip(&refusals) {
            if refused.is_some() && refusal.is_none() {
                refund(account, cost, table, now);
            }
        }
        if let Some(other) = tightest.checked_sub(1).and_then(|index| self.others.get_mut(index)) {
            std::mem::swap(&mut self.account, other);
        }
        refused.map_or(Ok(()), Err)
    }

    pub fn refund(&mut self, table: &mut Table, now: Seconds) {
        let cost = self.cost;
        if std::mem::take(&mut self.made) {
            self.accounts().for_each(|account| refund(account, cost, table, now));
        }
    }

    /// Tells the fleet what the request has spent. One that was refused spends nothing, but asks.
    pub fn report(&mut self, fleet: Option<&mut Reporter>, refusal: Option<Refusal>, now: Seconds) {
        let over_quota = refusal.is_some_and(|refusal| refusal.reason == Reason::Quota);
        let Some(fleet) = fleet.filter(|_| self.made || over_quota) else {
            return;
        };
        let spent = if self.made { self.cost } else { Tokens::ZERO };
        for account in self.accounts() {
            fleet.record(account.client, &account.quota.windows, spent, now);
        }
    }

    /// The caps that the request has a place under, with their clients.
    fn places(&mut self) -> impl Iterator<Item = (ClientId, &mut InFlightCap)> {
        let made = self.made;
        let accounts = self.accounts().filter(move |_| made);
        accounts.filter_map(|account| Some((account.client, account.quota.in_flight.as_mut()?)))
    }

    pub fn holds_a_place(&mut self) -> bool {
        self.places().next().is_some()
    }

    /// Frees the request's place under each cap.
    pub fn release(&mut self, table: &mut Table, now: Seconds) {
        self.places().for_each(|(id, cap)| table.edit(now, id, |client| cap.release(client)));
    }

    /// Vouches that the request is still in flight.
    pub fn renew(&mut self, table: &mut Table, now: Seconds) {
        for (id, cap) in self.places() {
            table.edit(now, id, |client| cap.renew(client, now));
            *cap = cap.at(now);
        }
    }
}
