//! The terms of a client that an operator names, with no request to go by.

use super::clients::{Clients, Named};
use super::{Account, Classifier, Treatment};
use crate::admit::decision::Owner;
use crate::config::{Map, Plan, Terms};
use crate::request::Caller;
use crate::request::digest::ClientId;
use crate::units::Seconds;

/// What a client gets on one plan.
pub struct Standing<'a> {
    pub plan: Option<&'a str>,
    pub terms: Terms<'a>,
    /// Each quota, with the name of its limit.
    pub accounts: Vec<(&'a str, Account)>,
    /// The same for the limits that everyone shares, which no order for one client changes.
    pub shared: Vec<(&'a str, Account)>,
}

impl Classifier {
    /// Blocks these clients, each with the fingerprint of its source, and no longer any others.
    pub fn block(&mut self, clients: &mut dyn Iterator<Item = (ClientId, u64)>) {
        let clients = Vec::from_iter(clients);
        let of_limits = self.limits.iter_mut().map(|limit| &mut limit.clients);
        of_limits.chain([&mut self.clients]).for_each(|it| it.block(&mut clients.iter().copied()));
    }

    pub fn has_override(&self, id: ClientId) -> bool {
        let of_limits = self.limits.iter().map(|limit| &limit.clients);
        of_limits.chain([&self.clients]).any(|clients| clients.override_by_id(id).is_some())
    }

    /// The client's standing with no plan, and then on each plan, since only a request names one.
    pub fn standings(&self, id: ClientId, source: u64, now: Seconds) -> Vec<Standing<'_>> {
        let mut standings = vec![self.standing(id, source, None, now)];
        let of_limits = self.config.limits.iter().map(|limit| &limit.plans);
        for plans in self.config.plans.iter().map(|plans| &plans.terms).chain(of_limits) {
            for (name, _) in &plans.0 {
                if standings.iter().all(|known| known.plan != Some(name)) {
                    standings.push(self.standing(id, source, Some(name), now));
                }
            }
        }
        standings
    }

    fn standing<'a>(
        &'a self,
        id: ClientId,
        source: u64,
        plan: Option<&'a str>,
        now: Seconds,
    ) -> Standing<'a> {
        let terms_in = |clients: &'a Clients, plans: Option<&'a Map<Plan>>| {
            let listed = plans.and_then(|plans| plans.0.iter().find(|it| Some(&*it.0) == plan));
            let own = clients.override_by_id(id).unwrap_or_default();
            own.over(listed.map(|(_, plan)| plan.terms()).unwrap_or_default())
        };
        let terms = terms_in(&self.clients, self.config.plans.as_ref().map(|plans| &plans.terms));
        let (mut accounts, mut shared) = (Vec::new(), Vec::new());
        for index in [None].into_iter().chain((0..self.config.rules.len()).map(Some)) {
            let own_sources = self.rule_keys(index).0;
            let sources = if own_sources.is_empty() { &self.keys } else { own_sources };
            let mut treatment = Treatment::of(Caller::nobody(id, ""));
            self.apply(&mut treatment, &[Named { id, terms, charged: true }], index, now);
            let mut account = treatment.account;
            // What a rule only inherits is listed once, under the default.
            let rule = self.rule(index);
            account.quota.windows.retain(|_| account.owner == Owner::of_rule(index));
            account.quota.in_flight.take_if(|_| rule.is_some_and(|it| it.max_in_flight.is_none()));
            if sources.iter().any(|it| it.fingerprint == source) && !account.quota.is_empty() {
                accounts.push((self.name(Owner::of_rule(index)), account));
            }
        }
        for (index, (limit, compiled)) in self.config.limits.iter().zip(&self.limits).enumerate() {
            let (list, client) = match compiled.sources.as_slice() {
                [] => (&mut shared, compiled.shared),
                sources if sources.iter().any(|it| it.fingerprint == source) => (&mut accounts, id),
                _ => continue,
            };
            let terms = terms_in(&compiled.clients, Some(&limit.plans)).over(limit.terms());
            let (quota, owner) = (self.limit_quota(compiled, terms, now), Owner::Limit(index));
            list.push((&*limit.name, Account { client, quota, owner, ..Account::default() }));
        }
        Standing { plan, terms: terms.over(self.config.client.terms()), accounts, shared }
    }
}
