//! The clients that a request names, and what their plans and overrides give them.

use crate::config::{Config, Limit, Plan, Terms};
use crate::request::digest::{ClientId, Digest, Secret, fingerprint};
use crate::request::key::{self, Key, Keys, MAX_VALUES, Source};
use crate::request::{Caller, Request};
use hashbrown::{HashMap, HashSet};
use std::sync::Arc;

/// The most pairs of a client and a plan that are followed up for one request.
const MAX_NAMED: usize = MAX_VALUES * MAX_VALUES;

/// One client that a request may come from, on one plan that it may be on.
pub struct Named<'a> {
    pub id: ClientId,
    /// Its override over its plan, without what it inherits from `client`.
    pub terms: Terms<'a>,
    /// False if only its block, weight and priority count, and its quota is left alone.
    pub charged: bool,
}

pub struct Identity<'a> {
    pub caller: Caller<'a>,
    pub source: &'a Source,
    /// The caller comes first.
    pub named: Vec<Named<'a>>,
    /// It has more keys than are followed up.
    pub ambiguous: bool,
    /// A key is a number that Envoy may have rounded.
    pub rounded: bool,
}

pub struct Clients {
    config: Arc<Config>,
    /// The entry of `limits` whose terms these are. `None` for the clients' own.
    limit: Option<usize>,
    secret: Secret,
    plan_sources: Vec<Source>,
    /// Indices into the config, by name or client and by whether that is a rounded number.
    plans: HashMap<(u64, bool), usize>,
    overrides: HashMap<(ClientId, bool), usize>,
    /// The fingerprints of the sources that have an override.
    overridden: HashSet<u64>,
    /// Whether any plan or override blocks.
    can_block: bool,
    /// The clients that an operator has blocked, and the fingerprints of their sources.
    blocked: HashSet<u64>,
    blocked_sources: HashSet<u64>,
}

impl Clients {
    pub fn new(config: Arc<Config>, limit: Option<usize>, secret: Secret) -> Self {
        let own_limit = limit.and_then(|index| config.limits.get(index));
        let sources = match own_limit {
            Some(limit) => Source::list(limit.sources(&config)),
            None => Source::distinct(&config),
        };
        let entries = config.overrides.iter().enumerate().filter(|it| it.1.is_for(own_limit));
        let mut overrides = HashMap::with_capacity(entries.clone().count());
        let mut overridden = HashSet::new();
        for (index, entry) in entries {
            let label = entry.source().map(|source| fingerprint(source.label()));
            for source in sources.iter().filter(|own| label.is_none_or(|it| it == own.fingerprint))
            {
                overridden.insert(source.fingerprint);
                let keys = entry.key().into_iter().flat_map(|text| source.keys_named(text));
                let keys = keys.map(|key| (secret.digest(&key.text), key.rounded));
                let digest =
                    entry.digest().into_iter().filter_map(|hex| u64::from_str_radix(hex, 16).ok());
                for (digest, rounded) in keys.chain(digest.map(|bits| (Digest(bits), false))) {
                    // Two spellings can name one client. The first counts, unless another blocks.
                    let known = overrides.entry((digest.client(source.fingerprint), rounded));
                    let known = known.or_insert(index);
                    if entry.terms().blocks() {
                        *known = index;
                    }
                }
            }
        }
        let listed = listed_plans(&config, own_limit);
        let asked = config.plans.as_ref().filter(|_| !listed.is_empty());
        let plan_sources = Source::list(asked.map_or(&[], |plans| &plans.from));
        let mut plans = HashMap::new();
        for (index, (name, _)) in listed.iter().enumerate() {
            for key in plan_sources.iter().flat_map(|source| source.keys_named(name)) {
                plans.entry((secret.digest(&key.text).0, key.rounded)).or_insert(index);
            }
        }
        let can_block = config.client_terms().any(|terms| terms.blocks());
        let (blocked, blocked_sources) = Default::default();
        Self {
            config,
            limit,
            secret,
            plan_sources,
            plans,
            overrides,
            overridden,
            can_block,
            blocked,
            blocked_sources,
        }
    }

    pub fn can_block(&self) -> bool {
        self.can_block || !self.blocked.is_empty()
    }

    pub fn block(&mut self, clients: &mut dyn Iterator<Item = (ClientId, u64)>) {
        (self.blocked, self.blocked_sources) = clients.unzip();
    }

