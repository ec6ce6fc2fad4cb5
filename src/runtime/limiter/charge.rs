//! What one request takes from its client's quota.

use crate::admit::decision::Reason;
use crate::admit::quota::{Client, Exceeded, Quota, Table};
use crate::admit::reply::Refusal;
use crate::admit::terms::Treatment;
use crate::fleet::Reporter;
use crate::request::digest::ClientId;
use crate::units::{Seconds, Tokens, tokens};

pub struct Charge {
    client: ClientId,
    /// Further clients that the request names.
    aliases: Vec<ClientId>,
    pub cost: Tokens,
    pub quota: Quota,
    /// Set if the request is refused whatever the buckets hold.
    barred: Option<Reason>,
    /// Whether the quota holds the charge.
    made: bool,
}

impl Charge {
    pub fn new(treatment: &mut Treatment, fleet: Option<&Reporter>) -> Self {
        let mut quota = std::mem::take(&mut treatment.quota);
        quota.split = fleet.and_then(Reporter::split);
        Self {
            client: treatment.caller.id,
            aliases: std::mem::take(&mut treatment.caller.aliases),
            cost: tokens(treatment.cost),
            quota,
            barred: treatment.barred,
            made: false,
        }
    }

    /// Charges the quota of every client named, or of none. `visit` sees the first client's slot in
    /// the same swap, if it is within its quota.
    pub fn make(
        &mut self,
        table: &mut Table,
        now: Seconds,
        visit: &mut dyn FnMut(&mut Client),
    ) -> Result<(), Refusal> {
        if let Some(reason) = self.barred {
            return Err(Refusal::for_good(reason));
        }
        let (quota, cost) = (&mut self.quota, self.cost.0);
        for (done, id) in self.aliases.iter().copied().chain([self.client]).enumerate() {
            let charged = table.update(now.0, id, |client| {
                if let Err(exceeded) = quota.charge(client, cost) {
                    // A refusal stores nothing, unless the buckets have yet to take up a new rate.
                    return if quota.take_up_rates(client) {
                        Ok(Err(exceeded))
                    } else {
                        Err(exceeded)
                    };
                }
                if id == self.client {
                    visit(client);
                }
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
                table.edit(now.0, *id, |client| quota.clone().refund(client, cost));
            }
            return Err(refusal);
        }
        self.made = true;
        Ok(())
    }

    pub fn refund(&mut self, table: &mut Table, now: Seconds) {
        if self.quota.windows.is_empty() && self.quota.in_flight.is_none() {
            self.made = false;
        }
        for id in self.clients().collect::<Vec<_>>() {
            table.edit(now.0, id, |client| self.quota.refund(client, self.cost.0));
        }
        self.made = false;
    }

    fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.aliases.iter().copied().chain([self.client]).filter(|_| self.made)
    }

    /// Tells the fleet what the request has spent. One that was refused spends nothing, but asks.
    pub fn report(&self, fleet: Option<&mut Reporter>, refusal: Option<Refusal>, now: Seconds) {
        let over_quota = refusal.is_some_and(|refusal| refusal.reason == Reason::Quota);
        let Some(fleet) = fleet.filter(|_| self.made || over_quota) else {
            return;
        };
        let spent = if self.made { self.cost.0 } else { 0.0 };
        for client in self.aliases.iter().chain([&self.client]) {
            fleet.record(*client, &self.quota.windows, spent, now.0);
        }
    }

    /// Frees the request's place under its client's cap.
    pub fn release(&self, table: &mut Table, now: Seconds) {
        if let Some(cap) = self.quota.in_flight {
            self.clients().for_each(|id| table.edit(now.0, id, |client| cap.release(client)));
        }
    }

    /// Vouches that the request is still in flight.
    pub fn renew(&mut self, table: &mut Table, now: Seconds) {
        if let Some(cap) = self.quota.in_flight {
            self.clients().for_each(|id| table.edit(now.0, id, |client| cap.renew(client, now.0)));
            self.quota.in_flight = Some(cap.at(now.0));
        }
    }
}
