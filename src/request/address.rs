//! Client addresses: the IPv4 callers inside IPv6 addresses, and the network that is one client.

use crate::config::{Address, address_range};
use ipnet::IpNet;
use std::net::{IpAddr, Ipv4Addr};

/// Knows which IPv6 addresses stand for an IPv4 caller.
#[derive(Clone, Default, PartialEq)]
pub struct Translation {
    /// The operator's own /96 prefixes.
    prefixes: Vec<IpNet>,
}

impl Translation {
    pub fn new<'a>(configs: impl IntoIterator<Item = &'a Address>) -> Self {
        let texts = configs.into_iter().flat_map(|config| &config.nat64_prefix.0);
        Self { prefixes: texts.filter_map(|text| address_range(text)).collect() }
    }

    /// The IPv4 address that `ip` was translated from, or else `ip`.
    pub fn caller(&self, ip: IpAddr) -> IpAddr {
        let IpAddr::V6(v6) = ip else {
            return ip;
        };
        let last = v6.to_bits() as u32;
        let bits = match v6.segments() {
            // Mapped, and translated by SIIT (RFC 2765) or NAT64 (RFC 6052).
            [0, 0, 0, 0, 0, 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => last,
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => last,
            // NAT64 for local use (RFC 8215). Under a prefix shorter than /96 it ends in zeroes.
            [0x64, 0xff9b, 1, ..] if last << 8 != 0 => last,
            // Teredo (RFC 4380) shares its /64 between all the callers of one server.
            [0x2001, 0, ..] => !last,
            _ if self.prefixes.iter().any(|prefix| prefix.contains(&ip)) => last,
            _ => return ip,
        };
        Ipv4Addr::from_bits(bits).into()
    }
}

/// Groups addresses into clients.
#[derive(PartialEq)]
pub struct Networks {
    ipv4_prefix: u8,
    ipv6_prefix: u8,
    translation: Translation,
}

impl Networks {
    pub fn new(config: &Address) -> Self {
        Self {
            ipv4_prefix: config.ipv4_prefix.unwrap_or(32),
            ipv6_prefix: config.ipv6_prefix.unwrap_or(64),
            translation: Translation::new([config]),
        }
    }

    /// The text of the client that `ip` belongs to.
    pub fn client(&self, ip: IpAddr) -> Option<String> {
        let ip = self.translation.caller(ip);
        let prefix = match ip {
            IpAddr::V4(_) => self.ipv4_prefix,
            // Wherever in it the IPv4 address lies, each is one caller.
            IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 1, ..]) => 128,
            IpAddr::V6(_) => self.ipv6_prefix,
        };
        let network = IpNet::new(ip, prefix).ok()?.trunc();
        Some(if prefix == network.max_prefix_len() { ip.to_string() } else { network.to_string() })
    }

    /// The one client that holds all of the address or range in `text`.
    pub fn client_named(&self, text: &str) -> Option<String> {
        let range = address_range(text.trim())?;
        self.client(range.network())
            .filter(|first| self.client(range.broadcast()).as_ref() == Some(first))
    }
}
