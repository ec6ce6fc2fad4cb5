//! Finding the rules that a request may fall under.
//!
//! The first rule that matches applies. But a server may read a path in several ways, and believe
//! any value of a repeated header, so a request falls under the first match of every such reading.

use super::address::Translation;
use super::path::{self, Holds, Template};
use super::{Request, host_name};
use crate::config::{Limit, List, Match, Rule, address_range, envoy_header};
use ipnet::IpNet;

/// A header with more items than this may hold any value. Every rule would search them all.
const MAX_ITEMS: usize = 64;

/// The indices of rules. `None` stands for a reading that no rule matches.
pub type Found = Vec<Option<usize>>;

struct Matcher {
    exempt: bool,
    shadow: bool,
    /// It has no condition but on the path, as most have.
    by_path_alone: bool,
    templates: Vec<Template>,
    prefixes: Vec<Vec<u8>>,
    methods: Vec<String>,
    hosts: Vec<String>,
    header: Option<(String, Vec<String>)>,
    routes: Vec<String>,
    ranges: Vec<IpNet>,
}

pub struct Rules {
    matchers: Vec<Matcher>,
    reads_paths: bool,
    translation: Translation,
}

/// An empty condition holds for every request.
fn any<T, H: Into<Holds>>(condition: &[T], holds: impl Fn(&T) -> H) -> Holds {
    condition.iter().map(|value| holds(value).into()).max().unwrap_or(Holds::Yes)
}

impl Rules {
    pub fn new(rules: &[Rule], translation: Translation) -> Self {
        let matcher = |rule: &Rule| Matcher::new(&rule.matches, rule.exempt, rule.shadow);
        Self::of(rules.iter().map(matcher).collect(), translation)
    }

    pub fn of_limits(limits: &[Limit], translation: Translation) -> Self {
        let matcher = |limit: &Limit| Matcher::new(&limit.matches, false, limit.shadow);
        Self::of(limits.iter().map(matcher).collect(), translation)
    }

    fn of(matchers: Vec<Matcher>, translation: Translation) -> Self {
        Self { reads_paths: matchers.iter().any(Matcher::reads_path), matchers, translation }
    }

    /// Never empty, and in the config's order.
    pub fn find(&self, request: &Request, in_shadow_too: bool) -> Found {
        let readings = if self.reads_paths { path::readings(request.path) } else { None };
        let plain =
            readings.as_ref().is_some_and(|all| all.len() == 1) && !request.path.contains(&b'%');
        // The readings that no rule is yet sure of. `None` is any path at all.
        let mut open: Vec<_> = match &readings {
            Some(readings) => readings.iter().map(|path| Some(path.as_slice())).collect(),
            None => vec![None],
        };
        let mut found = Found::new();
        let rules = self.matchers.iter().enumerate();
        for (index, rule) in rules.filter(|(_, rule)| in_shadow_too || !rule.shadow) {
            let on_path = |reading: &Option<&[u8]>| match reading {
                _ if !rule.reads_path() => Holds::Yes,
                // An exemption takes the one spelling that its rule gives.
                _ if rule.exempt => rule.on_path(request.path).min(plain.into()),
                Some(path) => rule.on_path(path),
                None => Holds::Maybe,
            };
            if open.iter().all(|reading| on_path(reading) == Holds::No) {
                continue;
            }
            let otherwise = rule.apart_from_path(request, &self.translation);
            found.extend((otherwise != Holds::No).then_some(Some(index)));
            open.retain(|reading| otherwise.min(on_path(reading)) != Holds::Yes);
            if open.is_empty() {
                return found;
            }
        }
        found.push(None);
        found
    }

    /// The index of each that matches some reading of the request.
    pub fn find_all(&self, request: &Request) -> impl Iterator<Item = usize> {
        let readings = if self.reads_paths { path::readings(request.path) } else { None };
        let may_match = move |(_, matcher): &(usize, &Matcher)| {
            let on_path = |path: &Vec<u8>| matcher.on_path(path) != Holds::No;
            readings.as_ref().is_none_or(|readings| readings.iter().any(on_path))
                && matcher.apart_from_path(request, &self.translation) != Holds::No
        };
        self.matchers.iter().enumerate().filter(may_match).map(|(index, _)| index)
    }

    /// An earlier rule that takes every request which the rule at `index` matches.
    pub fn hider(&self, index: usize) -> Option<usize> {
        let rule = self.matchers.get(index)?;
        let mut earlier = self.matchers.iter().take(index);
        earlier.position(|earlier| (rule.shadow || !earlier.shadow) && earlier.covers(rule))
    }
}

impl Matcher {
    fn new(conditions: &Match, exempt: bool, shadow: bool) -> Self {
        let spellings = |text: &[u8]| match exempt {
            true => vec![text.to_vec()],
            false => path::readings(text).unwrap_or_else(|| vec![text.to_ascii_lowercase()]),
        };
        let literal = |text: &[u8]| spellings(text).into_iter().next().unwrap_or_default();
        let others =
            Match { path: List::default(), path_prefix: List::default(), ..conditions.clone() };
        Self {
            exempt,
            shadow,
            by_path_alone: others == Match::default(),
            templates: conditions
                .path
                .0
                .iter()
                .filter_map(|text| Template::new(text, literal))
                .collect(),
            prefixes: conditions
                .path_prefix
                .0
                .iter()
                .flat_map(|text| spellings(text.as_bytes()))
                .collect(),
            methods: conditions.method.0.clone(),
            hosts: conditions
                .host
                .0
                .iter()
                .map(|host| host.trim_end_matches('.').to_ascii_lowercase())
                .collect(),
            header: conditions.header.as_ref().map(|h| (envoy_header(&h.name), h.value.0.clone())),
            routes: conditions.route.0.clone(),
            ranges: conditions.address.0.iter().filter_map(|text| address_range(text)).collect(),
        }
    }

