//! Reading a request: its key, its path, and the rule that applies.

pub mod address;
mod caller;
mod claim;
mod credential;
pub mod digest;
pub mod header_map;
pub mod key;
mod pairs;
pub mod path;
mod protocol;
pub mod rules;
#[cfg(test)]
mod tests;

pub use caller::Caller;
pub use protocol::Protocol;

use crate::host::Host;
use pairs::Pairs;
use std::cell::{OnceCell, RefCell};
use std::net::{IpAddr, SocketAddr};

/// Header names, in lower case, with their raw values.
#[derive(Clone, Copy)]
pub struct Headers<'a>(pub &'a [(&'a [u8], &'a [u8])]);

impl<'a> Headers<'a> {
    pub fn all(self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |(key, _)| *key == name.as_bytes()).map(|(_, value)| *value)
    }

    pub fn get(self, name: &str) -> Option<&'a [u8]> {
        self.all(name).next()
    }

    pub fn number(self, name: &str) -> Option<u32> {
        str::from_utf8(self.get(name)?).ok()?.parse().ok()
    }
}

pub struct Request<'a> {
    pub headers: Headers<'a>,
    /// As the client sent it, without the query.
    pub path: &'a [u8],
    pub query: &'a [u8],
    /// False if a body follows the headers.
    complete: bool,
    host: &'a dyn Host,
    // Each property costs a call into the host, so it is read at most once, and only if needed.
    address: OnceCell<Option<IpAddr>>,
    route: OnceCell<Vec<u8>>,
    /// The other properties read so far, if they are [remembered](Self::remember_properties).
    properties: OnceCell<RefCell<Vec<Property>>>,
}

/// A path, and what the host has there.
type Property = (Vec<u8>, Option<Vec<u8>>);

impl<'a> Request<'a> {
    pub fn new(headers: Headers<'a>, complete: bool, host: &'a dyn Host) -> Self {
        let target = split_once(headers.get(":path").unwrap_or_default(), b'#').0;
        let (path, query) = split_once(target, b'?');
        Self {
            headers,
            path,
            query,
            complete,
            host,
            address: OnceCell::new(),
            route: OnceCell::new(),
            properties: OnceCell::new(),
        }
    }

    /// Worth its copies only where several limits may ask for one key or plan.
    pub fn remember_properties(&self) {
        self.properties.get_or_init(RefCell::default);
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        let Some(mut known) = self.properties.get().and_then(|it| it.try_borrow_mut().ok()) else {
            return self.host.property(path);
        };
        if let Some((_, value)) = known.iter().find(|(known, _)| known == path) {
            return value.clone();
        }
        let value = self.host.property(path);
        known.push((path.into(), value.clone()));
        value
    }

    pub fn address(&self) -> Option<IpAddr> {
        *self.address.get_or_init(|| {
            let text = self.host.property(b"source\0address")?;
            let socket: SocketAddr = str::from_utf8(&text).ok()?.parse().ok()?;
            Some(socket.ip().to_canonical())
        })
    }

    pub fn route(&self) -> &[u8] {
        self.route.get_or_init(|| self.host.property(b"xds\0route_name").unwrap_or_default())
    }

    pub fn method(&self) -> &'a [u8] {
        self.headers.get(":method").unwrap_or_default()
    }

    /// The methods that it asks a server to act on in place of its own.
    fn method_overrides(&self, found: &mut dyn FnMut(&[u8])) {
        for (name, line) in self.headers.0 {
            if matches!(*name, b"x-http-method-override" | b"x-http-method" | b"x-method-override")
            {
                line.split(|byte| *byte == b',').for_each(&mut *found);
            }
        }
        if self.method() == b"POST" {
            Pairs::Query.find(self.query, "_method", &mut |value, _| found(&value));
        }
    }

    pub fn authority(&self) -> &'a [u8] {
        self.headers.get(":authority").unwrap_or_default()
    }

    /// Whether it is a CORS preflight as browsers send them: with no body and no credentials.
    pub fn is_preflight(&self) -> bool {
        let has = |name| self.headers.get(name).is_some();
        self.method() == b"OPTIONS"
            && has("origin")
            && has("access-control-request-method")
            && self.complete
            && !(has("authorization") || has("cookie") || has("upgrade"))
    }

    /// Whether Envoy made this request itself, to follow the upstream's answer to an earlier one.
    pub fn is_redirected(&self) -> bool {
        // A client can send the header too, so it only says when to ask the host.
        self.headers.get("x-envoy-original-url").is_some()
            && self.host.property(b"filter_state\0num_internal_redirects").is_some()
    }

    pub fn is_retry(&self) -> bool {
        self.headers.number("x-envoy-attempt-count").is_some_and(|attempt| attempt > 1)
    }

    pub fn bearer_tokens(&self) -> impl Iterator<Item = &'a [u8]> {
        // Envoy joins repeated Authorization headers with commas.
        let lines = self.headers.all("authorization");
        lines.flat_map(|line| line.split(|byte| *byte == b',')).filter_map(|value| {
            let (scheme, token) = split_once(value.trim_ascii(), b' ');
            scheme.eq_ignore_ascii_case(b"bearer").then(|| token.trim_ascii())
        })
    }
}

/// What is before and after the first `separator`; without one, everything is before.
pub fn split_once(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut parts = bytes.splitn(2, |byte| *byte == separator);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// The authority in lower case, without its port or a final dot.
fn host_name(authority: &[u8]) -> Vec<u8> {
    let host = match authority.starts_with(b"[") {
        true => authority.split_inclusive(|byte| *byte == b']').next().unwrap_or_default(),
        false => split_once(authority, b':').0,
    };
    host.strip_suffix(b".").unwrap_or(host).to_ascii_lowercase()
}
