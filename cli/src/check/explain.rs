//! Says in plain words what a config will do.

use crate::words::{count, duration, number, percent, rate};
use tidegate::config::*;

/// More rules or plans than this are counted, not listed.
const MOST_LISTED: usize = 20;
const IN_SHADOW: &str = "in shadow mode, so this is counted and not enforced";

pub fn config(config: &Config) -> Vec<String> {
    match config.role {
        Role::Controller => {
            vec!["Moves the ceiling of every limiter that shares its vm_id.".into()]
        }
        Role::Status => vec![
            "Answers every request with the status view. Keep its listener on loopback.".into(),
        ],
        Role::Filter => {
            let shadow = "Shadow mode: every decision below is counted, but nothing is rejected.";
            let mut lines = Vec::from_iter(config.shadow.then(|| shadow.into()));
            lines.extend(clients(config));
            lines.extend(listed(config.rules.iter().map(|r| rule(r, config)), "rule"));
            lines.extend(listed(config.limits.iter().map(|l| limit(l, config)), "limit"));
            lines.extend(capacity(config));
            lines.extend(replies_and_reach(config));
            lines
        }
    }
}

pub fn listed(lines: impl ExactSizeIterator<Item = String>, noun: &str) -> Vec<String> {
    let more = lines.len().saturating_sub(MOST_LISTED);
    let more = (more > 0).then(|| format!("And {}.", count(more, &format!("more {noun}"))));
    lines.take(MOST_LISTED).chain(more).collect()
}

fn clients(config: &Config) -> Vec<String> {
    let client = &config.client;
    let base = client.terms();
    let anonymous = terms(client.anonymous.terms().over(base));
    let overrides = overrides(config, None).map(|what| format!("Overrides {what}."));
    if client.key.is_empty() {
        let keyed = config.client_sources().next().is_some();
        let whose = if keyed { "Outside the rules that have a key, clients" } else { "Clients" };
        let all = format!("{whose} are not told apart: all are `anonymous`, with {anonymous}.");
        return [all].into_iter().chain(overrides).collect();
    }
    let mut lines = vec![
        format!("A client is named by {}.", sources(&client.key)),
        format!("Each client gets {}.", terms(base)),
        match client.missing {
            Missing::Anonymous => {
                format!("Requests with no key count as one client, with {anonymous}.")
            }
            Missing::Deny => format!(
                "Requests with no key are rejected with {}.",
                status(&config.response.missing_key)
            ),
            Missing::Allow => "Requests with no key are unlimited, but for the ceiling.".into(),
        },
    ];
    if let Some(plans) = &config.plans {
        lines.push(format!("A client's plan is named by {}.", sources(&plans.from)));
        let plan = |(name, plan): &(String, Plan)| {
            format!("Plan `{name}` gets {}.", terms(plan.terms().over(base)))
        };
        match plans_are_keys(config) {
            true => {
                lines.push(format!("Terms are given for {}.", count(plans.terms.0.len(), "plan")))
            }
            false => lines.extend(listed(plans.terms.0.iter().map(plan), "plan")),
        }
    }
    lines.extend(overrides);
    lines
}

/// Whether the plans' names are keys, which must not be shown.
fn plans_are_keys(config: &Config) -> bool {
    let mut from = config.plans.iter().flat_map(|plans| &plans.from);
    from.any(|from| !from.shown() && config.key_sources().any(|key| key.label() == from.label()))
}

fn overrides(config: &Config, limit: Option<&Limit>) -> Option<String> {
    let own = Vec::from_iter(config.overrides.iter().filter(|entry| entry.is_for(limit)));
    let blocked = own.iter().filter(|entry| entry.terms().blocks()).count();
    let blocked =
        if blocked > 0 { format!(", and block {blocked} of them") } else { String::new() };
    (!own.is_empty())
        .then(|| format!("change the terms of {}{blocked}", count(own.len(), "client")))
}

