//! The headers that describe a client's own quota.

use crate::admit::decision::Reason;
use crate::admit::quota::Window;
use crate::config::Dialect;
use crate::request::{Headers, split_once};
use crate::units::{Seconds, Tokens, tokens};
use sfv::visitor::Ignored;
use std::borrow::Cow;

pub type HeaderList = Vec<(&'static str, String)>;

/// The largest integer in a structured field.
const LARGEST: u64 = 999_999_999_999_999;
/// More limiters than this in a row with one policy name would be a loop.
const MOST_RENAMES: u32 = 16;

/// A quota that a request was held to.
#[derive(Clone)]
pub struct Policy<'a> {
    /// A rule's or a limit's, so it needs no escaping.
    pub name: Cow<'a, str>,
    pub windows: &'a [Window],
    pub cost: Tokens,
    /// Whether each of `windows` adds its length to the name.
    pub names_periods: bool,
    /// Why it refused the request, if it did.
    pub refused: Option<Reason>,
}

impl Policy<'_> {
    /// Appends a window's name: `default`, or `default-3600s` for one of `windows`.
    fn push_name(&self, text: &mut String, window: &Window) {
        text.push_str(&self.name);
        if let Some(period) = window.period.filter(|_| self.names_periods) {
            text.push('-');
            text.push_str(&period.0.to_string());
            text.push('s');
        }
    }

    pub fn name_of(&self, window: &Window) -> String {
        let mut name = String::new();
        self.push_name(&mut name, window);
        name
    }

    fn is_named_in(&self, field: &str) -> bool {
        let mut names = self.windows.iter().map(|window| self.name_of(window));
        !field.is_empty() && names.any(|name| field.split('"').any(|part| part == name))
    }
}

fn windows<'a>(policies: &'a [Policy]) -> impl Iterator<Item = (&'a Policy<'a>, &'a Window)> {
    policies.iter().flat_map(|policy| policy.windows.iter().map(move |window| (policy, window)))
}

/// The headers for a response that came with `theirs`. Each replaces any of the same name.
///
/// The upstream, or a filter further in, may have limits of its own. They are never hidden by a
/// looser one, and never joined with ours into a field that does not parse.
pub fn for_response(dialect: Dialect, policies: &mut [Policy], theirs: Headers) -> HeaderList {
    if dialect == Dialect::None
        || windows(policies).next().is_none()
        || shared_cache_may_store(theirs)
    {
        return Vec::new();
    }
    // Most responses have no limits of their own, and this runs for each.
    if !theirs.0.iter().any(|(name, _)| {
        matches!(*name, b"ratelimit" | b"ratelimit-policy" | b"x-ratelimit-remaining")
    }) && theirs.get(":status") != Some(b"429")
    {
        return describe(dialect, policies);
    }
    let joined = |name| {
        let lines = theirs.all(name).filter(|line| !line.trim_ascii().is_empty());
        String::from_utf8_lossy(&Vec::from_iter(lines).join(&b", "[..])).into_owned()
    };
    let mut kept = [String::new(), String::new()];
    let their_remaining = if dialect == Dialect::Ietf {
        kept = ["ratelimit-policy", "ratelimit"].map(joined);
        let is_list =
            |text: &String| sfv::Parser::new(text).parse_list_with_visitor(Ignored).is_ok();
        // Earlier drafts wrote `limit=10, remaining=0, reset=5`, which no list can join.
        (!kept.iter().all(is_list)).then(|| {
            let [_, field] = std::mem::take(&mut kept);
            let values = field.split([',', ';']).filter_map(|item| item.trim().split_once('='));
            least(
                &mut values.filter(|(key, _)| matches!(*key, "remaining" | "r")).map(|item| item.1),
            )
        })
    } else {
        Some(least(&mut joined("x-ratelimit-remaining").split(',')))
    };
    // Where there is room for only one limit, it is the tighter. A 429 means that theirs is spent.
    if let Some(remaining) = their_remaining
        && let Some(remaining) = (theirs.get(":status") == Some(b"429")).then_some(0).or(remaining)
        && windows(policies).all(|(_, window)| window.remaining() >= remaining)
    {
        return Vec::new();
    }
    // Clients look policies up by name, so ours must not have one of theirs.
    for policy in policies.iter_mut() {
        let own = policy.name.clone();
        for number in 2..=MOST_RENAMES {
            if !kept.iter().any(|field| policy.is_named_in(field)) {
                break;
            }
            policy.name = format!("{own}-{number}").into();
        }
    }
    let mut headers = describe(dialect, policies);
    for ((_, value), kept) in headers.iter_mut().zip(kept).filter(|(_, kept)| !kept.is_empty()) {
        *value = format!("{kept}, {value}");
    }
    headers
}

