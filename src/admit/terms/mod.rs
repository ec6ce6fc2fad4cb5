//! From a request to the client it belongs to and the terms it gets.
//!
//! Where a server could take a request for several clients, plans or rules, it is held to all of
//! them: so nothing that a client adds to a request improves its terms.

mod clients;
mod limits;
mod lookup;
mod plan_names;
#[cfg(test)]
mod tests;

pub use lookup::Standing;

use super::decision::{Owner, Reason};
use super::reply::Refusal;
use super::reply::quota_headers::Policy;
use crate::admit::quota::Quota;
use crate::config::{Config, Missing, Priority, Rule, Terms};
use crate::request::address::Translation;
use crate::request::digest::{ClientId, Secret, fingerprint};
use crate::request::key::Source;
use crate::request::rules::Rules;
use crate::request::{Caller, Request};
use crate::units::{Seconds, Tokens, tokens};
use clients::{Clients, Identity, Named};
use limits::CompiledLimit;
use plan_names::PlanNames;
use std::sync::Arc;

const DEFAULT_RULE: &str = "default";

/// A request that may fall under more rules than this is refused.
const MAX_RULES_AT_ONCE: usize = 8;

/// Which rules a request falls under, by index.
pub struct Class {
    pub rule: Option<usize>,
    /// The rules that apply if a server reads the request otherwise.
    others: Vec<Option<usize>>,
    /// A rule in shadow mode that would have applied instead.
    pub trial: Option<usize>,
    pub exempt: bool,
}

/// A quota of one client.
#[derive(Clone, Debug, Default)]
pub struct Account {
    pub client: ClientId,
    pub quota: Quota,
    /// What the buckets belong to.
    pub owner: Owner,
    /// Set if the request costs it something other than [`Treatment::cost`].
    pub cost: Option<Tokens>,
    /// Set if `cost` gives way to what the client's requests usually cost: the scope of its habits.
    pub habits: Option<u32>,
    /// Set if it had no room for the request.
    pub refusal: Option<Refusal>,
}

impl Account {
    /// The leg before an internal redirect has paid, and has had a place in flight.
    pub fn excuse(&mut self) {
        self.cost = Some(Tokens::ZERO);
        self.quota.lift_cap();
    }

    /// How it is described to a request whose usual cost is `cost`.
    pub fn policy<'a>(&'a self, name: &'a str, cost: Tokens) -> Policy<'a> {
        Policy {
            name: name.into(),
            windows: &self.quota.windows,
            cost: self.cost.unwrap_or(cost),
            names_periods: !self.owner.is_limit() || self.quota.windows.len() > 1,
            refused: self.refusal.map(|refusal| refusal.reason),
        }
    }
}

pub struct Treatment<'a> {
    pub caller: Caller<'a>,
    /// Set if the request is refused whatever the buckets hold.
    pub barred: Option<Reason>,
    /// The caller's.
    pub account: Account,
    /// What else the request is charged to. No two accounts have a bucket in common.
    pub others: Vec<Account>,
    /// Its treatment under each limit in shadow mode.
    pub trials: Vec<Self>,
    pub cost: Tokens,
    /// It follows an internal redirect, and the request that led to it has paid the client's quota.
    pub redirected: bool,
    pub weight: f64,
    pub priority: Priority,
    /// A `jwt_claim` source was tried: whether it resolved.
    pub claim_resolved: Option<bool>,
    /// Its key is a number that Envoy may have rounded.
    pub key_rounded: bool,
}

impl<'a> Treatment<'a> {
    fn of(caller: Caller<'a>) -> Self {
        Self {
            account: Account { client: caller.id, ..Account::default() },
            caller,
            barred: None,
            others: Vec::new(),
            trials: Vec::new(),
            cost: tokens(1.0),
            redirected: false,
            weight: 1.0,
            priority: Priority::default(),
            claim_resolved: None,
            key_rounded: false,
        }
    }

    fn accounts(&mut self) -> impl Iterator<Item = &mut Account> {
        [&mut self.account].into_iter().chain(&mut self.others)
    }

    fn add(&mut self, mut account: Account) {
        for known in self.accounts().filter(|known| known.client == account.client) {
            known.quota.absorb(&mut account.quota);
        }
        self.others.extend((!account.quota.is_empty()).then_some(account));
    }

    /// The first reason counts.
    fn bar(&mut self, reason: Reason, owner: Owner) {
        if self.barred.is_none() {
            (self.barred, self.account.owner) = (Some(reason), owner);
        }
    }

    /// Holds the request to `other` as well.
    fn meet(&mut self, other: Self) {
        other.barred.into_iter().for_each(|reason| self.bar(reason, other.account.owner));
        self.cost = self.cost.max(other.cost);
        self.weight = self.weight.min(other.weight);
        self.priority = self.priority.min(other.priority);
        [other.account].into_iter().chain(other.others).for_each(|account| self.add(account));
    }
}

