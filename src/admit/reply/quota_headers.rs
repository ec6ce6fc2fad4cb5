//! The headers that describe a client's own quota.

use crate::admit::quota::Window;
use crate::config::Dialect;
use crate::request::{Headers, split_once};

pub type HeaderList = Vec<(&'static str, String)>;

/// `policy` is a rule's name, so it needs no escaping.
pub fn describe(dialect: Dialect, policy: &str, windows: &[Window], cost: f64) -> HeaderList {
    let tightest = windows.iter().max_by(|a, b| {
        let by_wait = a.wait_for(cost).total_cmp(&b.wait_for(cost));
        by_wait.then(b.remaining().cmp(&a.remaining()))
    });
    let Some(tightest) = tightest else {
        return Vec::new();
    };
    let list = |item: &dyn Fn(&mut String, &Window)| {
        let mut text = String::with_capacity(48);
        for window in windows {
            if !text.is_empty() {
                text.push_str(", ");
            }
            item(&mut text, window);
        }
        text
    };
    // `format!` costs several times as much, on every response.
    let put = |text: &mut String, label: &str, number: u64| {
        text.push_str(label);
        text.push_str(itoa::Buffer::new().format(number));
    };
    let named = |first: &str, second: &str, numbers: &dyn Fn(&Window) -> (u64, u64)| {
        list(&|text, window| {
            text.push('"');
            push_name(text, policy, window);
            let numbers = numbers(window);
            put(text, first, numbers.0);
            put(text, second, numbers.1);
        })
    };
    match dialect {
        Dialect::None => Vec::new(),
        Dialect::Ietf => vec![
            ("ratelimit-policy", named("\";q=", ";w=", &|w| (w.burst as u64, span(w)))),
            ("ratelimit", named("\";r=", ";t=", &|w| (w.remaining(), reset(w, cost)))),
        ],
        Dialect::Envoy => {
            let policies = list(&|text, window| {
                put(text, "", window.burst as u64);
                put(text, ";w=", span(window));
            });
            vec![
                ("x-ratelimit-limit", format!("{}, {policies}", tightest.burst as u64)),
                ("x-ratelimit-remaining", tightest.remaining().to_string()),
                ("x-ratelimit-reset", reset(tightest, cost).to_string()),
            ]
        }
        Dialect::Spring => vec![
            ("x-ratelimit-remaining", tightest.remaining().to_string()),
            (
                "x-ratelimit-replenish-rate",
                ((f64::from(tightest.rate) * 1e6).round() / 1e6).to_string(),
            ),
            ("x-ratelimit-burst-capacity", (tightest.burst as u64).to_string()),
            ("x-ratelimit-requested-tokens", (cost as u64).to_string()),
        ],
    }
}

/// Appends a window's policy name: `default`, or `default-3600s` for one of `windows`.
pub fn push_name(text: &mut String, policy: &str, window: &Window) {
    text.push_str(policy);
    if let Some(period) = window.period {
        text.push('-');
        text.push_str(&period.to_string());
        text.push('s');
    }
}

/// Rounds up, but not for the error in a rate stored as `f32`.
fn whole_seconds(seconds: f64) -> u64 {
    (seconds * (1.0 - 1e-7)).ceil() as u64
}

/// The seconds in which the bucket refills completely.
fn span(window: &Window) -> u64 {
    whole_seconds(window.burst / f64::from(window.rate)).max(1)
}

/// The seconds until the next request fits or, if it does now, until the bucket is full.
fn reset(window: &Window, cost: f64) -> u64 {
    let wait = window.wait_for(cost);
    whole_seconds(if wait > 0.0 { wait } else { window.owed / f64::from(window.rate) })
}

/// Whether the response invites a shared cache to store it, and so to show one client's quota to another.
pub fn shared_cache_may_store(headers: Headers) -> bool {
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
