//! What is valid in a config, and probably not what was meant.

use super::explain::listed;
use super::find::Found;
use std::collections::BTreeSet;
use tidegate::config::{Config, KeySource, Limit, LimitKey, Match, Missing, Plan, Rule, Terms};
use tidegate::request::address::Translation;
use tidegate::request::key::Source;
use tidegate::request::rules::Rules;

/// A warning names this many plans or overrides.
const MOST_NAMED: usize = 3;

pub fn config(config: &Config, found: &Found) -> Vec<String> {
    let mut warnings = Vec::from_iter(general(config, found).map(String::from));
    let rules = Rules::new(&config.rules, Translation::default());
    let hidden = config.rules.iter().enumerate().filter_map(|(index, rule)| {
        let earlier = &config.rules[rules.hider(index)?].name;
        Some(format!("rule `{}` never applies, as `{earlier}` takes its requests first", rule.name))
    });
    let costly = config.rules.iter().filter_map(|rule| cost(rule, config));
    let costly = costly.chain(config.limits.iter().filter_map(|limit| limit_cost(limit, config)));
    let particular = hidden.chain(literal_paths(config)).chain(costly).chain(overrides(config));
    warnings.extend(listed(Vec::from_iter(particular).into_iter(), "warning"));
    warnings
}

fn general(config: &Config, found: &Found) -> impl Iterator<Item = &'static str> {
    let plugin = found.plugin.as_ref();
    let falls_back = |sources: &Vec<KeySource>| {
        let verified = |source: &KeySource| !source.can_be_invented() && source.address.is_none();
        sources.iter().skip_while(|source| !verified(source)).any(KeySource::can_be_invented)
    };
    let plan_sources = || config.plans.iter().flat_map(|plans| &plans.from);
    let warnings = [
        (
            config.exempt_paths.is_empty() && !config.rules.iter().any(|rule| rule.exempt),
            "nothing is exempt, so health checks can be rejected; set `exempt_paths`",
        ),
        (
            falls_back(&config.client.key),
            "`client.key` falls back from a verified key to one that a caller can invent",
        ),
        (
            config.rules.iter().any(|rule| falls_back(&rule.key)),
            "a rule's `key` falls back from a verified key to one that a caller can invent",
        ),
        (
            (config.limits.iter())
                .any(|limit| matches!(&limit.key, LimitKey::Sources(key) if falls_back(key))),
            "a limit's `key` falls back from a verified key to one that a caller can invent",
        ),
        (
            plan_sources().any(KeySource::can_be_invented),
            "a caller can choose its own plan, unless a filter in front sets `plans.from`",
        ),
        (
            plugin.is_some_and(|plugin| !plugin.fails_open),
            "the plugin does not fail open, so traffic stops if the module cannot load or run",
        ),
        (
            plugin.is_some_and(|plugin| plugin.runs_before_jwt)
                && config
                    .key_sources()
                    .chain(plan_sources())
                    .any(|source| Source::new(source).reads_verified_claim()),
            "phase AUTHN runs before tokens are verified, so `jwt_claim` finds nothing; use STATS",
        ),
        (
            plugin.is_some_and(|plugin| plugin.in_istio)
                && config.fleet.is_some()
                && config.name.is_none(),
            "`fleet` keeps quotas under the plugin's name, which Istio releases change; set `name`",
        ),
    ];
    warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning))
}

/// Templates written where paths are taken letter for letter.
fn literal_paths(config: &Config) -> impl Iterator<Item = String> {
    let rules = config.rules.iter().map(|rule| ("rule", &rule.name, &rule.matches));
    let limits = config.limits.iter().map(|limit| ("limit", &limit.name, &limit.matches));
    let prefixes = rules.chain(limits).flat_map(|(kind, name, matches)| {
        let field = format!("`path_prefix` of {kind} `{name}`");
        matches.path_prefix.0.iter().map(move |path| (field.clone(), path))
    });
    let exempt = config.exempt_paths.iter().map(|path| ("`exempt_paths`".into(), path));
    let is_template = |path: &str| path.contains(['{', '}']) || path.contains("/:");
    prefixes.chain(exempt).filter(move |(_, path)| is_template(path)).map(|(field, path)| {
        format!("{field} takes {path} letter for letter; a rule's `match.path` takes `{{name}}`")
    })
}