/// The config, compiled for looking up requests.
pub struct Classifier {
    pub config: Arc<Config>,
    since: Seconds,
    rules: Rules,
    has_trials: bool,
    /// Each rule's key sources, and the scope of its buckets.
    rule_keys: Vec<(Vec<Source>, u32)>,
    keys: Vec<Source>,
    clients: Clients,
    pub plan_names: Option<PlanNames>,
    limits: Vec<CompiledLimit>,
    limit_matchers: Rules,
    anonymous: ClientId,
    preflight: ClientId,
}

impl Classifier {
    pub fn new(config: Arc<Config>, secret: Secret, since: Seconds) -> Self {
        let sources = config.key_sources().flat_map(|source| source.all.iter().chain([source]));
        let translation = Translation::new(sources.flat_map(|source| &source.address));
        Self {
            since,
            limits: CompiledLimit::list(&config, secret),
            limit_matchers: Rules::of_limits(&config.limits, translation.clone()),
            rules: Rules::new(&config.rules, translation),
            has_trials: config.rules.iter().any(|rule| rule.shadow),
            rule_keys: config
                .rules
                .iter()
                .map(|rule| (Source::list(&rule.key), fingerprint(&rule.name) as u32))
                .collect(),
            keys: Source::list(&config.client.key),
            clients: Clients::new(config.clone(), None, secret),
            plan_names: PlanNames::new(&config, secret),
            anonymous: fingerprint("anonymous"),
            preflight: fingerprint("preflight"),
            config,
        }
    }

    pub fn rule(&self, index: Option<usize>) -> Option<&Rule> {
        self.config.rules.get(index?)
    }

    pub fn name(&self, owner: Owner) -> &str {
        let name = match owner {
            Owner::Default => None,
            Owner::Rule(index) => self.config.rules.get(index).map(|rule| &rule.name),
            Owner::Limit(index) => self.config.limits.get(index).map(|limit| &limit.name),
        };
        name.map_or(DEFAULT_RULE, |name| name)
    }

    pub fn classify(&self, request: &Request) -> Class {
        let mut class = Class { rule: None, others: Vec::new(), trial: None, exempt: false };
        class.exempt =
            self.config.exempt_paths.iter().any(|path| path.trim_end().as_bytes() == request.path);
        if class.exempt || self.config.rules.is_empty() {
            return class;
        }
        let is =
            |index: &Option<usize>, holds: fn(&Rule) -> bool| self.rule(*index).is_some_and(holds);
        let mut found = self.rules.find(request, self.has_trials);
        class.trial = found.iter().copied().find(|index| is(index, |rule| rule.shadow)).flatten();
        if class.trial.is_some() {
            found = self.rules.find(request, false);
        }
        class.exempt = found.iter().all(|index| is(index, |rule| rule.exempt));
        found.retain(|index| class.exempt || !is(index, |rule| rule.exempt));
        let mut found = found.into_iter();
        Class { rule: found.next().flatten(), others: found.collect(), ..class }
    }

