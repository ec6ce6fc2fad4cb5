//! Working out who sent a request.

use super::{Request, split_once};
use crate::config::KeySource;
use crate::request::digest::fingerprint;
use base64::Engine;
use serde_json::Value;
use std::borrow::Cow;
use std::net::IpAddr;

/// A request that repeats its key with different values is charged under each, since the
/// upstream may believe any of them. With more than this many it is refused.
pub const MAX_VALUES: usize = 4;

pub type Values<'a> = Vec<Cow<'a, [u8]>>;

enum Kind {
    Header(String),
    /// The property path of the claim.
    VerifiedClaim(Vec<u8>),
    UnverifiedClaim(Vec<String>),
    Address {
        ipv4_prefix: u8,
        ipv6_prefix: u8,
    },
    Peer,
    Query(String),
    Cookie(String),
    All(Vec<Source>),
}

pub struct Source {
    kind: Kind,
    pub label: String,
    pub fingerprint: u64,
    pub shown: bool,
}

/// The first source that has a value, with its values.
pub fn find<'s, 'r>(
    sources: &'s [Source],
    request: &Request<'r>,
) -> Option<(&'s Source, Values<'r>)> {
    sources
        .iter()
        .map(|source| (source, source.values(request)))
        .find(|(_, values)| !values.is_empty())
}

impl Source {
    pub fn list(configs: &[KeySource]) -> Vec<Self> {
        configs.iter().map(Self::new).collect()
    }

    fn new(config: &KeySource) -> Self {
        let kind = if let Some(name) = &config.header {
            Kind::Header(name.to_ascii_lowercase())
        } else if let Some(claim) = &config.jwt_claim {
            let filter = "metadata\0filter_metadata\0envoy.filters.http.jwt_authn";
            Kind::VerifiedClaim(
                format!("{filter}\0{}\0{}", config.metadata_key(), claim.0.join("\0")).into(),
            )
        } else if let Some(claim) = &config.unverified_jwt_claim {
            Kind::UnverifiedClaim(claim.0.clone())
        } else if let Some(address) = &config.address {
            Kind::Address {
                ipv4_prefix: address.ipv4_prefix.unwrap_or(32),
                ipv6_prefix: address.ipv6_prefix.unwrap_or(64),
            }
        } else if let Some(name) = &config.query {
            Kind::Query(name.clone())
        } else if let Some(name) = &config.cookie {
            Kind::Cookie(name.clone())
        } else if config.peer_identity {
            Kind::Peer
        } else {
            Kind::All(Self::list(&config.all))
        };
        let label = config.label();
        Self { kind, fingerprint: fingerprint(&label), label, shown: config.shown() }
    }

    pub fn reads_verified_claim(&self) -> bool {
        match &self.kind {
            Kind::All(parts) => parts.iter().any(Self::reads_verified_claim),
            kind => matches!(kind, Kind::VerifiedClaim(_)),
        }
    }

    fn values<'r>(&self, request: &Request<'r>) -> Values<'r> {
        let property = |path: &[u8]| request.host.property(path).filter(|value| !value.is_empty());
        match &self.kind {
            Kind::Header(name) if name == "authorization" => {
                distinct(&mut request.authorizations().map(|value| value.trim_ascii().into()))
            }
            Kind::Header(name) => {
                distinct(&mut request.headers.all(name).map(|value| value.trim_ascii().into()))
            }
            Kind::VerifiedClaim(path) => one(property(path).map(claim_text)),
            Kind::UnverifiedClaim(path) => {
                let tokens = request.bearer_tokens().take(MAX_VALUES + 1);
                distinct(
                    &mut tokens.filter_map(|token| unverified_claim(token, path)).map(Into::into),
                )
            }
            Kind::Address { ipv4_prefix, ipv6_prefix } => one(request.address().and_then(|ip| {
                network(ip, if ip.is_ipv4() { *ipv4_prefix } else { *ipv6_prefix })
            })),
            Kind::Peer => one(property(b"connection\0uri_san_peer_certificate")
                .or_else(|| property(b"connection\0dns_san_peer_certificate"))
                .or_else(|| property(b"connection\0subject_peer_certificate"))),
            Kind::Query(name) => {
                let pairs =
                    request.query.split(|byte| *byte == b'&').map(|pair| split_once(pair, b'='));
                let named = pairs.filter(|(key, _)| form_decode(key) == name.as_bytes());
                distinct(&mut named.map(|(_, value)| form_decode(value).into()))
            }
            Kind::Cookie(name) => {
                let pairs =
                    request.headers.all("cookie").flat_map(|line| line.split(|byte| *byte == b';'));
                let named = pairs
                    .map(|pair| split_once(pair, b'='))
                    .filter(|(key, _)| key.trim_ascii() == name.as_bytes());
                distinct(&mut named.map(|(_, value)| cookie_value(value)))
            }
            Kind::All(parts) => combine(parts, request),
        }
    }
}