    fn reads_path(&self) -> bool {
        !(self.templates.is_empty() && self.prefixes.is_empty())
    }

    fn on_path(&self, path: &[u8]) -> Holds {
        any(&self.prefixes, |prefix| path.starts_with(prefix))
            .min(any(&self.templates, |template| template.holds_for(path)))
    }

    fn apart_from_path(&self, request: &Request, translation: &Translation) -> Holds {
        if self.by_path_alone {
            return Holds::Yes;
        }
        let on_host = |pattern: &String| is_host(pattern, &host_name(request.authority()));
        let on_range = |range: &IpNet| match request.address() {
            Some(ip) if range.contains(&ip) => Holds::Yes,
            // Nothing vouches for the IPv4 address inside a translated one, so it earns no favour.
            ip => {
                let inner = ip.map(|ip| translation.caller(ip));
                Holds::from(inner.is_some_and(|ip| range.contains(&ip))).min(Holds::Maybe)
            }
        };
        // The last two may call the host, so they are asked only if they can matter.
        let conditions: [&dyn Fn() -> Holds; 5] = [
            &|| self.on_method(request),
            &|| any(&self.hosts, on_host),
            &|| self.on_header(request),
            &|| any(&self.routes, |route| request.route() == route.as_bytes()),
            &|| any(&self.ranges, on_range),
        ];
        let all = conditions.iter().try_fold(Holds::Yes, |so_far, condition| {
            Some(so_far.min(condition())).filter(|holds| *holds != Holds::No)
        });
        all.unwrap_or(Holds::No)
    }

    fn on_method(&self, request: &Request) -> Holds {
        if self.methods.is_empty() {
            return Holds::Yes;
        }
        let holds_for = |sent: &[u8]| {
            let lists = |method: &[u8]| {
                self.methods.iter().any(|own| method.eq_ignore_ascii_case(own.as_bytes()))
            };
            // Most servers answer HEAD by running the handler for GET.
            let as_get = sent.eq_ignore_ascii_case(b"HEAD") && lists(b"GET");
            Holds::from(lists(sent)).max(Holds::from(as_get).min(Holds::Maybe))
        };
        let mut holds = holds_for(request.method());
        request.method_overrides(&mut |asked| {
            if holds_for(asked.trim_ascii()) != holds {
                holds = Holds::Maybe;
            }
        });
        holds
    }

    fn on_header(&self, request: &Request) -> Holds {
        let Some((name, values)) = &self.header else {
            return Holds::Yes;
        };
        let is_wanted = |sent: &[u8]| {
            any(values, |value| match name.as_str() {
                ":authority" => {
                    let value = value.as_bytes();
                    sent.eq_ignore_ascii_case(value) || host_name(sent).eq_ignore_ascii_case(value)
                }
                name if super::credential::is_in(name) => {
                    super::credential::usual(sent) == super::credential::usual(value.as_bytes())
                }
                _ => sent == value.as_bytes(),
            })
        };
        // Envoy joins some repeated headers with commas.
        let lines = request.headers.all(name).map(|line| {
            let mut items = line.split(|byte| *byte == b',');
            let listed = items
                .by_ref()
                .take(MAX_ITEMS)
                .any(|item| is_wanted(item.trim_ascii()) != Holds::No);
            is_wanted(line).max(Holds::from(listed || items.next().is_some()).min(Holds::Maybe))
        });
        lines.reduce(|a, b| if a == b { a } else { Holds::Maybe }).unwrap_or(Holds::No)
    }

    /// Whether it matches every request that `other` does.
    fn covers(&self, other: &Self) -> bool {
        fn each<T>(own: &[T], theirs: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            let covered = |value| own.iter().any(|own| covers(own, value));
            own.is_empty() || !theirs.is_empty() && theirs.iter().all(covered)
        }
        // A rule with no path is one for `/`.
        let mut starts = other.prefixes.clone();
        if starts.is_empty() {
            starts.extend(other.templates.iter().map(Template::prefix));
        }
        starts.extend(starts.is_empty().then(|| b"/".to_vec()));
        let takes_all_under =
            |start: &Vec<u8>| self.templates.iter().any(|t| t.covers_prefix(start));
        each(&self.prefixes, &starts, |own, theirs| theirs.starts_with(own))
            && (each(&self.templates, &other.templates, Template::covers)
                || starts.iter().all(takes_all_under))
            && each(&self.methods, &other.methods, |own, theirs| own.eq_ignore_ascii_case(theirs))
            && each(&self.hosts, &other.hosts, |own, theirs| is_host(own, theirs.as_bytes()))
            && each(&self.routes, &other.routes, String::eq)
            && each(&self.ranges, &other.ranges, |own, theirs| own.contains(theirs))
            && each(self.header.as_slice(), other.header.as_slice(), |own, theirs| {
                own.0 == theirs.0 && each(&own.1, &theirs.1, String::eq)
            })
    }
}

fn is_host(pattern: &str, host: &[u8]) -> bool {
    match pattern.strip_prefix('*') {
        Some(domain) => host.ends_with(domain.as_bytes()),
        None => host == pattern.as_bytes(),
    }
}
