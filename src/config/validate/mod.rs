//! Checks that types alone cannot make. Messages never repeat a key, which may be a secret.

mod matched;

use super::*;
use hashbrown::HashSet;

pub const MAX_RULES: usize = 1_000;
pub const MAX_OVERRIDES: usize = 50_000;
pub const MAX_WINDOWS: usize = 4;
pub const MAX_TABLE_CLIENTS: u32 = 2_000_000;
const MAX_PLANS: usize = 1_000;
const MAX_SOURCES: usize = 8;
const MAX_BURST: u64 = 1_000_000_000_000;

type Checked = Result<(), ConfigError>;

fn require(holds: bool, section: &str, field: &str, message: &str) -> Checked {
    if holds {
        return Ok(());
    }
    Err(ConfigError::new(format!("{section}.{field}").trim_matches('.'), message))
}

fn at_most(count: usize, limit: usize, section: &str, field: &str) -> Checked {
    require(count <= limit, section, field, &format!("has {count} entries; the limit is {limit}"))
}

fn within(value: Option<f64>, low: f64, high: f64, section: &str, field: &str) -> Checked {
    match value {
        Some(value) if !(low..=high).contains(&value) => {
            require(false, section, field, &format!("is {value}; allowed: {low} to {high}"))
        }
        _ => Ok(()),
    }
}

fn name(text: &str, section: &str) -> Checked {
    let plain = text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
    let valid = plain && (1..=64).contains(&text.len());
    require(valid, section, "name", "must be 1 to 64 letters, digits, `_` or `-`")
}

fn header_name(text: &str, section: &str, field: &str) -> Checked {
    let token = text.strip_prefix(':').unwrap_or(text);
    let legal = |b: u8| b.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&b);
    let valid = !token.is_empty() && token.bytes().all(legal);
    require(valid, section, field, "must be a header name, such as `x-client-id`")
}

fn paths(paths: &[String], section: &str, field: &str) -> Checked {
    let valid = paths.iter().all(|path| path.starts_with('/') && !path.contains(['?', '#']));
    require(valid, section, field, "each path starts with `/` and has no query")?;
    let starred = paths.iter().find(|path| path.contains('*'));
    starred.map_or(Ok(()), |path| {
        require(
            false,
            section,
            field,
            &format!("{path} holds a `*`, which only a rule's `match.path` takes"),
        )
    })
}

pub fn config(config: &Config) -> Checked {
    if config.role != Role::Filter {
        let bare = Config { role: config.role, ..Config::default() };
        return require(
            *config == bare,
            "role",
            "",
            "takes no other field; tuning goes in the filter's config",
        );
    }
    config.name.iter().try_for_each(|text| name(text, ""))?;
    at_most(config.exempt_paths.len(), MAX_RULES, "exempt_paths", "")?;
    paths(&config.exempt_paths, "exempt_paths", "")?;
    clients(config)?;
    overrides(config)?;
    matched::rules(config)?;
    matched::limits(config)?;
    config.ceiling.iter().try_for_each(|c| ceiling(c, config.fleet.is_some()))?;
    adapt(&config.adapt)?;
    if let Some(queue) = &config.queue {
        within(queue.max_length.map(f64::from), 1.0, 1000.0, "queue", "max_length")?;
        within(queue.max_wait.map(|it| it.seconds().0), 0.01, 60.0, "queue", "max_wait")?;
    }
    rejection(&config.response.quota, "response.quota")?;
    rejection(&config.response.capacity, "response.capacity")?;
    rejection(&config.response.missing_key, "response.missing_key")?;
    within(config.table.clients.map(f64::from), 1.0, MAX_TABLE_CLIENTS.into(), "table", "clients")?;
    config.fleet.iter().try_for_each(|fleet| {
        require(
            // A URL may hold a password, and the name is shown in logs.
            !fleet.cluster.is_empty() && !is_store_url(&fleet.cluster),
            "fleet",
            "cluster",
            "must name the Envoy cluster that reaches Redis, and is no URL",
        )?;
        within(fleet.replicas.map(f64::from), 1.0, 10_000.0, "fleet", "replicas")?;
        within(fleet.timeout.map(|it| it.seconds().0), 0.05, 5.0, "fleet", "timeout")
    })
}

