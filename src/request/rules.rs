//! Finding the first rule that a request matches.

use super::{Request, path, split_once};
use crate::config::{Rule, address_range};
use ipnet::IpNet;

struct Matcher {
    exempt: bool,
    shadow: bool,
    prefixes: Vec<Vec<u8>>,
    methods: Vec<String>,
    hosts: Vec<String>,
    header: Option<(String, Vec<String>)>,
    routes: Vec<String>,
    ranges: Vec<IpNet>,
}

pub struct Rules(Vec<Matcher>);

/// An empty condition holds for every request.
fn any<T>(condition: &[T], holds: impl FnMut(&T) -> bool) -> bool {
    condition.is_empty() || condition.iter().any(holds)
}

impl Rules {
    pub fn new(rules: &[Rule]) -> Self {
        Self(rules.iter().map(Matcher::new).collect())
    }

    /// The index of the first rule that matches.
    pub fn find(&self, request: &Request, in_shadow_too: bool) -> Option<usize> {
        if self.0.is_empty() {
            return None;
        }
        let normal = path::normalise(request.path);
        let spelt_plainly = *normal == *request.path;
        let host = host_name(request.headers.get(":authority").unwrap_or_default());
        let lower = normal.to_ascii_lowercase();
        // Envoy routes on the raw path unless told to normalise it, so either spelling counts.
        let raw = if spelt_plainly { Vec::new() } else { request.path.to_ascii_lowercase() };
        self.0.iter().position(|rule| {
            let on_path = any(&rule.prefixes, |prefix| match rule.exempt {
                true => spelt_plainly && request.path.starts_with(prefix),
                false => lower.starts_with(prefix) || raw.starts_with(prefix),
            });
            on_path && (in_shadow_too || !rule.shadow) && rule.matches(request, &host)
        })
    }
}

impl Matcher {
    fn new(rule: &Rule) -> Self {
        let conditions = &rule.matches;
        let prefix = |text: &String| match rule.exempt {
            true => text.as_bytes().to_vec(),
            false => path::normalise(text.as_bytes()).to_ascii_lowercase(),
        };
        Self {
            exempt: rule.exempt,
            shadow: rule.shadow,
            prefixes: conditions.path_prefix.0.iter().map(prefix).collect(),
            methods: conditions.method.0.clone(),
            hosts: conditions
                .host
                .0
                .iter()
                .map(|host| host.trim_end_matches('.').to_ascii_lowercase())
                .collect(),
            header: conditions
                .header
                .as_ref()
                .map(|h| (h.name.to_ascii_lowercase(), h.value.0.clone())),
            routes: conditions.route.0.clone(),
            ranges: conditions.address.0.iter().filter_map(|text| address_range(text)).collect(),
        }
    }

    fn matches(&self, request: &Request, host: &[u8]) -> bool {
        any(&self.methods, |method| request.method().eq_ignore_ascii_case(method.as_bytes()))
            && any(&self.hosts, |pattern| match pattern.strip_prefix('*') {
                Some(domain) => host.ends_with(domain.as_bytes()),
                None => host == pattern.as_bytes(),
            })
            && self.header.as_ref().is_none_or(|(name, values)| {
                request.headers.all(name).any(|sent| any(values, |value| sent == value.as_bytes()))
            })
            && any(&self.routes, |route| request.route() == route.as_bytes())
            && any(&self.ranges, |range| request.address().is_some_and(|ip| range.contains(&ip)))
    }
}

/// The authority in lower case, without its port or a final dot.
fn host_name(authority: &[u8]) -> Vec<u8> {
    let host = match authority.starts_with(b"[") {
        true => authority.split_inclusive(|byte| *byte == b']').next().unwrap_or_default(),
        false => split_once(authority, b':').0,
    };
    host.strip_suffix(b".").unwrap_or(host).to_ascii_lowercase()
}
