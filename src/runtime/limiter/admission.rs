//! Taking one request through its client's quota and then its gate.

use crate::admit::decision::Reason;
use crate::admit::gate::Verdict;
use crate::admit::gate::fair::{ESTABLISHED, Standing, count_attempt};
use crate::admit::gate::lane::{Arrival, Lane};
use crate::admit::quota::{self, Exceeded, Quota};
use crate::admit::quota::{Client, Table};
use crate::admit::reply::Refusal;
use crate::config::Queue;
use crate::fleet::Reporter;
use crate::host::Seconds;
use crate::request::digest::ClientId;

/// Long enough for the debts of thousands of slow clients to tell them apart.
const TAG_LASTS: Seconds = 120.0;

/// A request and what has been charged for it.
pub struct Admission {
    pub arrival: Arrival,
    pub quota: Quota,
    /// Further clients that the request names.
    pub aliases: Vec<ClientId>,
    /// Whether the quota holds a charge for it.
    pub charged: bool,
}

impl Admission {
    fn tag_scope(&self, lane: &Lane) -> u32 {
        quota::scope(lane.scope(), 2 << 48 | self.arrival.claim.priority as u64)
    }

    /// Charges the quota of every client named, or of none.
    pub fn charge(
        &mut self,
        table: &mut Table,
        lane: &mut Lane,
        now: Seconds,
    ) -> Result<(), Refusal> {
        let contended = lane.contended(now);
        let tag_scope = self.tag_scope(lane);
        let (claim, quota) = (&mut self.arrival.claim, &mut self.quota);
        let cost = claim.cost;
        for (done, id) in self.aliases.iter().copied().chain([claim.client]).enumerate() {
            let charged = table.update(now, id, |client| {
                if let Err(exceeded) = quota.charge(client, cost) {
                    // A refusal stores nothing, unless the buckets have yet to take up a new rate.
                    return if quota.take_up_rates(client) {
                        Ok(Err(exceeded))
                    } else {
                        Err(exceeded)
                    };
                }
                client.recent_use += 1.0;
                client.attempts = count_attempt(client.attempts, contended, client.idle_for);
                claim.tag = client.value(tag_scope);
                (claim.recent_use, claim.attempts, claim.idle_for) =
                    (client.recent_use, client.attempts, client.idle_for);
                Ok(Ok(()))
            });
            let refusal = match charged.map(Result::flatten) {
                Some(Ok(())) => continue,
                Some(Err(Exceeded::Tokens { wait })) => {
                    Refusal { reason: Reason::Quota, wait: Some(wait) }
                }
                Some(Err(Exceeded::InFlight)) => Refusal::briefly(Reason::ClientInFlight),
                None => Refusal::briefly(Reason::Contention),
            };
            for id in self.aliases.iter().take(done) {
                table.edit(now, *id, |client| quota.clone().refund(client, cost));
            }
            return Err(refusal);
        }
        self.charged = true;
        Ok(())
    }

    /// Asks the gate. A refusal undoes the charge.
    pub fn enter(
        &mut self,
        table: &mut Table,
        lane: &mut Lane,
        queue: Option<&Queue>,
        now: Seconds,
    ) -> Result<Verdict, Refusal> {
        let decided = lane.admit(&self.arrival, queue, now);
        let result = decided
            .map_or(Err(Refusal::briefly(Reason::Contention)), |(verdict, _)| accept(verdict));
        let standing = decided.and_then(|(_, standing)| standing);
        if result.is_err() || standing.is_some() {
            let (scope, step) = (
                self.tag_scope(lane),
                if result.is_ok() { self.arrival.claim.step() } else { 0.0 },
            );
            let read = self.arrival.claim.tag;
            let note = |client: &mut Client| {
                standing
                    .iter()
                    .for_each(|standing| note_standing(client, standing, scope, read, step))
            };
            self.settle(table, result.is_err(), now, &note);
        }
        result
    }

    pub fn refund(&mut self, table: &mut Table, now: Seconds) {
        self.settle(table, true, now, &|_| {});
    }

    fn settle(
        &mut self,
        table: &mut Table,
        refund: bool,
        now: Seconds,
        also: &dyn Fn(&mut Client),
    ) {
        let claim = self.arrival.claim;
        let refund = refund && std::mem::take(&mut self.charged);
        for id in self.aliases.iter().filter(|_| refund) {
            table.edit(now, *id, |client| self.quota.refund(client, claim.cost));
        }
        table.edit(now, claim.client, |client| {
            if refund {
                self.quota.refund(client, claim.cost);
            }
            also(client);
        });
    }

    fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.aliases.iter().copied().chain([self.arrival.claim.client]).filter(|_| self.charged)
    }

    /// Tells the fleet what the request has spent. One that was refused spends nothing, but asks.
    pub fn report(&self, fleet: Option<&mut Reporter>, refusal: Option<Refusal>, now: Seconds) {
        let over_quota = refusal.is_some_and(|refusal| refusal.reason == Reason::Quota);
        let Some(fleet) = fleet.filter(|_| self.charged || over_quota) else {
            return;
        };
        let claim = &self.arrival.claim;
        let spent = if self.charged { claim.cost } else { 0.0 };
        for client in self.aliases.iter().chain([&claim.client]) {
            fleet.record(*client, &self.quota.windows, spent, now);
        }
    }

    /// Frees the request's place under its client's cap.
    pub fn release(&self, table: &mut Table, now: Seconds) {
        if let Some(cap) = self.quota.in_flight {
            self.clients().for_each(|id| table.edit(now, id, |client| cap.release(client)));
        }
    }

    /// Vouches that the request is still in flight.
    pub fn renew(&mut self, table: &mut Table, now: Seconds) {
        if let Some(cap) = self.quota.in_flight {
            self.clients().for_each(|id| table.edit(now, id, |client| cap.renew(client, now)));
            self.quota.in_flight = Some(cap.at(now));
        }
    }
}

pub fn accept(verdict: Verdict) -> Result<Verdict, Refusal> {
    match verdict {
        Verdict::Admit | Verdict::Wait => Ok(verdict),
        Verdict::OverCeiling { wait } => Err(Refusal { reason: Reason::Ceiling, wait: Some(wait) }),
        Verdict::OverLoad => Err(Refusal::briefly(Reason::UpstreamInFlight)),
        Verdict::QueueFull => Err(Refusal::briefly(Reason::QueueFull)),
    }
}

fn note_standing(
    client: &mut Client,
    standing: &Standing,
    scope: u32,
    read: Option<f64>,
    step: f64,
) {
    // If another worker has moved the tag since it was read, its step stands too.
    let moved = client.value(scope).filter(|tag| Some(*tag) != read).unwrap_or(0.0);
    client.set_value(scope, standing.tag.max(moved) + step, TAG_LASTS);
    if standing.established {
        client.attempts = ESTABLISHED;
    }
}