fn is_store_url(text: &str) -> bool {
    ["redis://", "rediss://", "valkey://", "valkeys://"].iter().any(|it| text.starts_with(it))
}

const TEMPLATE: &str =
    "starts with `/` and has no query; `{name}` and `*` are whole segments, and `**` is the last";
const NEEDS_KEY: &str =
    r#"needs `client.key` to tell clients apart, such as [{"header": "x-client-id"}]"#;

fn clients(config: &Config) -> Checked {
    let client = &config.client;
    let keyed = !client.key.is_empty();
    sources(&client.key, "client.key")?;
    if let Some(field) = client.terms().quota_field() {
        require(keyed, "client", field, NEEDS_KEY)?;
    }
    require(keyed || client.missing != Missing::Deny, "client", "missing", NEEDS_KEY)?;
    terms(client.terms(), Terms::default(), "client")?;
    terms(client.anonymous.terms(), client.terms(), "client.anonymous")?;
    let used = client.missing == Missing::Anonymous || client.anonymous == Plan::default();
    require(used, "client", "anonymous", "has no effect unless `client.missing` is `anonymous`")?;

    let Some(Plans { from, terms }) = &config.plans else {
        return Ok(());
    };
    require(keyed || terms.0.is_empty() && !config.limits.is_empty(), "plans", "", NEEDS_KEY)?;
    require(!from.is_empty(), "plans", "from", "must list at least one source")?;
    sources(from, "plans.from")?;
    plans(terms, None, config, "plans.terms")
}

fn plans(plans: &Map<Plan>, limit: Option<&Limit>, config: &Config, at: &str) -> Checked {
    at_most(plans.0.len(), MAX_PLANS, at, "")?;
    let mut names = HashSet::new();
    plans.0.iter().try_for_each(|(name, plan)| {
        let at = format!("{at}.{name}");
        require(names.insert(name.as_str()), &at, "", "is listed twice")?;
        changed_terms(plan.terms(), limit, config, &at)
    })
}

/// Checks a plan's or an override's changes to the terms of a limit, or else of `client`.
fn changed_terms(own: Terms, limit: Option<&Limit>, config: &Config, at: &str) -> Checked {
    for (field, set) in [("weight", own.weight.is_some()), ("priority", own.priority.is_some())] {
        require(!set || limit.is_none(), at, field, "belongs to a client, not to a limit")?;
    }
    terms(own, limit.map_or(config.client.terms(), Limit::terms), at)
}

fn terms(own: Terms, inherited: Terms, at: &str) -> Checked {
    let has_rate = own.rate.or(inherited.rate).is_some();
    require(
        has_rate || own.burst.unwrap_or(0) == 0,
        at,
        "burst",
        "needs a `rate`, unless it is 0 to block",
    )?;
    within(own.burst.map(|burst| burst as f64), 0.0, MAX_BURST as f64, at, "burst")?;
    within(own.max_in_flight.map(f64::from), 1.0, 65_535.0, at, "max_in_flight")?;
    within(own.weight, 0.001, 1000.0, at, "weight")?;
    let windows = own.windows.unwrap_or_default();
    at_most(windows.len(), MAX_WINDOWS, at, "windows")?;
    let repeats = |w: &Rate| windows.iter().filter(|o| o.period == w.period).count();
    require(
        windows.iter().all(|w| repeats(w) == 1),
        at,
        "windows",
        "each window needs a different period",
    )
}

fn sources(list: &[KeySource], at: &str) -> Checked {
    at_most(list.len(), MAX_SOURCES, at, "")?;
    list.iter().enumerate().try_for_each(|(index, one)| source(one, &format!("{at}[{index}]")))
}