/// Names the buckets that the rule is charged to and that cannot hold its cost.
fn cost(rule: &Rule, config: &Config) -> Option<String> {
    let cost = f64::from(rule.cost.filter(|cost| *cost > 1)?);
    let too_small = |terms: Terms| {
        let terms = terms.over(config.client.terms());
        !terms.blocks() && terms.buckets().any(|(_, size)| size.0 < cost)
    };
    let mut names = Vec::new();
    if rule.rate.is_none() && rule.windows.is_none() {
        let client = &config.client;
        let anonymous = client.missing == Missing::Anonymous && client.anonymous != Plan::default();
        names.extend(too_small(Terms::default()).then(|| "`client`".into()));
        names.extend(
            (anonymous && too_small(client.anonymous.terms())).then(|| "`client.anonymous`".into()),
        );
        let plans = config.plans.iter().flat_map(|plans| &plans.terms.0);
        let plans = plans.filter(|(_, plan)| too_small(plan.terms()));
        names.extend(plans.map(|(name, _)| format!("plan `{name}`")).take(MOST_NAMED));
        let overrides = config
            .overrides
            .iter()
            .enumerate()
            .filter(|(_, entry)| entry.is_for(None) && too_small(entry.terms()));
        names.extend(overrides.map(|(index, _)| format!("`overrides[{index}]`")).take(MOST_NAMED));
    }
    let ceiling = config.bounds();
    names.extend((ceiling.burst_at(ceiling.start()).0 < cost).then(|| "`ceiling`".into()));
    (!names.is_empty()).then(|| too_costly("rule", &rule.name, cost, &names))
}

/// Names the terms of a limit that cannot hold its own cost, or that of a rule for its requests.
fn limit_cost(limit: &Limit, config: &Config) -> Option<String> {
    // An estimate is cut to the bucket, and the response settles the rest.
    if limit.metering().is_some_and(|metering| metering.from.is_some()) {
        return None;
    }
    let shares_requests = |rule: &&Rule| {
        let everything = Match::default();
        rule.matches == limit.matches || [&rule.matches, &limit.matches].contains(&&everything)
    };
    let of_rules = config.rules.iter().filter(shares_requests).filter_map(|rule| rule.cost).max();
    let cost = f64::from(limit.fixed_cost().or(of_rules)?);
    let too_small = |terms: Terms| {
        let terms = terms.over(limit.terms());
        !terms.blocks() && terms.buckets().any(|(_, size)| size.0 < cost)
    };
    let plans = limit.plans.0.iter().filter(|(_, plan)| too_small(plan.terms()));
    let overrides = (config.overrides.iter().enumerate())
        .filter(|(_, entry)| entry.is_for(Some(limit)) && too_small(entry.terms()));
    let mut names = Vec::from_iter(too_small(Terms::default()).then(|| "its own terms".into()));
    names.extend(plans.map(|(name, _)| format!("plan `{name}`")).take(MOST_NAMED));
    names.extend(overrides.map(|(index, _)| format!("`overrides[{index}]`")).take(MOST_NAMED));
    (!names.is_empty()).then(|| too_costly("limit", &limit.name, cost, &names))
}

fn too_costly(kind: &str, name: &str, cost: f64, buckets: &[String]) -> String {
    format!(
        "{kind} `{name}` has a cost of {cost}, above the burst of {}; there a request needs a full bucket and empties it",
        buckets.join(", ")
    )
}

/// Overrides whose key no request can have, such as a range wider than one client.
fn overrides(config: &Config) -> impl Iterator<Item = String> {
    let sources = Source::distinct(config);
    config.overrides.iter().enumerate().filter_map(move |(index, entry)| {
        let (key, label) = (entry.key()?, entry.source().map(KeySource::label));
        let limit = config.limits.iter().find(|limit| entry.is_for(Some(limit)));
        let of_limit = limit.map(|limit| Source::list(limit.sources(config)));
        let own = of_limit
            .as_ref()
            .unwrap_or(&sources)
            .iter()
            .filter(|own| label.iter().all(|label| *label == own.label));
        let unused = own.flat_map(|source| source.keys_named(key)).all(|key| key.text.is_empty());
        unused.then(|| {
            format!("`overrides[{index}].key` is not one client of its source, so it never applies")
        })
    })
}

/// Remembers the limiters of each filter chain.
#[derive(Default)]
pub struct Chains(BTreeSet<(String, String)>);

impl Chains {
    pub fn add(&mut self, config: &Config, found: &Found) -> Option<String> {
        let plugin = found.plugin.as_ref()?;
        let name = config.name.as_ref().unwrap_or(&plugin.name);
        let shown = if name.is_empty() { "default" } else { name };
        (!self.0.insert((plugin.chain.clone()?, shown.into()))).then(|| {
            format!(
                "an earlier filter in this chain is also named `{shown}`, so the two charge the same buckets; give each its own `name`"
            )
        })
    }
}