fn limit(limit: &Limit, config: &Config) -> String {
    let allowance = |own: Terms| match (quota(own), own.max_in_flight) {
        (None, Some(_)) => extras(own).collect(),
        _ => terms(own),
    };
    let base = allowance(limit.terms());
    let mut effects = vec![match &limit.key {
        LimitKey::Client => format!("each client gets {base}"),
        LimitKey::Everyone => format!("everyone together gets {base}"),
        LimitKey::Sources(key) => format!("each client named by {} gets {base}", sources(key)),
    }];
    let plans = &limit.plans.0;
    if plans.len() > MOST_LISTED || !plans.is_empty() && plans_are_keys(config) {
        effects.push(format!("terms are given for {}", count(plans.len(), "plan")));
    } else {
        effects.extend(plans.iter().map(|(name, plan)| {
            format!("plan `{name}` gets {}", allowance(plan.terms().over(limit.terms())))
        }));
    }
    effects.extend(overrides(config, Some(limit)).map(|what| format!("overrides {what}")));
    if !limit.sources(config).is_empty() {
        effects.push(match config.client.missing {
            Missing::Anonymous => "requests with no key count as one client".into(),
            Missing::Deny => "requests with no key are rejected".into(),
            Missing::Allow => "requests with no key pass".into(),
        });
    }
    effects.extend(limit.fixed_cost().map(|cost| format!("a request counts as {cost}")));
    effects.extend(limit.metering().into_iter().flat_map(metering));
    effects.extend(limit.shadow.then(|| IN_SHADOW.into()));
    let (name, conditions) = (&limit.name, conditions(&limit.matches));
    format!("Limit `{name}` ({conditions}), on top of other quotas: {}.", effects.join("; "))
}

fn metering(cost: &Metering) -> impl Iterator<Item = String> {
    let from = cost.from.as_ref().map(|from| match from {
        CostSource::LlmUsage => "the tokens that the language model reports".into(),
        CostSource::ResponseBytes => "the bytes of its response's body".into(),
        CostSource::Place(CostPlace { header: Some(name), .. }) => {
            format!("the number in the response header or trailer `{}`", name.to_ascii_lowercase())
        }
        CostSource::Place(CostPlace { json_pointer, .. }) => {
            format!(
                "the number at `{}` in the response",
                json_pointer.as_deref().unwrap_or("").trim()
            )
        }
    });
    let estimate = cost.estimate.map(|estimate| estimate.to_string());
    let reserves = match (&from, estimate) {
        (Some(_), estimate) => format!(
            "until then it reserves {}, or its client's usual cost once that is learned",
            estimate.unwrap_or("1% of the smallest bucket".into())
        ),
        (None, Some(estimate)) => format!("until its response it reserves {estimate}"),
        (None, None) => "until its response every request counts".into(),
    };
    let statuses = cost.only_status.as_ref().map(|statuses| {
        let statuses = Vec::from_iter(statuses.iter().map(u16::to_string));
        format!("a request counts only if its response is {}", statuses.join(" or "))
    });
    let parts = [
        statuses,
        from.map(|from| format!("a request is charged {from}")),
        Some(reserves),
        cost.max.map(|max| format!("no response is charged more than {max}")),
    ];
    parts.into_iter().flatten()
}

fn sources(sources: &[KeySource]) -> String {
    Vec::from_iter(sources.iter().map(source)).join(", or else ")
}

