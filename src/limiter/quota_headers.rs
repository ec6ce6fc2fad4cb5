//! The headers that describe a client's own quota.

use crate::config::Dialect;
use crate::request::{Headers, split_once};
use crate::table::quota::Window;
use std::fmt::Write;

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
    let list = |item: &dyn Fn(&mut String, &Window) -> std::fmt::Result| {
        let mut text = String::with_capacity(64);
        for window in windows {
            text.push_str(if text.is_empty() { "" } else { ", " });
            // Writing to a String cannot fail.
            let _ = item(&mut text, window);
        }
        text
    };
    match dialect {
        Dialect::None => Vec::new(),
        Dialect::Ietf => vec![
            (
                "ratelimit-policy",
                list(&|text, w| {
                    write!(
                        text,
                        "\"{}\";q={};w={}",
                        Name(policy, w),
                        w.burst as u64,
                        span(w)
                    )
                }),
            ),
            (
                "ratelimit",
                list(&|text, w| {
                    write!(
                        text,
                        "\"{}\";r={};t={}",
                        Name(policy, w),
                        w.remaining(),
                        reset(w, cost)
                    )
                }),
            ),
        ],
        Dialect::Envoy => {
            let policies = list(&|text, w| write!(text, "{};w={}", w.burst as u64, span(w)));
            vec![
                (
                    "x-ratelimit-limit",
                    format!("{}, {policies}", tightest.burst as u64),
                ),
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
            (
                "x-ratelimit-burst-capacity",
                (tightest.burst as u64).to_string(),
            ),
            ("x-ratelimit-requested-tokens", (cost as u64).to_string()),
        ],
    }
}

/// A window's policy name: `default`, or `default-3600s` for one of `windows`.
pub struct Name<'a>(pub &'a str, pub &'a Window);

impl std::fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.0)?;
        self.1
            .period
            .map_or(Ok(()), |period| write!(f, "-{period}s"))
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
    whole_seconds(if wait > 0.0 {
        wait
    } else {
        window.owed / f64::from(window.rate)
    })
}

/// Whether the response invites a shared cache to store it, and so to show one client's quota to another.
pub fn shared_cache_may_store(headers: Headers) -> bool {
    let says = |wanted: &[&str], whole: bool| {
        let directives = headers
            .all("cache-control")
            .flat_map(|value| value.split(|byte| *byte == b','));
        let mut names = directives.map(|text| {
            if whole {
                text
            } else {
                split_once(text, b'=').0
            }
        });
        names.any(|name| {
            wanted
                .iter()
                .any(|word| name.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
        })
    };
    let has = |names: &[&str]| names.iter().any(|name| headers.get(name).is_some());
    has(&["cdn-cache-control", "surrogate-control"])
        || (says(&["public", "s-maxage", "max-age"], false) || has(&["expires", "last-modified"]))
            && !says(&["private", "no-store"], true)
}
