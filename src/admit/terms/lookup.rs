//! The terms of a client that an operator names, with no request to go by.

use super::clients::Named;
use super::{Account, Classifier, Treatment};
use crate::config::Terms;
use crate::request::Caller;
use crate::request::digest::ClientId;
use crate::units::Seconds;

/// What a client gets on one plan.
pub struct Standing<'a> {
    pub plan: Option<&'a str>,
    pub terms: Terms<'a>,
    /// Each quota, with the name of its limit.
    pub accounts: Vec<(&'a str, Account)>,
}

impl Classifier {
    /// Blocks these clients, each with the fingerprint of its source, and no longer any others.
    pub fn block(&mut self, clients: &mut dyn Iterator<Item = (ClientId, u64)>) {
        self.clients.block(clients);
    }

    pub fn has_override(&self, id: ClientId) -> bool {
        self.clients.override_by_id(id).is_some()
    }

    /// The client's standing with no plan, and then on each plan, since only a request names one.
    pub fn standings(&self, id: ClientId, source: u64, now: Seconds) -> Vec<Standing<'_>> {
        let own = self.clients.override_by_id(id).unwrap_or_default();
        let mut standings = vec![self.standing(id, source, None, own, now)];
        for (name, plan) in self.config.plans.iter().flat_map(|plans| &plans.terms.0) {
            standings.push(self.standing(id, source, Some(name), own.over(plan.terms()), now));
        }
        standings
    }

    fn standing<'a>(
        &'a self,
        id: ClientId,
        source: u64,
        plan: Option<&'a str>,
        terms: Terms<'a>,
        now: Seconds,
    ) -> Standing<'a> {
        let mut accounts = Vec::new();
        for index in [None].into_iter().chain((0..self.config.rules.len()).map(Some)) {
            let own_sources = self.rule_keys(index).0;
            let sources = if own_sources.is_empty() { &self.keys } else { own_sources };
            let mut treatment = Treatment::of(Caller::nobody(id, ""));
            self.apply(&mut treatment, &[Named { id, terms, charged: true }], index, now);
            let mut account = treatment.account;
            // What a rule only inherits is listed once, under the default.
            let rule = self.rule(index);
            account.quota.windows.retain(|_| account.rule == index);
            account.quota.in_flight.take_if(|_| rule.is_some_and(|it| it.max_in_flight.is_none()));
            if sources.iter().any(|it| it.fingerprint == source) && !account.quota.is_empty() {
                accounts.push((self.rule_name(index), account));
            }
        }
        Standing { plan, terms: terms.over(self.config.client.terms()), accounts }
    }
}