fn source(key: &KeySource) -> String {
    if let Some(name) = &key.header {
        format!("the header `{}`", name.to_ascii_lowercase())
    } else if let Some(claim) = &key.jwt_claim {
        format!("the verified JWT claim `{}`", claim.0.join(" > "))
    } else if let Some(claim) = &key.unverified_jwt_claim {
        format!("the JWT claim `{}` (unverified: callers can forge it)", claim.0.join(" > "))
    } else if let Some(name) = &key.query {
        format!("the query parameter `{name}`")
    } else if let Some(name) = &key.cookie {
        format!("the cookie `{name}`")
    } else if let Some(template) = &key.path {
        let part = if template.contains('{') { "named segments" } else { "whole" };
        format!("the {part} of a path like {template}")
    } else if let Some(path) = &key.metadata {
        format!("the metadata `{}`", path.0.join(" > "))
    } else if let Some(name) = &key.filter_state {
        format!("the filter state `{name}`")
    } else if let Some(address) = &key.address {
        let (v4, v6) = (address.ipv4_prefix.unwrap_or(32), address.ipv6_prefix.unwrap_or(64));
        format!("its address (IPv4 /{v4}, IPv6 /{v6})")
    } else if key.peer_identity {
        "its mTLS identity".into()
    } else {
        Vec::from_iter(key.all.iter().map(source)).join(" together with ")
    }
}

fn terms(terms: Terms) -> String {
    let mut parts = vec![quota(terms).unwrap_or("unlimited requests".into())];
    parts.extend(extras(terms));
    parts.join(", ")
}

fn quota(terms: Terms) -> Option<String> {
    if terms.blocks() {
        return Some("nothing (blocked)".into());
    }
    let parts =
        terms.buckets().zip(terms.periods()).map(|((sustained, burst), periods)| match periods {
            Some(periods) => format!("at most {} (counted {})", rate(sustained), counted(periods)),
            None => format!("{} in bursts of up to {}", rate(sustained), burst.0),
        });
    let parts = Vec::from_iter(parts);
    (!parts.is_empty()).then(|| parts.join(" and "))
}

fn counted(periods: Period) -> &'static str {
    match periods {
        Period::Months(_) => "by the calendar, in UTC",
        Period::Seconds(86_400) => "from midnight UTC",
        Period::Seconds(604_800) => "from Monday, in UTC",
        Period::Seconds(_) => "in fixed periods",
    }
}

fn extras(terms: Terms) -> impl Iterator<Item = String> {
    let extras = [
        terms.max_in_flight.map(|most| format!("at most {most} in flight")),
        terms.weight.map(|weight| format!("weight {weight}")),
        terms.priority.map(|priority| format!("{priority:?} priority").to_lowercase()),
    ];
    extras.into_iter().flatten()
}

fn rule(rule: &Rule, config: &Config) -> String {
    let keyed = !rule.key.is_empty();
    let own_rates = rule.rate.is_some() || rule.windows.is_some();
    let quota = match quota(rule.terms()) {
        _ if rule.terms().blocks() => Some("every request is rejected".into()),
        Some(own) => Some(format!("each client gets {own}, apart from its other requests")),
        None if own_rates => Some("each client gets unlimited requests".into()),
        None if keyed => Some(match quota(config.client.terms()) {
            Some(usual) => format!("each client gets {usual}, apart from its other requests"),
            None => "each client gets unlimited requests".into(),
        }),
        None => None,
    };
    let effects = [
        rule.exempt.then(|| "never rejected".into()),
        keyed.then(|| format!("a client is named by {}", sources(&rule.key))),
        quota,
        rule.cost.map(|cost| format!("a request counts as {cost}")),
        rule.shadow.then(|| IN_SHADOW.into()),
    ];
    let mut effects = Vec::from_iter(effects.into_iter().flatten().chain(extras(rule.terms())));
    if effects.is_empty() {
        effects.push("the client's usual terms".into());
    }
    format!("Rule `{}` ({}): {}.", rule.name, conditions(&rule.matches), effects.join("; "))
}

