//! What one request takes from the quotas that it is held to.

use crate::admit::cost::Habits;
use crate::admit::decision::{Owner, Reason};
use crate::admit::quota::{Client, Exceeded, InFlightCap, Slot, Table};
use crate::admit::reply::Refusal;
use crate::admit::reply::quota_headers::Policy;
use crate::admit::terms::{Account, Classifier, Treatment};
use crate::fleet::Reporter;
use crate::request::Caller;
use crate::request::digest::ClientId;
use crate::units::{Seconds, Tokens};

pub struct Charge {
    /// The caller's.
    account: Account,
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

/// The client whose slot is to be seen once the request is within its quotas, and who sees it.
pub type Visit<'a> = (ClientId, &'a mut dyn FnMut(&mut Client));

/// Whether the account has room in `client`. If not, it notes its refusal.
fn check(account: &mut Account, cost: Tokens, client: &mut Client) -> bool {
    // What follows an internal redirect reserves nothing.
    let habits = account.habits.filter(|_| account.cost != Some(Tokens::ZERO));
    if let Some(usual) = habits.and_then(|scope| Habits::read(client, scope).usual_cost()) {
        account.cost = Some(usual.min(account.quota.smallest()));
    }
    let exceeded = account.quota.check(client, account.cost.unwrap_or(cost)).err();
    account.refusal = exceeded.map(|exceeded| match exceeded {
        Exceeded::Tokens { wait } => Refusal { reason: Reason::Quota, wait: Some(wait) },
        Exceeded::InFlight => Refusal::briefly(Reason::ClientInFlight),
    });
    account.refusal.is_none()
}

/// Charges one account if it has room, and then shows `visit` the client's slot in the same swap.
fn charge(
    account: &mut Account,
    cost: Tokens,
    table: &mut Table,
    now: Seconds,
    visit: &mut dyn FnMut(&mut Client),
) -> bool {
    let answered = table.update(now, account.client, |client| {
        if !check(account, cost, client) {
            // A refusal stores nothing, unless the buckets have yet to take up new terms.
            return account.quota.take_up_terms(client).then_some(()).ok_or(());
        }
        account.quota.take(client, account.cost.unwrap_or(cost));
        visit(client);
        Ok(())
    });
    if answered.is_none() {
        account.refusal = Some(Refusal::briefly(Reason::Contention));
    }
    account.refusal.is_none()
}

fn refund(account: &mut Account, cost: Tokens, table: &mut Table, now: Seconds) {
    let cost = account.cost.unwrap_or(cost);
    if !account.quota.is_empty() {
        table.edit(now, account.client, |client| account.quota.refund(client, cost));
    }
}