fn source(source: &KeySource, at: &str) -> Checked {
    let kinds = [
        source.header.is_some(),
        source.jwt_claim.is_some(),
        source.unverified_jwt_claim.is_some(),
        source.address.is_some(),
        source.peer_identity,
        source.query.is_some(),
        source.cookie.is_some(),
        source.path.is_some(),
        source.metadata.is_some(),
        source.filter_state.is_some(),
        !source.all.is_empty(),
    ];
    let message = "must have exactly one of `header`, `jwt_claim`, `unverified_jwt_claim`, \
                   `address`, `peer_identity`, `query`, `cookie`, `path`, `metadata`, \
                   `filter_state`, `all`";
    require(kinds.iter().filter(|set| **set).count() == 1, at, "", message)?;
    source.header.iter().try_for_each(|text| header_name(text, at, "header"))?;
    require(source.path.iter().all(|text| template(text.trim()).is_some()), at, "path", TEMPLATE)?;
    let has_field = source.metadata.iter().all(|path| path.0.len() > 1);
    require(has_field, at, "metadata", "must list a namespace and then a field")?;
    let named = |text: &String| !text.trim().is_empty() && !text.contains('\0');
    for (field, text) in [
        ("query", &source.query),
        ("cookie", &source.cookie),
        ("filter_state", &source.filter_state),
        ("metadata_key", &source.metadata_key),
    ] {
        require(text.iter().all(named), at, field, "must not be blank")?;
    }
    for (field, claim) in [
        ("jwt_claim", &source.jwt_claim),
        ("unverified_jwt_claim", &source.unverified_jwt_claim),
        ("metadata", &source.metadata),
    ] {
        let path = claim.as_ref().map_or(&[][..], |path| &path.0);
        require(path.iter().all(named), at, field, "must not be blank")?;
        at_most(path.len(), 8, at, field)?;
    }
    require(
        source.metadata_key.is_none() || source.jwt_claim.is_some(),
        at,
        "metadata_key",
        "only goes with `jwt_claim`",
    )?;
    if let Some(address) = &source.address {
        within(address.ipv4_prefix.map(f64::from), 1.0, 32.0, at, "address.ipv4_prefix")?;
        within(address.ipv6_prefix.map(f64::from), 1.0, 128.0, at, "address.ipv6_prefix")?;
        let mut prefixes = address.nat64_prefix.0.iter().map(|text| address_range(text));
        let valid = prefixes.all(|range| range.is_some_and(|range| range.prefix_len() == 96));
        require(valid, at, "address.nat64_prefix", "must be a range such as `2001:db8:46::/96`")?;
    }
    require(
        source.all.iter().all(|part| part.all.is_empty()),
        at,
        "all",
        "cannot hold another `all`",
    )?;
    sources(&source.all, &format!("{at}.all"))
}

fn overrides(config: &Config) -> Checked {
    at_most(config.overrides.len(), MAX_OVERRIDES, "overrides", "")?;
    let of_clients: HashSet<String> = config.client_sources().map(KeySource::label).collect();
    let mut seen = HashSet::with_capacity(config.overrides.len());
    config.overrides.iter().enumerate().try_for_each(|(index, entry)| {
        let at = format!("overrides[{index}]");
        let limit = config.limits.iter().find(|limit| entry.is_for(Some(limit)));
        let of_limit: Option<HashSet<String>> =
            limit.map(|limit| limit.sources(config).iter().map(KeySource::label).collect());
        let has_keys = of_limit.as_ref().is_some_and(|labels| !labels.is_empty());
        let message = "must name an entry of `limits` that has keys";
        require(entry.limit().is_none() || has_keys, &at, "limit", message)?;
        let labels = of_limit.as_ref().unwrap_or(&of_clients);
        require(!labels.is_empty(), &at, "", NEEDS_KEY)?;
        require(
            entry.key().is_some() != entry.digest().is_some(),
            &at,
            "",
            "must have exactly one of `key`, `digest`",
        )?;
        let hex = |text: &str| text.len() == 16 && text.bytes().all(|b| b.is_ascii_hexdigit());
        require(
            entry.digest().is_none_or(hex),
            &at,
            "digest",
            "must be the 16 hex digits that `tidegate digest` prints",
        )?;
        let label = entry.source().map(KeySource::label);
        match &label {
            Some(label) => require(
                labels.contains(label),
                &at,
                "source",
                "must be one of the config's key sources; for a limit's, set `limit`",
            )?,
            None => require(
                labels.len() == 1,
                &at,
                "source",
                "is required, as the config has several key sources",
            )?,
        }
        require(
            seen.insert((label, entry.key(), entry.digest(), entry.limit())),
            &at,
            "",
            "names the same client as an earlier override",
        )?;
        changed_terms(entry.terms(), limit, config, &at)
    })
}

