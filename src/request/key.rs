//! Working out who sent a request.

use super::address::Networks;
use super::pairs::Pairs;
use super::path::{self, Template};
use super::{Request, claim, credential, host_name};
use crate::config::{Config, KeySource, envoy_header};
use crate::request::digest::fingerprint;
use std::borrow::Cow;

/// A request that repeats its key with different values is charged under each, since the
/// upstream may believe any of them. With more than this many it is refused.
pub const MAX_VALUES: usize = 4;
/// The combinations of several sources' parts multiply, so only this many are followed up.
const MAX_COMBINED_PARTS: usize = 32;

/// What a browser, or a proxy on its way, puts on a preflight. No script can add to them.
const PREFLIGHT_HEADERS: &str = ":authority :method :path :scheme origin referer user-agent \
    cf-connecting-ip forwarded true-client-ip x-envoy-external-address x-forwarded-client-cert \
    x-forwarded-for x-forwarded-host x-real-ip";

/// One value of a source.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Key<'r> {
    /// In its usual spelling.
    pub text: Cow<'r, [u8]>,
    /// As the request spelt it, if that was otherwise. An override's digest may be of this.
    pub as_sent: Option<&'r [u8]>,
    /// It is a number that Envoy may have rounded.
    pub rounded: bool,
}

impl<'r> Key<'r> {
    pub fn new(text: impl Into<Cow<'r, [u8]>>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

/// What one source finds in a request.
#[derive(Default)]
pub struct Keys<'r> {
    /// The different values that are not blank, stopping at one too many.
    pub values: Vec<Key<'r>>,
    /// Items within the values, which a server may take for the key.
    pub parts: Vec<Key<'r>>,
    /// There are more of those than are listed.
    pub has_more_parts: bool,
    /// The values are one claim's list, and no repeats.
    pub is_list: bool,
}

impl<'r> Keys<'r> {
    pub fn add(&mut self, key: Key<'r>) {
        let text = key.text.trim_ascii();
        let known = |earlier: &Key| earlier.text.trim_ascii() == text;
        if self.values.len() <= MAX_VALUES && !text.is_empty() && !self.values.iter().any(known) {
            self.values.push(key);
        }
    }

    /// A signature differs on every request, so a signed credential stands for its signer.
    fn add_credential(&mut self, whole: Key<'r>) {
        let signers = credential::signers(&whole.text, MAX_VALUES + 1);
        if signers.is_empty() {
            self.add(whole);
        }
        signers.into_iter().for_each(|signer| self.add(Key::new(signer)));
    }

    fn add_pairs(&mut self, pairs: Pairs, text: &[u8], name: &str) {
        pairs.find(text, name, &mut |value, is_whole| match is_whole {
            true => self.add(Key::new(value)),
            false => self.parts.push(Key::new(value)),
        });
    }

    /// The values and then their parts.
    pub fn all(&self) -> impl Iterator<Item = &Key<'r>> {
        self.values.iter().chain(&self.parts)
    }
}

#[derive(PartialEq)]
enum Kind {
    Header(String),
    /// The property path of the claim.
    VerifiedClaim(Vec<u8>),
    UnverifiedClaim(Vec<String>),
    Address(Networks),
    Peer,
    Query(String),
    Cookie(String),
    Path(Template),
    /// The property path of what a filter in front has set.
    Property(Vec<u8>),
    All(Vec<Source>),
}

#[derive(PartialEq)]
pub struct Source {
    kind: Kind,
    pub label: String,
    pub fingerprint: u64,
    pub shown: bool,
    pub can_be_invented: bool,
}

/// The first source that has a value, what it found, and the sources after it.
pub fn find<'s, 'r>(
    mut sources: &'s [Source],
    request: &Request<'r>,
) -> Option<(&'s Source, Keys<'r>, &'s [Source])> {
    loop {
        let source = sources.split_off_first()?;
        let keys = source.keys(request);
        if !keys.values.is_empty() {
            return Some((source, keys, sources));
        }
    }
}

impl Source {
    pub fn list(configs: &[KeySource]) -> Vec<Self> {
        configs.iter().map(Self::new).collect()
    }

    /// Each source of `client` and of the rules, once.
    pub fn distinct(config: &Config) -> Vec<Self> {
        let mut sources = Vec::new();
        for source in config.client_sources().map(Self::new) {
            sources.extend((!sources.contains(&source)).then_some(source));
        }
        sources
    }