/// The least whole part among the texts that are numbers.
fn least(texts: &mut dyn Iterator<Item = &str>) -> Option<u64> {
    let number = |text: &str| text.split(['.', ';']).next()?.trim().parse::<i64>().ok();
    texts.filter_map(number).min().map(|number| number.max(0) as u64)
}

pub fn describe(dialect: Dialect, policies: &[Policy]) -> HeaderList {
    let all = || windows(policies);
    let tightest = all().map(|(policy, window)| (policy.cost, window)).max_by(|a, b| {
        let by_wait = a.1.wait_for(a.0).0.total_cmp(&b.1.wait_for(b.0).0);
        by_wait.then(b.1.remaining().cmp(&a.1.remaining()))
    });
    let Some((cost, tightest)) = tightest else {
        return Vec::new();
    };
    let list = |item: &dyn Fn(&mut String, &Policy, &Window)| {
        let mut text = String::with_capacity(48 * policies.len());
        for (policy, window) in all() {
            if !text.is_empty() {
                text.push_str(", ");
            }
            item(&mut text, policy, window);
        }
        text
    };
    // `format!` costs several times as much, on every response.
    let put = |text: &mut String, label: &str, number: u64| {
        text.push_str(label);
        text.push_str(itoa::Buffer::new().format(number.min(LARGEST)));
    };
    let named = |first: &str, second: &str, numbers: &dyn Fn(&Window, Tokens) -> (u64, u64)| {
        list(&|text, policy, window| {
            text.push('"');
            policy.push_name(text, window);
            let numbers = numbers(window, policy.cost);
            put(text, first, numbers.0);
            put(text, second, numbers.1);
        })
    };
    match dialect {
        Dialect::None => Vec::new(),
        Dialect::Ietf => vec![
            ("ratelimit-policy", named("\";q=", ";w=", &|w, _| (w.burst.0 as u64, span(w)))),
            ("ratelimit", named("\";r=", ";t=", &|w, cost| (w.remaining(), reset(w, cost)))),
        ],
        Dialect::Envoy => {
            let policies = list(&|text, _, window| {
                put(text, "", window.burst.0 as u64);
                put(text, ";w=", span(window));
            });
            vec![
                ("x-ratelimit-limit", format!("{}, {policies}", tightest.burst.0 as u64)),
                ("x-ratelimit-remaining", tightest.remaining().to_string()),
                ("x-ratelimit-reset", reset(tightest, cost).to_string()),
            ]
        }
        Dialect::Spring => vec![
            ("x-ratelimit-remaining", tightest.remaining().to_string()),
            ("x-ratelimit-replenish-rate", ((tightest.rate.0 * 1e6).round() / 1e6).to_string()),
            ("x-ratelimit-burst-capacity", (tightest.burst.0 as u64).to_string()),
            ("x-ratelimit-requested-tokens", (cost.0 as u64).to_string()),
        ],
    }
}

/// Rounds up, but not for the error in a rate stored as `f32`.
fn whole_seconds(time: Seconds) -> u64 {
    (time.0 * (1.0 - 1e-7)).ceil() as u64
}

/// The seconds in the current period, or in which the bucket refills completely.
fn span(window: &Window) -> u64 {
    let to_refill = || whole_seconds(window.burst.at(window.rate)).max(1);
    window.cap.map_or_else(to_refill, |cap| cap.length.0 as u64)
}

/// The seconds until the next request fits. If it does now, the seconds in which no more tokens
/// than are left can be spent, which end with the next token or the period.
fn reset(window: &Window, cost: Tokens) -> u64 {
    if let Some(cap) = window.cap {
        return cap.left.0.ceil() as u64;
    }
    let wait = window.wait_for(cost);
    if wait > Seconds::ZERO {
        return whole_seconds(wait);
    }
    let to_next = tokens((window.remaining() + 1) as f64) - (window.burst - window.owed);
    ((to_next.at(window.rate).0 * (1.0 + 1e-7)) as u64).max(1)
}

/// Whether the response invites a shared cache to store it, and so to show one client's quota to another.
fn shared_cache_may_store(headers: Headers) -> bool {
    let says = |wanted: &[&str], whole: bool| {
        let directives =
            headers.all("cache-control").flat_map(|value| value.split(|byte| *byte == b','));
        let mut names = directives.map(|text| if whole { text } else { split_once(text, b'=').0 });
        names.any(|name| {
            wanted.iter().any(|word| name.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
        })
    };
    let has = |names: &[&str]| names.iter().any(|name| headers.get(name).is_some());
    has(&["cdn-cache-control", "surrogate-control"])
        || (says(&["public", "s-maxage", "max-age"], false) || has(&["expires", "last-modified"]))
            && !says(&["private", "no-store"], true)
}