fn ceiling(ceiling: &Ceiling, in_fleet: bool) -> Checked {
    require(ceiling.min() <= ceiling.max(), "ceiling", "min", "must not be above `max`")?;
    let start = ceiling.start();
    require(ceiling.bound(start) == start, "ceiling", "rate", "must be between `min` and `max`")?;
    within(ceiling.burst.map(|burst| burst as f64), 1.0, MAX_BURST as f64, "ceiling", "burst")?;
    let message = "is required with `fleet`: `fleet` divides one ceiling between the proxies, \
                   `replica` gives each its own";
    require(!in_fleet || ceiling.scope.is_some(), "ceiling", "scope", message)?;
    require(
        in_fleet || ceiling.scope != Some(Scope::Fleet),
        "ceiling",
        "scope",
        "`fleet` needs the `fleet` section",
    )
}

fn adapt(adapt: &Adapt) -> Checked {
    within(adapt.error_rate, 0.0, 1.0, "adapt", "error_rate")?;
    within(adapt.saturation, 0.01, 100.0, "adapt", "saturation")?;
    within(adapt.interval.map(|it| it.seconds().0), 0.1, 3600.0, "adapt", "interval")?;
    within(adapt.tighten, 0.01, 0.999, "adapt", "tighten")?;
    within(adapt.relax, 1.0, 10.0, "adapt", "relax")?;
    within(adapt.healthy_intervals.map(f64::from), 1.0, 1e6, "adapt", "healthy_intervals")?;
    let step_only = [
        ("interval", adapt.interval.is_some()),
        ("tighten", adapt.tighten.is_some()),
        ("relax", adapt.relax.is_some()),
        ("healthy_intervals", adapt.healthy_intervals.is_some()),
        ("min_samples", adapt.min_samples.is_some()),
    ];
    // `off` accepts them, so that pinning the ceiling in an incident is a one-word edit.
    step_only.iter().try_for_each(|(field, set)| {
        require(!set || adapt.policy != Policy::Auto, "adapt", field, r#"needs `"policy": "step"`"#)
    })?;
    let Some(stats) = &adapt.upstream_stats else {
        return Ok(());
    };
    let at = "adapt.upstream_stats";
    require(
        !stats.admin_cluster.is_empty(),
        at,
        "admin_cluster",
        "must name a cluster that reaches Envoy's admin port",
    )?;
    at_most(stats.clusters.len(), 1000, at, "clusters")?;
    within(stats.concurrency.map(f64::from), 1.0, 1e9, at, "concurrency")
}

fn rejection(rejection: &Rejection, at: &str) -> Checked {
    within(rejection.status.map(f64::from), 400.0, 599.0, at, "status")?;
    require(
        rejection.body.iter().all(|body| body.len() <= 65_536),
        at,
        "body",
        "must be at most 64 KiB",
    )?;
    at_most(rejection.headers.0.len(), 32, at, "headers")?;
    rejection.headers.0.iter().try_for_each(|(name, value)| {
        header_name(name, at, "headers")?;
        let field = format!("headers.{name}");
        let framing = ["content-length", "transfer-encoding", "connection"];
        let reserved =
            name.starts_with(':') || framing.iter().any(|f| name.eq_ignore_ascii_case(f));
        require(!reserved, at, &field, "is set by Envoy")?;
        let text = value.len() <= 4096 && !value.contains(char::is_control);
        require(text, at, &field, "must be at most 4 KiB, with no control characters")
    })
}