    pub fn new(config: &KeySource) -> Self {
        let kind = if let Some(name) = &config.header {
            Kind::Header(envoy_header(name))
        } else if let Some(claim) = &config.jwt_claim {
            let filter = "metadata\0filter_metadata\0envoy.filters.http.jwt_authn";
            Kind::VerifiedClaim(
                format!("{filter}\0{}\0{}", config.metadata_key(), claim.0.join("\0")).into(),
            )
        } else if let Some(claim) = &config.unverified_jwt_claim {
            Kind::UnverifiedClaim(claim.0.clone())
        } else if let Some(address) = &config.address {
            Kind::Address(Networks::new(address))
        } else if let Some(name) = &config.query {
            Kind::Query(name.clone())
        } else if let Some(name) = &config.cookie {
            Kind::Cookie(name.clone())
        } else if let Some(template) =
            config.path.as_ref().and_then(|text| Template::new(text.trim(), path::literal))
        {
            Kind::Path(template)
        } else if let Some(path) = &config.metadata {
            Kind::Property(format!("metadata\0filter_metadata\0{}", path.0.join("\0")).into())
        } else if let Some(name) = &config.filter_state {
            Kind::Property(format!("filter_state\0{name}").into())
        } else if config.peer_identity {
            Kind::Peer
        } else {
            Kind::All(Self::list(&config.all))
        };
        let label = config.label();
        Self {
            kind,
            fingerprint: fingerprint(&label),
            label,
            shown: config.shown(),
            can_be_invented: config.can_be_invented(),
        }
    }

    pub fn reads_verified_claim(&self) -> bool {
        match &self.kind {
            Kind::All(parts) => parts.iter().any(Self::reads_verified_claim),
            kind => matches!(kind, Kind::VerifiedClaim(_)),
        }
    }

    /// Whether a browser's preflight can have a value for it.
    pub fn comes_with_preflights(&self) -> bool {
        match &self.kind {
            Kind::Header(name) => PREFLIGHT_HEADERS.split(' ').any(|known| known == name),
            Kind::Address(_) | Kind::Peer | Kind::Query(_) | Kind::Path(_) => true,
            Kind::VerifiedClaim(_)
            | Kind::UnverifiedClaim(_)
            | Kind::Cookie(_)
            | Kind::Property(_) => false,
            Kind::All(parts) => parts.iter().all(Self::comes_with_preflights),
        }
    }