/// The account that makes the request wait longest or, if none does, that has least room.
fn tightest<'a>(accounts: &mut dyn Iterator<Item = &'a Account>) -> Option<&'a Account> {
    let urgency = |account: &Account| {
        let left = account.quota.windows.iter().map(|window| window.remaining()).min();
        (account.refusal.and_then(|it| it.wait), std::cmp::Reverse(left.unwrap_or(u64::MAX)))
    };
    accounts.reduce(|a, b| if urgency(b) > urgency(a) { b } else { a })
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

    fn all(&self) -> impl Iterator<Item = &Account> {
        [&self.account].into_iter().chain(&self.others)
    }

    /// The accounts that hold an estimate, for the response to settle.
    pub fn estimated(&self) -> impl Iterator<Item = &Account> {
        let is_metered = |account: &&Account| account.quota.windows.iter().any(|it| it.metered);
        self.others.iter().filter(move |account| self.made && is_metered(account))
    }

    /// Charges every account, or none.
    pub fn make(
        &mut self,
        table: &mut Table,
        now: Seconds,
        mut visit: Option<Visit>,
    ) -> Result<(), Refusal> {
        if let Some(reason) = self.barred {
            if let Some(plan) = self.account.quota.plan {
                table.note(self.account.client, plan, now);
            }
            self.account.refusal = Some(Refusal::for_good(reason));
            return Err(Refusal::for_good(reason));
        }
        let own = &mut self.account;
        let is_idle = own.quota.is_empty() && own.quota.plan.is_none();
        let mut own_visit = visit.take_if(|(visited, _)| *visited == own.client).map(|it| it.1);
        let skips_own = is_idle && own_visit.is_none();
        let own_visit = &mut |client: &mut _| own_visit.iter_mut().for_each(|visit| visit(client));
        self.made = match self.others.is_empty() {
            true => skips_own || charge(own, self.cost, table, now, own_visit),
            false => self.make_several(skips_own, table, now, own_visit),
        };
        if let Some(refuser) = self.refuser() {
            return refuser.refusal.map_or(Ok(()), Err);
        }
        visit.into_iter().for_each(|(visited, visit)| table.edit(now, visited, visit));
        Ok(())
    }

    /// Accounts lie in different records, and no swap covers two. So all are checked before any is
    /// charged: a request that one refuses holds no token of another, even for a moment, and is
    /// told a wait that is enough for all. Only one that loses a race for a last token is refunded.
    fn make_several(
        &mut self,
        skips_own: bool,
        table: &mut Table,
        now: Seconds,
        own_visit: &mut dyn FnMut(&mut Client),
    ) -> bool {
        let (cost, own, mut room, mut new_terms) = (self.cost, self.account.client, true, false);
        let mut slots: Vec<Slot> = Vec::with_capacity(self.others.len() + 1);
        let mut accounts = Vec::from_iter(self.accounts().skip(skips_own.into()));
        for account in &mut accounts {
            let slot = match slots.iter_mut().find(|slot| slot.id == account.client) {
                Some(slot) => slot,
                None => slots.push_mut(table.open(now, account.client)),
            };
            if !check(account, cost, &mut slot.client) {
                room = false;
                new_terms |= account.quota.take_up_terms(&mut slot.client);
            }
        }
        if !room {
            slots.into_iter().filter(|_| new_terms).for_each(|slot| _ = table.commit(slot, now));
            return false;
        }
        // The accounts before this place have been charged.
        let mut charged = 0;
        for mut slot in slots {
            let (id, first) = (slot.id, charged);
            for place in first..accounts.len() {
                if let Some(account) = accounts.get_mut(place).filter(|it| it.client == id) {
                    account.quota.take(&mut slot.client, account.cost.unwrap_or(cost));
                    accounts.swap(place, charged);
                    charged += 1;
                }
            }
            let mut visit = |client: &mut Client| {
                if id == own {
                    own_visit(client)
                }
            };
            visit(&mut slot.client);
            if table.commit(slot, now) {
                continue;
            }
            let mut again = accounts.iter_mut().take(charged).skip(first).enumerate();
            let lost = again.position(|(index, account)| {
                let visit: &mut dyn FnMut(&mut Client) =
                    if index == 0 { &mut visit } else { &mut |_| {} };
                !charge(account, cost, table, now, visit)
            });
            if let Some(lost) = lost {
                let charged = accounts.into_iter().take(first + lost);
                charged.for_each(|account| refund(account, cost, table, now));
                return false;
            }
        }
        true
    }

    fn refuser(&self) -> Option<&Account> {
        if self.made { None } else { tightest(&mut self.all().filter(|it| it.refusal.is_some())) }
    }

    /// The limit that refused the request, if one did.
    pub fn refusing_limit(&self) -> Option<Owner> {
        self.refuser().map(|account| account.owner).filter(|owner| owner.is_limit())
    }

    /// Shows `tell` what the client may be told: the tightest of its own accounts, and of each limit's.
    pub fn with_policies<R>(
        &self,
        classifier: &Classifier,
        tell: impl FnOnce(&mut [Policy]) -> R,
    ) -> R {
        if self.others.is_empty() || self.barred.is_some() {
            return tell(&mut [self.policy(&self.account, classifier)]);
        }
        // The accounts of one limit lie together, and the client's own come first.
        let limit = |account: &Account| Some(account.owner).filter(|owner| owner.is_limit());
        let (mut policies, mut shown) = (Vec::with_capacity(self.others.len() + 1), &self.account);
        for account in &self.others {
            if limit(account) == limit(shown) {
                shown = tightest(&mut [shown, account].into_iter()).unwrap_or(shown);
            } else {
                policies.push(self.policy(std::mem::replace(&mut shown, account), classifier));
            }
        }
        policies.push(self.policy(shown, classifier));
        tell(&mut policies)
    }

    fn policy<'a>(&self, account: &'a Account, classifier: &'a Classifier) -> Policy<'a> {
        let policy = account.policy(classifier.name(account.owner), self.cost);
        // The buckets of a barred request were never read, so there is nothing true to say of them.
        if self.barred.is_some() { Policy { windows: &[], ..policy } } else { policy }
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
        for account in self.all() {
            let spent = if self.made { account.cost.unwrap_or(self.cost) } else { Tokens::ZERO };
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
