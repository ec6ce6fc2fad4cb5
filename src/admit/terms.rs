//! From a request to the client it belongs to and the terms it gets.

use super::decision::Reason;
use crate::admit::quota::Quota;
use crate::config::{Config, Missing, Priority, Rule, Terms};
use crate::host::Seconds;
use crate::request::digest::{ClientId, Digest, Secret, fingerprint};
use crate::request::key::{self, MAX_VALUES, Source};
use crate::request::rules::Rules;
use crate::request::{Caller, Request};
use hashbrown::HashMap;
use std::rc::Rc;

const DEFAULT_RULE: &str = "default";

/// Which rules a request falls under, by index.
pub struct Class {
    pub rule: Option<usize>,
    /// A rule in shadow mode that would have applied instead.
    pub trial: Option<usize>,
    pub exempt: bool,
}

pub struct Treatment<'a> {
    pub caller: Caller<'a>,
    /// Set if the request is refused whatever the buckets hold.
    pub barred: Option<Reason>,
    pub quota: Quota,
    /// The name of the rule whose buckets are charged, as an index.
    pub quota_rule: Option<usize>,
    pub cost: f64,
    pub weight: f64,
    pub priority: Priority,
    /// A `jwt_claim` source was tried: whether it resolved.
    pub claim_resolved: Option<bool>,
}

/// The config, compiled for looking up requests.
pub struct Classifier {
    pub config: Rc<Config>,
    secret: Secret,
    since: Seconds,
    rules: Rules,
    /// Each rule's key sources, and the scope of its buckets.
    rule_keys: Vec<(Vec<Source>, u32)>,
    keys: Vec<Source>,
    plan_sources: Vec<Source>,
    plans: HashMap<Vec<u8>, usize>,
    overrides: HashMap<ClientId, usize>,
    anonymous: ClientId,
    preflight: ClientId,
}

impl Classifier {
    pub fn new(config: Rc<Config>, secret: Secret, since: Seconds) -> Self {
        let only_source = config.key_sources().next();
        let overrides = config.overrides.iter().enumerate().filter_map(|(index, entry)| {
            let source = fingerprint(entry.source.as_ref().or(only_source)?.label());
            let digest = match &entry.key {
                Some(key) => secret.digest(key.as_bytes()),
                None => Digest(u64::from_str_radix(entry.digest.as_ref()?, 16).ok()?),
            };
            Some((digest.client(source), index))
        });
        let plans = config.plans.iter().flat_map(|plans| plans.terms.0.iter().enumerate());
        Self {
            secret,
            since,
            rules: Rules::new(&config.rules),
            rule_keys: config
                .rules
                .iter()
                .map(|rule| (Source::list(&rule.key), fingerprint(&rule.name) as u32))
                .collect(),
            keys: Source::list(&config.client.key),
            plan_sources: config
                .plans
                .as_ref()
                .map(|plans| Source::list(&plans.from))
                .unwrap_or_default(),
            plans: plans.map(|(index, (name, _))| (name.as_bytes().to_vec(), index)).collect(),
            overrides: overrides.collect(),
            anonymous: fingerprint("anonymous"),
            preflight: fingerprint("preflight"),
            config,
        }
    }

    pub fn rule(&self, index: Option<usize>) -> Option<&Rule> {
        self.config.rules.get(index?)
    }

    pub fn rule_name(&self, index: Option<usize>) -> &str {
        self.rule(index).map_or(DEFAULT_RULE, |rule| &rule.name)
    }

    pub fn classify(&self, request: &Request) -> Class {
        let mut exempt_paths = self.config.exempt_paths.iter();
        if exempt_paths.any(|path| path.as_bytes() == request.path) {
            return Class { rule: None, trial: None, exempt: true };
        }
        let first = self.rules.find(request, true);
        let trial = first.filter(|_| self.rule(first).is_some_and(|rule| rule.shadow));
        let rule = if trial.is_some() { self.rules.find(request, false) } else { first };
        Class { rule, trial, exempt: self.rule(rule).is_some_and(|rule| rule.exempt) }
    }

