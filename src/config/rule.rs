//! Rules: which requests get other treatment.

use super::client::section_with_terms;
use super::{KeySource, List, Priority, Terms};

section_with_terms! {
    /// A rule with a key or a quota has buckets of its own; any other charges the client's.
    Rule {
        /// Required. Appears in metrics, logs and rate-limit headers.
        pub name: String,
        /// Every condition given must hold. Default: every request.
        pub matches as "match": Match,
        /// Never reject or sample these requests.
        pub exempt: bool,
        /// Count what the rule's own limits would refuse, and enforce as if the rule were not there.
        pub shadow: bool,
        /// Key sources to use in place of `client.key`.
        pub key: Vec<KeySource>,
        /// Tokens that one request takes, from its quotas and from the ceiling. It may be 0. Default: 1.
        pub cost: Option<u32>,
    }
}

section! {
    /// Each condition takes one value or a list, of which any may match.
    Match {
        /// Envoy's route name.
        pub route: List<String>,
        /// The host, without port. `*.example.com` matches subdomains.
        pub host: List<String>,
        /// The method.
        pub method: List<String>,
        /// The whole path, ignoring case. `{name}` or `*` is one segment, and a final `**` is any number.
        pub path: List<String>,
        /// The start of the path, ignoring case.
        pub path_prefix: List<String>,
        /// A request header.
        pub header: Option<HeaderMatch>,
        /// The client address as Envoy worked it out: an address or a range such as `10.0.0.0/8`.
        pub address: List<String>,
    }
}

section! {
    HeaderMatch {
        /// The header's name.
        pub name: String,
        /// Its exact value. Default: any.
        pub value: List<String>,
    }
}

impl Rule {
    pub fn has_own_buckets(&self) -> bool {
        !self.key.is_empty() || self.terms().quota_field().is_some()
    }
}

/// Reads an address or a range of them.
pub fn address_range(text: &str) -> Option<ipnet::IpNet> {
    text.parse().ok().or_else(|| text.parse::<std::net::IpAddr>().ok().map(Into::into))
}
