//! The reply to a rejected request.

pub mod quota_headers;
mod rpc;

use super::decision::{Decision, Reason, Ruling};
use crate::config::Response;
use crate::request::Protocol;
use crate::units::{Seconds, seconds};
use quota_headers::Policy;
use std::borrow::Cow;

const PROBLEM_TYPES: &str = "https://iana.org/assignments/http-problem-types#";

#[derive(Clone, Debug, PartialEq)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(Cow<'static, str>, Cow<'static, str>)>,
    pub body: Vec<u8>,
    pub grpc_status: Option<u32>,
    /// For Envoy's response code details.
    pub details: String,
}

#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub reason: Reason,
    /// The time until a retry may succeed; `None` if waiting will not help.
    pub wait: Option<Seconds>,
}

impl Refusal {
    /// For limits that lift at no known time.
    pub fn briefly(reason: Reason) -> Self {
        Self { reason, wait: Some(seconds(1.0)) }
    }

    pub fn for_good(reason: Reason) -> Self {
        Self { reason, wait: None }
    }
}

pub struct Refused<'a> {
    pub refusal: Refusal,
    pub policies: &'a [Policy<'a>],
    pub protocol: Protocol,
}

impl Refused<'_> {
    /// `chance` is uniform in 0..1.
    pub fn reply(&self, response: &Response, chance: f64) -> Reply {
        let reason = self.refusal.reason;
        let (custom, kind, title) = match reason {
            Reason::Quota | Reason::ClientInFlight | Reason::Blocked => {
                (&response.quota, Some("quota-exceeded"), "Quota exceeded")
            }
            Reason::MissingKey => (&response.missing_key, None, "The request has no client key"),
            Reason::AmbiguousKey => (&response.quota, None, "The request has too many client keys"),
            Reason::AmbiguousRule => {
                (&response.quota, None, "The request can be read in too many ways")
            }
            _ => (
                &response.capacity,
                Some("temporary-reduced-capacity"),
                "Temporarily reduced capacity",
            ),
        };
        let status = custom.status.unwrap_or(429);
        let content_type = if custom.body.is_some() {
            "text/plain; charset=utf-8"
        } else {
            Protocol::Http.content_type()
        };
        let fixed = [
            ("content-type", content_type),
            ("cache-control", "no-store"),
            ("x-envoy-ratelimited", "true"),
        ];
        let mut headers: Vec<(Cow<str>, Cow<str>)> =
            fixed.map(|(name, value)| (name.into(), value.into())).into();
        let mut add = |name: &'static str, value: String| headers.push((name.into(), value.into()));

        // Jitter keeps the clients refused together from returning together.
        let jitter = |wait: Seconds| (wait / 5.0).within(seconds(1.0), seconds(60.0));
        if let Some(wait) = self.refusal.wait {
            // Whole seconds from the wait to the end of the jitter: rounding never adds to it.
            let (first, last) = (wait.0.ceil(), (wait + jitter(wait)).0.floor());
            let told = first + (chance * (last - first + 1.0)).floor();
            add("retry-after", (told.min(last) as u64).to_string());
        }
        let wait = self.refusal.wait.map(|wait| wait + jitter(wait) * chance);
        if matches!(self.protocol, Protocol::Grpc | Protocol::GrpcWeb(_)) {
            add(
                "grpc-retry-pushback-ms",
                wait.map_or(-1, |wait| (wait.0 * 1e3).ceil().min(i32::MAX.into()) as i64)
                    .to_string(),
            );
        }
        for (name, value) in quota_headers::describe(response.dialect, self.policies) {
            add(name, value);
        }
        for (name, value) in &custom.headers.0 {
            headers.retain(|(own, _)| !own.eq_ignore_ascii_case(name));
            headers.extend(
                (!value.is_empty())
                    .then(|| (name.to_ascii_lowercase().into(), value.clone().into())),
            );
        }
        let details = Ruling(Decision::Rejected, reason).text();
        let mut reply = Reply { status, headers, body: Vec::new(), grpc_status: None, details };
        match (self.protocol, &custom.body) {
            (Protocol::Http, Some(body)) => reply.body = body.clone().into(),
            (Protocol::Http, None) => reply.body = self.problem(kind, title, status).into(),
            (rpc, body) => rpc::finish(&mut reply, rpc, body.as_deref().unwrap_or(title)),
        }
        reply
    }

    /// Every part is our own text or a validated name, so none needs escaping.
    fn problem(&self, kind: Option<&str>, title: &str, status: u16) -> String {
        let (base, kind) = kind.map_or(("about:", "blank"), |kind| (PROBLEM_TYPES, kind));
        let mut names = Vec::new();
        for policy in self.policies {
            match policy.refused {
                Some(Reason::Quota) => {
                    let windows = policy.windows.iter();
                    let violated = windows.filter(|it| it.wait_for(policy.cost) > Seconds::ZERO);
                    names.extend(violated.map(|window| policy.name_of(window)));
                }
                Some(Reason::Blocked | Reason::ClientInFlight) => {
                    names.push(policy.name.to_string())
                }
                _ => {}
            }
        }
        let policies = match names.is_empty() {
            true => String::new(),
            false => format!(r#","violated-policies":["{}"]"#, names.join(r#"",""#)),
        };
        format!(r#"{{"type":"{base}{kind}","title":"{title}","status":{status}{policies}}}"#)
    }
}