    /// What a rule in shadow mode would add: only the limits that are its own.
    pub fn try_out<'a>(
        &'a self,
        request: &Request<'a>,
        index: usize,
        now: Seconds,
    ) -> Treatment<'a> {
        let mut treatment = self.treat(request, Some(index), now);
        if treatment.quota_rule.is_none() {
            treatment.quota.windows.clear();
        }
        if self.rule(Some(index)).is_some_and(|rule| rule.max_in_flight.is_none()) {
            treatment.quota.in_flight = None;
        }
        treatment
    }

    pub fn treat<'a>(
        &'a self,
        request: &Request<'a>,
        index: Option<usize>,
        now: Seconds,
    ) -> Treatment<'a> {
        let rule = self.rule(index);
        let (rule_sources, rule_scope) = index
            .and_then(|index| self.rule_keys.get(index))
            .map_or((&[][..], 0), |(keys, scope)| (keys, *scope));
        let sources = if rule_sources.is_empty() { &self.keys } else { rule_sources };
        let preflight = request.is_preflight();
        let found = if preflight { None } else { key::find(sources, request) };
        let claim_resolved =
            sources.iter().find(|source| source.reads_verified_claim()).filter(|_| !preflight);
        let claim_resolved = claim_resolved.map(|claim| {
            found.as_ref().is_some_and(|(source, _)| {
                sources.element_offset(source) <= sources.element_offset(claim)
            })
        });

        let client = &self.config.client;
        let mut barred = None;
        let (caller, terms) = match found {
            Some((source, values)) => {
                barred = (values.len() > MAX_VALUES).then_some(Reason::AmbiguousKey);
                let caller = self.caller(source, values);
                let terms = self.terms(request, &caller);
                (caller, Some(terms))
            }
            None if preflight => (Caller::nobody(self.preflight, "preflight"), None),
            None => {
                barred = (client.missing == Missing::Deny).then_some(Reason::MissingKey);
                let terms = (client.missing != Missing::Allow)
                    .then(|| client.anonymous.terms().over(client.terms()));
                (Caller::nobody(self.anonymous, "anonymous"), terms)
            }
        };

        let own = rule.map(Rule::terms).unwrap_or_default();
        let inherited = terms.unwrap_or_default();
        if !preflight && (own.burst == Some(0) || inherited.burst == Some(0)) {
            barred = barred.or(Some(Reason::Blocked));
        }
        let own_rates = own.rate.is_some() || own.windows.is_some();
        let own_buckets = own_rates || !rule_sources.is_empty();
        let quota = match terms {
            Some(_) => {
                let cap_scope = if own.max_in_flight.is_some() { rule_scope } else { 0 };
                Quota::buckets(
                    if own_rates { &own } else { &inherited },
                    if own_buckets { rule_scope } else { 0 },
                    self.since,
                )
                .with_in_flight(
                    own.max_in_flight.or(inherited.max_in_flight),
                    cap_scope,
                    now,
                )
            }
            None => Quota::default(),
        };
        Treatment {
            caller,
            barred,
            quota,
            quota_rule: index.filter(|_| own_buckets || own.burst == Some(0)),
            cost: rule.and_then(|rule| rule.cost).filter(|_| !preflight).map_or(1.0, f64::from),
            weight: own.weight.or(inherited.weight).unwrap_or(1.0),
            priority: own.priority.or(inherited.priority).unwrap_or_default(),
            claim_resolved,
        }
    }

    fn caller<'a>(&self, source: &'a Source, values: key::Values<'a>) -> Caller<'a> {
        let mut values = values.into_iter();
        let first = values.next().unwrap_or_default();
        let digest = self.secret.digest(&first);
        let aliases =
            values.map(|value| self.secret.digest(&value).client(source.fingerprint)).collect();
        Caller {
            id: digest.client(source.fingerprint),
            digest,
            source: &source.label,
            shown: source.shown.then_some(first),
            aliases,
        }
    }

    /// A request that names several clients or plans gets no one's privileges, but anyone's block.
    fn terms(&self, request: &Request, caller: &Caller) -> Terms<'_> {
        let config = &*self.config;
        let plan =
            key::find(&self.plan_sources, request).and_then(|(_, names)| match names.as_slice() {
                [name] => config.plans.as_ref()?.terms.0.get(*self.plans.get(name.trim_ascii())?),
                _ => None,
            });
        let terms = plan
            .map_or(config.client.terms(), |(_, plan)| plan.terms().over(config.client.terms()));
        let ids = std::iter::once(&caller.id).chain(&caller.aliases);
        let mut overrides = ids.filter_map(|id| config.overrides.get(*self.overrides.get(id)?));
        let applies = overrides.find(|entry| caller.aliases.is_empty() || entry.burst == Some(0));
        applies.map_or(terms, |entry| entry.terms().over(terms))
    }
}
