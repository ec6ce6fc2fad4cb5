//! The entries of `limits`, each of which holds a request to one more quota.

use super::clients::{Clients, Named};
use super::{Account, Classifier, Owner, Treatment};
use crate::admit::decision::Reason;
use crate::admit::quota::{Quota, limit_scope};
use crate::config::{Config, Missing, Terms};
use crate::request::digest::{ClientId, Secret, fingerprint};
use crate::request::key::Source;
use crate::request::{Caller, Request};
use crate::units::{Seconds, tokens};
use std::sync::Arc;

/// With no `estimate`, a request reserves this part of the smallest bucket.
const DEFAULT_ESTIMATE: f64 = 0.01;

pub struct CompiledLimit {
    /// Empty if everyone shares one bucket.
    pub sources: Vec<Source>,
    pub clients: Clients,
    scope: u32,
    metered: bool,
    /// Whose slot holds the bucket of the requests with no key. Each limit has its own, so that
    /// workers that charge different limits do not race.
    pub shared: ClientId,
}

impl CompiledLimit {
    pub fn list(config: &Arc<Config>, secret: Secret) -> Vec<Self> {
        let limits = config.limits.iter().enumerate().map(|(index, limit)| Self {
            sources: Source::list(limit.sources(config)),
            clients: Clients::new(config.clone(), Some(index), secret),
            scope: limit_scope(&limit.name),
            metered: limit.metering().is_some(),
            shared: fingerprint(format!("everyone:{}", limit.name)),
        });
        limits.collect()
    }
}

impl Classifier {
    /// Holds the request to each limit that it may match. Those in shadow mode become its trials.
    pub(super) fn stack_limits<'a>(
        &'a self,
        treatment: &mut Treatment<'a>,
        request: &Request,
        now: Seconds,
    ) {
        for index in self.limit_matchers.find_all(request) {
            if self.config.limits.get(index).is_some_and(|limit| limit.shadow) {
                let mut trial = Treatment::of(Caller::nobody(self.anonymous, ""));
                trial.cost = treatment.cost;
                self.stack(&mut trial, request, index, now);
                treatment.trials.push(trial);
            } else {
                self.stack(treatment, request, index, now);
            }
        }
    }

    pub(super) fn limit_quota(&self, limit: &CompiledLimit, terms: Terms, now: Seconds) -> Quota {
        let mut quota =
            Quota::buckets(&terms, limit.scope, self.since, self.config.fleet.is_some());
        quota.windows.iter_mut().for_each(|window| window.metered = limit.metered);
        quota.with_in_flight(terms.max_in_flight, limit.scope, now)
    }

    fn stack(&self, treatment: &mut Treatment, request: &Request, index: usize, now: Seconds) {
        let Some((limit, compiled)) = self.config.limits.get(index).zip(self.limits.get(index))
        else {
            return;
        };
        let (owner, sources) = (Owner::Limit(index), &compiled.sources);
        let is_free = self.is_bare_preflight(request, sources);
        let missing =
            if sources.is_empty() { Missing::Anonymous } else { self.config.client.missing };
        let (named, ambiguous) = match compiled.clients.identify(sources, request) {
            Some(identity) => {
                treatment.key_rounded |= identity.rounded;
                (identity.named, identity.ambiguous)
            }
            None if is_free || missing == Missing::Allow => return,
            None if missing == Missing::Deny => return treatment.bar(Reason::MissingKey, owner),
            None => {
                let (plans, too_many) = compiled.clients.plans(request);
                let named = |terms| Named { id: compiled.shared, terms, charged: true };
                (plans.into_iter().map(named).collect(), too_many)
            }
        };
        if ambiguous {
            return treatment.bar(Reason::AmbiguousKey, owner);
        }
        for named in named {
            let terms = named.terms.over(limit.terms());
            if terms.blocks() {
                treatment.bar(Reason::Blocked, owner);
            } else if named.charged && !is_free {
                let quota = self.limit_quota(compiled, terms, now);
                let learns = limit.metering().is_some_and(|it| it.from.is_some());
                let habits = learns.then_some(compiled.scope);
                let configured = limit.fixed_cost().or(limit.metering().and_then(|it| it.estimate));
                let mut cost = configured.map(|cost| tokens(cost.into()));
                if learns {
                    let estimate = cost.unwrap_or(quota.smallest() * DEFAULT_ESTIMATE);
                    let max = limit.metering().and_then(|it| it.max).unwrap_or(u64::MAX) as f64;
                    cost = Some(tokens(estimate.0.ceil().max(1.0).min(max)).min(quota.smallest()));
                }
                let client = named.id;
                treatment.add(Account { client, quota, owner, cost, habits, refusal: None });
            }
        }
    }
}
