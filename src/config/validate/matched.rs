//! Checks of what applies only to the requests that it matches: rules and limits.

use super::*;

const MAX_LIMITS: usize = 100;

pub fn rules(config: &Config) -> Checked {
    at_most(config.rules.len(), MAX_RULES, "rules", "")?;
    let mut names = HashSet::new();
    names.insert("default");
    config.rules.iter().enumerate().try_for_each(|(index, rule)| {
        let at = format!("rules[{index}]");
        name(&rule.name, &at)?;
        require(
            names.insert(rule.name.as_str()),
            &at,
            "name",
            "must differ from `default` and from every other rule's",
        )?;
        let matches = &rule.matches;
        conditions(matches, &at)?;
        if rule.exempt {
            let bare = Rule {
                name: rule.name.clone(),
                matches: matches.clone(),
                exempt: true,
                ..Rule::default()
            };
            return require(
                *rule == bare,
                &at,
                "exempt",
                "takes only `name` and `match` beside it",
            );
        }
        sources(&rule.key, &format!("{at}.key"))?;
        let keyed = !rule.key.is_empty() || !config.client.key.is_empty();
        if let Some(field) = rule.terms().quota_field().filter(|_| rule.burst != Some(0)) {
            require(keyed, &at, field, NEEDS_KEY)?;
        }
        let own_quota = rule.terms().quota_field().is_some();
        let inherited = if own_quota { Terms::default() } else { config.client.terms() };
        terms(rule.terms(), inherited, &at)?;
        affordable(rule.cost, rule.terms().over(inherited), &at, "cost")
    })
}

pub fn limits(config: &Config) -> Checked {
    at_most(config.limits.len(), MAX_LIMITS, "limits", "")?;
    let mut names: HashSet<&str> = config.rules.iter().map(|rule| rule.name.as_str()).collect();
    names.insert("default");
    config.limits.iter().enumerate().try_for_each(|(index, limit)| {
        let at = format!("limits[{index}]");
        name(&limit.name, &at)?;
        let message = "must differ from `default` and from every other limit's and rule's";
        require(names.insert(limit.name.as_str()), &at, "name", message)?;
        conditions(&limit.matches, &at)?;
        sources(limit.sources(config), &format!("{at}.key"))?;
        let keyed = limit.key != LimitKey::Client || !config.client.key.is_empty();
        let message = r#"is required without `client.key`: a list of sources, or "everyone""#;
        require(keyed, &at, "key", message)?;
        terms(limit.terms(), Terms::default(), &at)?;
        let by_plan = !limit.plans.0.is_empty();
        require(!by_plan || config.plans.is_some(), &at, "plans", "needs `plans.from`")?;
        plans(&limit.plans, Some(limit), config, &format!("{at}.plans"))?;
        let has_quota = limit.all_terms(config).any(|terms| terms.quota_field().is_some());
        require(has_quota, &at, "", "needs `rate`, `windows` or `max_in_flight`")?;
        affordable(limit.fixed_cost(), limit.terms(), &at, "cost")?;
        limit.metering().map_or(Ok(()), |cost| metering(cost, limit, config, &at))
    })
}

fn metering(cost: &Metering, limit: &Limit, config: &Config, at: &str) -> Checked {
    let has_buckets = limit.all_terms(config).any(|terms| terms.buckets().next().is_some());
    require(has_buckets, at, "cost", "needs a `rate` or `windows` to be charged to")?;
    let told = cost.from.is_some() || cost.only_status.is_some();
    require(told, at, "cost", "needs `from` or `only_status`")?;
    let at = &format!("{at}.cost");
    if let Some(statuses) = &cost.only_status {
        let valid = !statuses.is_empty() && statuses.iter().all(|it| (100..600).contains(it));
        require(valid, at, "only_status", "must list statuses from 100 to 599")?;
    }
    if let Some(CostSource::Place(CostPlace { header, json_pointer })) = &cost.from {
        let message = "must have exactly one of `header`, `json_pointer`";
        require(header.is_some() != json_pointer.is_some(), at, "from", message)?;
        header.iter().try_for_each(|text| header_name(text, at, "from.header"))?;
        let valid = json_pointer.iter().all(|text| pointer(text).is_some());
        let message = "must be like `/usage/units`: at most 16 names of at most 100 bytes";
        require(valid, at, "from.json_pointer", message)?;
    }
    within(cost.max.map(|max| max as f64), 1.0, MAX_BURST as f64, at, "max")?;
    let above = cost.estimate.zip(cost.max).is_some_and(|(it, max)| u64::from(it) > max);
    require(!above, at, "estimate", "must not be above `max`")?;
    affordable(cost.estimate, limit.terms(), at, "estimate")
}

fn affordable(cost: Option<u32>, quota: Terms, at: &str, field: &str) -> Checked {
    let bursts = quota.buckets().map(|(_, burst)| burst.0);
    // A response's bytes can be far more than any fixed cost.
    let largest = if field == "cost" { 1e6 } else { u32::MAX.into() };
    let most = bursts.filter(|burst| *burst > 0.0).fold(largest, f64::min);
    let message = format!("must be from 0 to {most}, the smallest burst it is charged to");
    require(cost.is_none_or(|cost| f64::from(cost) <= most), at, field, &message)
}

fn conditions(matches: &Match, at: &str) -> Checked {
    paths(&matches.path_prefix.0, at, "match.path_prefix")?;
    require(
        matches.path.0.iter().all(|text| template(text).is_some()),
        at,
        "match.path",
        TEMPLATE,
    )?;
    matches
        .header
        .iter()
        .try_for_each(|header| header_name(&header.name, at, "match.header.name"))?;
    let is_method = |text: &String| {
        !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
    };
    require(
        matches.method.0.iter().all(is_method),
        at,
        "match.method",
        "must be a method such as `GET`, or a list of them",
    )?;
    let ranges = matches.address.0.iter().all(|text| address_range(text).is_some());
    require(ranges, at, "match.address", "must be an address or a range such as `10.0.0.0/8`")?;
    let hosts = matches.host.0.iter().all(|host| {
        let host = host.strip_prefix("*.").unwrap_or(host);
        !host.is_empty()
            && !host.contains(['*', '/', ',', ' '])
            && (host.ends_with(']') || !host.contains(':'))
    });
    require(hosts, at, "match.host", "must be a host with no port, or `*.` and a domain")
}