/// The different values that are not blank, stopping at one too many.
fn distinct<'r>(values: &mut dyn Iterator<Item = Cow<'r, [u8]>>) -> Values<'r> {
    let mut found = Values::new();
    for value in values {
        let text = value.trim_ascii();
        if !text.is_empty() && !found.iter().any(|earlier| earlier.trim_ascii() == text) {
            found.push(value);
        }
        if found.len() > MAX_VALUES {
            break;
        }
    }
    found
}

fn one<'r>(value: Option<Vec<u8>>) -> Values<'r> {
    distinct(&mut value.into_iter().map(Into::into))
}

/// Joins the parts' values with `|`, escaped so that no two combinations read the same.
fn combine<'r>(parts: &[Source], request: &Request<'r>) -> Values<'r> {
    let mut keys = vec![Vec::new()];
    for part in parts {
        let values = part.values(request);
        let pairs = keys.iter().flat_map(|key| values.iter().map(move |value| (key, value)));
        let joined = pairs.take(MAX_VALUES + 1).map(|(key, value)| {
            let mut key: Vec<u8> = key.clone();
            key.extend((!key.is_empty()).then_some(b'|'));
            for byte in value.trim_ascii() {
                key.extend(b"|\\".contains(byte).then_some(b'\\'));
                key.push(*byte);
            }
            key
        });
        keys = joined.collect();
    }
    keys.into_iter().map(Into::into).collect()
}

/// Envoy hands over a number as a raw double and a boolean as one byte, with no type.
fn claim_text(value: Vec<u8>) -> Vec<u8> {
    let is_text = str::from_utf8(&value).is_ok_and(|text| !text.contains(char::is_control));
    match (value.as_slice(), <[u8; 8]>::try_from(value.as_slice())) {
        ([flag @ (0 | 1)], _) => (*flag == 1).to_string().into(),
        (_, Ok(double)) if !is_text => f64::from_le_bytes(double).to_string().into(),
        _ => value,
    }
}

fn unverified_claim(token: &[u8], path: &[String]) -> Option<Vec<u8>> {
    let payload = split_once(token.split(|byte| *byte == b'.').nth(1)?, b'=').0;
    let json = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(payload).ok()?;
    let claims: Value = serde_json::from_slice(&json).ok()?;
    match path.iter().try_fold(&claims, |value, name| value.get(name))? {
        Value::String(text) => Some(text.as_bytes().to_vec()),
        Value::Number(number) => Some(number.to_string().into()),
        Value::Bool(flag) => Some(flag.to_string().into()),
        _ => None,
    }
}

fn network(ip: IpAddr, prefix: u8) -> Option<Vec<u8>> {
    let network = ipnet::IpNet::new(ip, prefix).ok()?.trunc();
    let single = prefix == network.max_prefix_len();
    Some(if single { ip.to_string() } else { network.to_string() }.into())
}

fn form_decode(text: &[u8]) -> Vec<u8> {
    let spaced: Vec<u8> =
        text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
    percent_encoding::percent_decode(&spaced).collect()
}

/// Servers unquote and unescape cookies, so those spellings are the same key.
fn cookie_value(text: &[u8]) -> Cow<'_, [u8]> {
    let text = text.trim_ascii();
    let unquoted = text.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
    percent_encoding::percent_decode(unquoted.unwrap_or(text)).into()
}