    pub fn override_by_id(&self, id: ClientId) -> Option<Terms<'_>> {
        Some(self.config.overrides.get(look_up(&self.overrides, id, true)?)?.terms())
    }

    fn limit(&self) -> Option<&Limit> {
        self.config.limits.get(self.limit?)
    }

    /// `None` if none of `sources` has a value.
    pub fn identify<'a>(
        &'a self,
        sources: &'a [Source],
        request: &Request<'a>,
    ) -> Option<Identity<'a>> {
        let (source, keys, later) = key::find(sources, request)?;
        let (plans, too_many_plans) = self.plans(request);
        let digest = self.secret.digest(&keys.values.first()?.text);
        let (mut named, mut aliases) = (Vec::new(), Vec::new());
        for key in &keys.values {
            let digest = if named.is_empty() { digest } else { self.secret.digest(&key.text) };
            let id = digest.client(source.fingerprint);
            aliases.extend((!named.is_empty()).then_some(id));
            let own = self.override_of(source, id, key).unwrap_or_default();
            named.extend(plans.iter().map(|plan| Named {
                id,
                terms: own.over(*plan),
                charged: true,
            }));
        }

        // A server may believe a part of a value, or a source that is tried later. Either counts
        // only if an override holds it back, since it may well be something that clients share.
        let mut ambiguous = too_many_plans || keys.values.len() > MAX_VALUES;
        let has_overrides = |source: &&Source| {
            [&self.overridden, &self.blocked_sources]
                .iter()
                .any(|it| it.contains(&source.fingerprint))
        };
        if !keys.parts.is_empty() && has_overrides(&source) {
            ambiguous |= keys.has_more_parts;
            self.add_overridden(&mut named, source, &keys.parts, &plans, false);
        }
        for other in later.iter().filter(has_overrides) {
            let keys = other.keys(request);
            ambiguous |= keys.values.len() > MAX_VALUES || keys.has_more_parts;
            for keys in [keys.values, keys.parts] {
                self.add_overridden(&mut named, other, &keys, &plans, !source.can_be_invented);
            }
        }
        ambiguous |= named.len() > MAX_NAMED;

        let rounded = keys.all().any(|key| key.rounded);
        let caller = Caller {
            id: digest.client(source.fingerprint),
            digest,
            source: &source.label,
            shown: keys.values.into_iter().next().filter(|_| source.shown).map(|key| key.text),
            aliases,
        };
        Some(Identity { caller, source, named, ambiguous, rounded })
    }

    /// Adds those of `keys` that have an override.
    fn add_overridden<'a>(
        &'a self,
        named: &mut Vec<Named<'a>>,
        source: &Source,
        keys: &[Key],
        plans: &[Terms<'a>],
        only_blocks: bool,
    ) {
        let base = self.limit().map_or(self.config.client.terms(), Limit::terms);
        let callers = named.first().map_or(base, |caller| caller.terms.over(base));
        for key in keys {
            let id = self.secret.digest(&key.text).client(source.fingerprint);
            if let Some(own) = self.override_of(source, id, key)
                && (own.blocks() || !only_blocks)
                && named.len() <= MAX_NAMED
                && named.iter().all(|known| known.id != id)
            {
                named.extend(plans.iter().map(|plan| own.over(*plan)).map(|terms| Named {
                    id,
                    terms,
                    charged: is_tighter(terms.over(base), callers),
                }));
            }
        }
    }

    fn override_of(&self, source: &Source, id: ClientId, key: &Key) -> Option<Terms<'_>> {
        // Where an operator's word may be a key or a digest, only its own digest is sent. That is
        // listed inverted too, to block the client whose digest the word is.
        let veiled =
            || !self.secret.veil(Digest(id ^ source.fingerprint)).client(source.fingerprint);
        if !self.blocked.is_empty() && [id, veiled()].iter().any(|id| self.blocked.contains(id)) {
            return Some(Terms { burst: Some(0), ..Terms::default() });
        }
        let as_sent = || Some(self.secret.digest(key.as_sent?).client(source.fingerprint));
        let index = look_up(&self.overrides, id, key.rounded)
            .or_else(|| look_up(&self.overrides, as_sent()?, false))?;
        Some(self.config.overrides.get(index)?.terms())
    }

    /// The terms of each plan that the request may be on. Never empty. True if there are too many.
    pub fn plans(&self, request: &Request) -> (Vec<Terms<'_>>, bool) {
        let Some((source, keys, later)) = key::find(&self.plan_sources, request) else {
            return (vec![Terms::default()], false);
        };
        let terms = |index: Option<usize>| {
            let plan = index.and_then(|index| listed_plans(&self.config, self.limit()).get(index));
            plan.map(|(_, plan)| plan.terms()).unwrap_or_default()
        };
        let mut plans = self.plans_in(&keys);
        let mut too_many = plans.len() > MAX_VALUES;
        // A name that the caller made up does not hide its real plan, and no name hides a block.
        for other in later.iter().filter(|_| source.can_be_invented) {
            let none_known = plans.iter().all(Option::is_none);
            let theirs = self.plans_in(&other.keys(request));
            too_many |= theirs.len() > MAX_VALUES;
            plans.extend(theirs.into_iter().filter(|plan| none_known || terms(*plan).blocks()));
        }
        too_many |= plans.len() > MAX_NAMED;
        (plans.into_iter().take(MAX_NAMED).map(terms).collect(), too_many)
    }

    /// A list names one plan, the first in the config. Repeats name one each.
    fn plans_in(&self, keys: &Keys) -> Vec<Option<usize>> {
        let plan = |key: &Key| look_up(&self.plans, self.secret.digest(&key.text).0, key.rounded);
        if keys.is_list {
            return vec![keys.all().filter_map(plan).min()];
        }
        let mut plans = Vec::from_iter(keys.values.iter().map(plan));
        for part in keys.parts.iter().filter_map(plan).map(Some) {
            plans.extend((!plans.contains(&part)).then_some(part));
        }
        plans
    }
}

fn listed_plans<'a>(config: &'a Config, limit: Option<&'a Limit>) -> &'a [(String, Plan)] {
    let plans = limit.map(|limit| &limit.plans).or(config.plans.as_ref().map(|plans| &plans.terms));
    plans.map_or(&[], |plans| &plans.0)
}

fn look_up(indices: &HashMap<(u64, bool), usize>, id: u64, rounded: bool) -> Option<usize> {
    let exact = || indices.get(&(id, false)).filter(|_| rounded);
    indices.get(&(id, rounded)).or_else(exact).copied()
}

/// Whether the quota in `terms` can refuse a request that the one in `other` admits.
fn is_tighter(terms: Terms, other: Terms) -> bool {
    let cap = |terms: Terms| terms.max_in_flight.map_or(u32::MAX, u32::from);
    cap(terms) < cap(other)
        || terms.buckets().any(|(rate, size)| {
            !other.buckets().any(|own| own.0.per_second() <= rate.per_second() && own.1 <= size)
        })
}