    /// What a rule in shadow mode would add: only the limits that are its own.
    pub fn try_out<'a>(
        &'a self,
        request: &Request<'a>,
        index: usize,
        now: Seconds,
    ) -> Treatment<'a> {
        let class = Class { rule: Some(index), others: Vec::new(), trial: None, exempt: false };
        let mut treatment = self.treat_by_rules(request, &class, now);
        let own_buckets = treatment.account.owner != Owner::Default;
        let own_cap = self.rule(Some(index)).is_some_and(|rule| rule.max_in_flight.is_some());
        for Account { quota, .. } in treatment.accounts() {
            quota.windows.retain(|_| own_buckets);
            quota.in_flight.take_if(|_| !own_cap);
        }
        treatment
    }

    /// The request's treatment under every rule of its class, and every limit that it matches.
    pub fn treat<'a>(
        &'a self,
        request: &Request<'a>,
        class: &Class,
        now: Seconds,
    ) -> Treatment<'a> {
        if self.limits.is_empty() && self.plan_names.is_none() {
            return self.treat_by_rules(request, class, now);
        }
        request.remember_properties();
        let mut treatment = self.treat_by_rules(request, class, now);
        self.stack_limits(&mut treatment, request, now);
        let plan = self.plan_names.as_ref().map(|names| names.note(request));
        treatment.accounts().for_each(|account| account.quota.plan = plan);
        treatment
    }

    fn treat_by_rules<'a>(
        &'a self,
        request: &Request<'a>,
        class: &Class,
        now: Seconds,
    ) -> Treatment<'a> {
        let mut treatment = self.treat_under(request, class.rule, now);
        if class.others.len() >= MAX_RULES_AT_ONCE {
            treatment.barred = Some(Reason::AmbiguousRule);
        } else {
            class
                .others
                .iter()
                .for_each(|rule| treatment.meet(self.treat_under(request, *rule, now)));
        }
        if request.is_redirected() {
            treatment.redirected = true;
            treatment.accounts().for_each(Account::excuse);
        }
        treatment
    }

    /// The request's treatment under one rule.
    fn treat_under<'a>(
        &'a self,
        request: &Request<'a>,
        index: Option<usize>,
        now: Seconds,
    ) -> Treatment<'a> {
        let rule_sources = self.rule_keys(index).0;
        let sources = if rule_sources.is_empty() { &self.keys } else { rule_sources };
        let identity = self.clients.identify(sources, request);
        // Too many keys could hide the one that is blocked.
        let is_blocked = |identity: &Identity| {
            identity.ambiguous || identity.named.iter().any(|named| named.terms.blocks())
        };
        let blocked_elsewhere = !rule_sources.is_empty()
            && self.clients.can_block()
            && self.clients.identify(&self.keys, request).is_some_and(|found| is_blocked(&found));

        if self.is_bare_preflight(request, rule_sources)
            && !(blocked_elsewhere || identity.as_ref().is_some_and(is_blocked))
        {
            return Treatment::of(Caller::nobody(self.preflight, "preflight"));
        }

        let claim = sources.iter().position(Source::reads_verified_claim);
        let used = identity.as_ref().and_then(|found| sources.element_offset(found.source));
        let mut treatment = match identity {
            Some(Identity { caller, named, ambiguous, rounded, .. }) => {
                let mut treatment = Treatment { key_rounded: rounded, ..Treatment::of(caller) };
                treatment.barred = ambiguous.then_some(Reason::AmbiguousKey);
                self.apply(&mut treatment, &named, index, now);
                treatment
            }
            None => self.treat_keyless(index, now),
        };
        treatment.barred = treatment.barred.or(blocked_elsewhere.then_some(Reason::Blocked));
        treatment.claim_resolved = claim.map(|claim| used.is_some_and(|used| used <= claim));
        treatment
    }

    /// Whether it is a preflight with no key, in `client.key` or `sources`, that a browser's lacks.
    fn is_bare_preflight(&self, request: &Request, sources: &[Source]) -> bool {
        let keyless = |source: &Source| {
            source.comes_with_preflights() || source.keys(request).values.is_empty()
        };
        request.is_preflight() && self.keys.iter().chain(sources).all(keyless)
    }

    fn rule_keys(&self, index: Option<usize>) -> (&[Source], u32) {
        let found = index.and_then(|index| self.rule_keys.get(index));
        found.map_or((&[], 0), |(sources, scope)| (sources, *scope))
    }

    fn treat_keyless(&self, index: Option<usize>, now: Seconds) -> Treatment<'_> {
        let client = &self.config.client;
        let mut treatment = Treatment::of(Caller::nobody(self.anonymous, "anonymous"));
        treatment.barred = (client.missing == Missing::Deny).then_some(Reason::MissingKey);
        if client.missing == Missing::Allow {
            self.apply_terms(&mut treatment, None, true, index, now);
        } else {
            let named =
                Named { id: self.anonymous, terms: client.anonymous.terms(), charged: true };
            self.apply(&mut treatment, &[named], index, now);
        }
        treatment
    }

    /// Holds the request to the terms of each client in `named`, of which the first is its caller.
    fn apply(
        &self,
        treatment: &mut Treatment,
        named: &[Named],
        index: Option<usize>,
        now: Seconds,
    ) {
        for (place, named) in named.iter().enumerate() {
            let terms = Some(named.terms.over(self.config.client.terms()));
            if place == 0 {
                self.apply_terms(treatment, terms, true, index, now);
            } else {
                let mut other = Treatment::of(Caller::nobody(named.id, ""));
                self.apply_terms(&mut other, terms, named.charged, index, now);
                treatment.meet(other);
            }
        }
    }

    /// Lays the rule over one client's terms. With no terms there is no quota.
    fn apply_terms(
        &self,
        treatment: &mut Treatment,
        terms: Option<Terms>,
        charged: bool,
        index: Option<usize>,
        now: Seconds,
    ) {
        let (rule, (rule_sources, rule_scope)) = (self.rule(index), self.rule_keys(index));
        let (own, inherited) =
            (rule.map(Rule::terms).unwrap_or_default(), terms.unwrap_or_default());
        if own.blocks() || inherited.blocks() {
            treatment.barred = treatment.barred.or(Some(Reason::Blocked));
        }
        let own_rates = own.rate.is_some() || own.windows.is_some();
        let own_buckets = own_rates || !rule_sources.is_empty();
        if terms.is_some() && charged {
            let scope = |is_own| if is_own { rule_scope } else { 0 };
            let rates = if own_rates { &own } else { &inherited };
            let cap = own.max_in_flight.or(inherited.max_in_flight);
            treatment.account.quota =
                Quota::buckets(rates, scope(own_buckets), self.since, self.config.fleet.is_some())
                    .with_in_flight(cap, scope(own.max_in_flight.is_some()), now);
        }
        treatment.account.owner = Owner::of_rule(index.filter(|_| own_buckets || own.blocks()));
        treatment.cost = tokens(rule.and_then(|rule| rule.cost).unwrap_or(1).into());
        treatment.weight = own.weight.or(inherited.weight).unwrap_or(1.0);
        treatment.priority = own.priority.or(inherited.priority).unwrap_or_default();
    }
}