    pub fn keys<'r>(&self, request: &Request<'r>) -> Keys<'r> {
        let property = |path: &[u8]| request.property(path).filter(|value| !value.is_empty());
        let mut keys = Keys::default();
        match &self.kind {
            Kind::Header(name) => {
                for line in request.headers.all(name) {
                    let key = |sent: &'r [u8]| header_key(name, sent.trim_ascii());
                    match name.as_str() {
                        name if credential::is_in(name) => {
                            credential::split(line).for_each(|one| keys.add_credential(key(one)))
                        }
                        _ => keys.add(key(line)),
                    }
                    // Envoy joins some repeated headers with commas.
                    if line.contains(&b',') {
                        keys.parts.extend(line.split(|byte| *byte == b',').map(key));
                    }
                }
            }
            Kind::Path(template) => match path::readings(request.path) {
                Some(readings) => {
                    template.keys(&readings).into_iter().for_each(|key| keys.add(Key::new(key)))
                }
                // It may name anyone, which is more clients than are followed up.
                None => keys.values = vec![Key::new(request.path); MAX_VALUES + 1],
            },
            Kind::VerifiedClaim(path) | Kind::Property(path) => {
                property(path).into_iter().for_each(|value| claim::add_verified(&mut keys, value))
            }
            Kind::UnverifiedClaim(path) => {
                for (index, token) in request.bearer_tokens().enumerate() {
                    claim::add_unverified(&mut keys, token, path);
                    keys.is_list &= index == 0;
                }
            }
            Kind::Address(networks) => {
                let client = request.address().and_then(|ip| networks.client(ip));
                keys.add(Key::new(client.unwrap_or_default().into_bytes()));
            }
            Kind::Peer => {
                let name = property(b"connection\0uri_san_peer_certificate")
                    // An Istio waypoint ends mTLS on an earlier listener, which hands this on.
                    .or_else(|| property(b"filter_state\0io.istio.peer_principal"))
                    .or_else(|| property(b"connection\0dns_san_peer_certificate"))
                    .or_else(|| property(b"connection\0subject_peer_certificate"));
                keys.add(Key::new(name.unwrap_or_default()));
            }
            Kind::Query(name) => keys.add_pairs(Pairs::Query, request.query, name),
            Kind::Cookie(name) => {
                for line in request.headers.all("cookie") {
                    keys.add_pairs(Pairs::Cookies, line, name);
                }
            }
            Kind::All(sources) => {
                let each = Vec::from_iter(sources.iter().map(|source| source.keys(request)));
                keys.values = combine(&each, false);
                if each.iter().any(|keys| !keys.parts.is_empty()) {
                    keys.parts = combine(&each, true);
                    // A long list is its issuer's doing, and no padding.
                    keys.has_more_parts = keys.parts.len() > MAX_COMBINED_PARTS
                        && each.iter().any(|keys| !keys.is_list && !keys.parts.is_empty());
                }
            }
        }
        keys
    }

    /// What this source finds in the requests of the client that a config calls `text`.
    pub fn keys_named(&self, text: &str) -> Vec<Key<'static>> {
        let text = text.trim_ascii();
        let owned = |text: &[u8]| Key::new(text.to_vec());
        match &self.kind {
            Kind::Header(name) => {
                let (key, mut keys) =
                    (owned(&header_key(name, text.as_bytes()).text), Keys::default());
                if !credential::is_in(name) {
                    return vec![key];
                }
                // A signer may be named in quotes, as its requests do, but without their signature.
                let is_alone = !key.text.contains(&b',') && key.text.ends_with(b"\"");
                let signed = [&key.text, &b",mac=0"[..]].concat();
                let signers = if is_alone { credential::signers(&signed, 1) } else { Vec::new() };
                keys.add_credential(key);
                signers.into_iter().for_each(|signer| keys.add(Key::new(signer)));
                keys.values
            }
            Kind::Address(networks) => {
                Vec::from_iter(networks.client_named(text).map(|text| owned(text.as_bytes())))
            }
            Kind::Path(_) => vec![Key::new(path::literal(text.as_bytes()))],
            Kind::VerifiedClaim(_) | Kind::Property(_) => {
                let is_whole = text.parse::<i128>().is_ok_and(|number| number.to_string() == text);
                let number = serde_json::from_str::<f64>(text).ok().filter(|_| is_whole);
                let number = number.map(|number| claim::scalar(number.to_le_bytes().into()));
                let number = number.filter(|key| key.rounded || *key.text != *text.as_bytes());
                [owned(text.as_bytes())].into_iter().chain(number).collect()
            }
            Kind::All(parts) => {
                let texts = separate(text);
                let named = |(part, text): (&Self, &String)| Keys {
                    values: part.keys_named(text),
                    ..Keys::default()
                };
                match texts.len() == parts.len() {
                    true => combine(&Vec::from_iter(parts.iter().zip(&texts).map(named)), false),
                    false => Vec::new(),
                }
            }
            _ => vec![owned(text.as_bytes())],
        }
    }
}

fn header_key<'r>(name: &str, sent: &'r [u8]) -> Key<'r> {
    let text = match name {
        name if credential::is_in(name) => credential::usual(sent),
        ":authority" => host_name(sent).into(),
        _ => return Key::new(sent),
    };
    Key { as_sent: (*text != *sent).then_some(sent), ..Key::new(text) }
}

/// Joins one value of each source with `|`, escaped so that no two combinations read the same.
/// It stops at one too many.
fn combine(sources: &[Keys], with_parts: bool) -> Vec<Key<'static>> {
    let most = if with_parts { MAX_COMBINED_PARTS } else { MAX_VALUES };
    let mut keys = vec![Key::default()];
    for found in sources {
        let values = || found.all().take(if with_parts { usize::MAX } else { found.values.len() });
        let pairs = keys.iter().flat_map(|key| values().map(move |value| (key, value)));
        let joined = pairs.take(most + 1).map(|(key, value)| {
            let mut text = key.text.to_vec();
            text.extend((!text.is_empty()).then_some(b'|'));
            for byte in value.text.trim_ascii() {
                text.extend(b"|\\".contains(byte).then_some(b'\\'));
                text.push(*byte);
            }
            Key { rounded: key.rounded || value.rounded, ..Key::new(text) }
        });
        keys = joined.collect();
    }
    keys
}

/// Undoes [`combine`].
fn separate(text: &str) -> Vec<String> {
    let (mut parts, mut part, mut letters) = (Vec::new(), String::new(), text.chars().peekable());
    while let Some(letter) = letters.next() {
        match letter {
            '|' => parts.push(std::mem::take(&mut part)),
            '\\' => part.push(letters.next_if(|next| "|\\".contains(*next)).unwrap_or(letter)),
            _ => part.push(letter),
        }
    }
    parts.push(part);
    parts
}