fn conditions(matches: &Match) -> String {
    let lists = [
        ("route", &matches.route),
        ("host", &matches.host),
        ("method", &matches.method),
        ("path", &matches.path),
        ("path starts with", &matches.path_prefix),
        ("from", &matches.address),
    ];
    let mut parts: Vec<_> = (lists.iter())
        .filter(|(_, list)| !list.0.is_empty())
        .map(|(name, list)| format!("{name} {}", list.0.join(" or ")))
        .collect();
    // The value may be a secret.
    parts.extend((matches.header.iter()).map(|header| {
        let value = if header.value.0.is_empty() { "" } else { " with a listed value" };
        format!("header `{}`{value}", header.name.to_ascii_lowercase())
    }));
    if parts.is_empty() { "every request".into() } else { parts.join(", ") }
}

fn capacity(config: &Config) -> Vec<String> {
    let (ceiling, adapt) = (config.ceiling.clone().unwrap_or_default(), &config.adapt);
    let whose = match ceiling.per {
        Per::Cluster => "Each upstream cluster",
        Per::Limiter => "All traffic together",
    };
    let start = (ceiling.rate.or(ceiling.max)).map(|start| {
        format!(
            "{} in bursts of up to {}",
            rate(start),
            number(ceiling.burst_at(start.per_second()).0)
        )
    });
    let floor = number(ceiling.min().0);
    let range = match ceiling.max {
        Some(max) => format!("stays between {floor}/s and {}", rate(max)),
        None => format!("stays at or above {floor}/s"),
    };
    let mut lines = vec![match (start, adapt.policy) {
        (Some(start), Policy::Off) => format!("{whose} has a fixed ceiling of {start}."),
        (None, Policy::Off) => "There is no ceiling.".into(),
        (Some(start), _) => format!("{whose} has a ceiling that starts at {start}, and {range}."),
        (None, _) => {
            format!("{whose} has no ceiling until the upstream struggles; then it {range}.")
        }
    }];
    if adapt.policy != Policy::Off {
        lines.push(adaptation(adapt));
    }
    lines.extend(config.queue.iter().map(|queue| {
        let (length, wait) = (count(queue.max_length(), "request"), duration(queue.max_wait().0));
        format!("Up to {length} may wait up to {wait} for room under the ceiling.")
    }));
    lines
}

fn adaptation(adapt: &Adapt) -> String {
    let mut signs = vec![
        if adapt.latency_p95.is_none() && adapt.policy == Policy::Auto {
            "latency well above normal".into()
        } else {
            format!("p95 above {}", duration(adapt.slow_after().0))
        },
        format!("errors above {}", percent(adapt.error_rate())),
    ];
    signs.extend(adapt.upstream_stats.iter().map(|stats| {
        let (limit, admin) = (percent(adapt.saturation()), &stats.admin_cluster);
        format!("saturation above {limit} (read through the cluster `{admin}`)")
    }));
    let how = match adapt.policy {
        Policy::Step => format!("takes a step every {}", duration(adapt.interval().0)),
        _ => "follows what the upstream can deliver".into(),
    };
    format!("The ceiling {how}. Trouble is {}.", signs.join(", or "))
}

fn status(rejection: &Rejection) -> u16 {
    rejection.status.unwrap_or(429)
}

fn replies_and_reach(config: &Config) -> Vec<String> {
    let (quota, capacity) = (status(&config.response.quota), status(&config.response.capacity));
    let mut lines =
        vec![format!("A request over quota gets {quota}; one over the ceiling gets {capacity}.")];
    if !config.exempt_paths.is_empty() {
        lines.push(format!("Never rejected: {}.", config.exempt_paths.join(", ")));
    }
    let scope = config.ceiling.as_ref().and_then(|ceiling| ceiling.scope);
    lines.push(match (&config.fleet, scope) {
        (None, _) => {
            "Limits are per replica: without `fleet`, 3 proxies admit 3 times as much.".into()
        }
        (Some(fleet), Some(Scope::Fleet)) => format!(
            "Proxies share the quotas and the ceiling through the cluster `{}`.",
            fleet.cluster
        ),
        (Some(fleet), _) => format!(
            "Proxies share the quotas through the cluster `{}`; the ceiling is per replica.",
            fleet.cluster
        ),
    });
    lines
}
