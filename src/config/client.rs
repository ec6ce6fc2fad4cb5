//! Who a client is, and the terms it gets.

use super::{List, Map, Period, Rate};
use crate::units::{Tokens, tokens};

/// What a client may use. A field left out is inherited: override, then plan, then `client`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms<'a> {
    pub rate: Option<Rate>,
    pub burst: Option<u64>,
    pub windows: Option<&'a [Rate]>,
    pub max_in_flight: Option<u16>,
    pub weight: Option<f64>,
    pub priority: Option<Priority>,
}

/// Declares a section that also holds a quota, and the [`Terms`] that `$more` names.
macro_rules! section_with_quota {
    ($(#[$meta:meta])* $name:ident { $($fields:tt)* } $($(#[$about:meta])* $more:ident: $type:ty,)*) => {
        section! {
            $(#[$meta])* $name {
                $($fields)*
                /// Each client's sustained rate.
                pub rate: Option<$crate::config::Rate>,
                /// Requests allowed at once; 0 blocks. Default: the count in `rate`.
                pub burst: Option<u64>,
                /// Caps such as `"1000/h"`: at most that count in each period, aligned to UTC.
                pub windows: Option<Vec<$crate::config::Rate>>,
                /// A cap on each client's requests in flight.
                pub max_in_flight: Option<u16>,
                $($(#[$about])* pub $more: $type,)*
            }
        }

        impl $name {
            pub fn terms(&self) -> Terms<'_> {
                let quota = Terms {
                    rate: self.rate,
                    burst: self.burst,
                    windows: self.windows.as_deref(),
                    max_in_flight: self.max_in_flight,
                    ..Terms::default()
                };
                Terms { $($more: self.$more,)* ..quota }
            }
        }
    };
}

/// Declares a section that also holds all of [`Terms`].
macro_rules! section_with_terms {
    ($($section:tt)*) => {
        $crate::config::client::section_with_quota! {
            $($section)*
            /// The size of the fair share, relative to other clients. Default: 1.
            weight: Option<f64>,
            /// What is shed first in an overload. Default: `normal`.
            priority: Option<Priority>,
        }
    };
}
pub(super) use {section_with_quota, section_with_terms};

impl Terms<'_> {
    /// These terms, with gaps filled from `base`. A new rate brings its own default burst.
    pub fn over(self, base: Self) -> Self {
        Self {
            rate: self.rate.or(base.rate),
            burst: if self.rate.is_some() { self.burst } else { self.burst.or(base.burst) },
            windows: self.windows.or(base.windows),
            max_in_flight: self.max_in_flight.or(base.max_in_flight),
            weight: self.weight.or(base.weight),
            priority: self.priority.or(base.priority),
        }
    }

    pub fn blocks(&self) -> bool {
        self.burst == Some(0)
    }

    /// Each bucket's rate and size: that of `rate` and `burst`, then the windows.
    pub fn buckets(&self) -> impl Iterator<Item = (Rate, Tokens)> {
        let sized = |rate: &Rate| (*rate, rate.default_burst());
        let main = self.rate.as_ref().map(sized);
        let main =
            main.map(|(rate, size)| (rate, self.burst.map_or(size, |burst| tokens(burst as f64))));
        main.into_iter().chain(self.windows.unwrap_or_default().iter().map(sized))
    }

    /// The periods of each of [`Self::buckets`]. One that has none refills steadily.
    pub fn periods(&self) -> impl Iterator<Item = Option<Period>> {
        let windows = self.windows.unwrap_or_default().iter().map(|window| Period::of(*window));
        self.rate.map(|_| None).into_iter().chain(windows)
    }

    /// The name of the first field that sets a quota.
    pub fn quota_field(&self) -> Option<&'static str> {
        let fields = [
            ("rate", self.rate.is_some()),
            ("burst", self.burst.is_some()),
            ("windows", self.windows.is_some()),
            ("max_in_flight", self.max_in_flight.is_some()),
        ];
        fields.into_iter().find_map(|(name, set)| set.then_some(name))
    }
}

choice! {
    Priority {
        /// Shed first.
        Sheddable = "sheddable",
        /// Shed once no sheddable traffic is left.
        #[default]
        Normal = "normal",
        /// Shed last.
        Critical = "critical",
    }
}

section_with_terms! {
    Client {
        /// Where a client's key comes from, tried in order.
        pub key: Vec<KeySource>,
        /// What happens to a request with no key. Default: `anonymous`.
        pub missing: Missing,
        /// Terms for the bucket that requests with no key share. Default: a client's.
        pub anonymous: Plan,
    }
}

choice! {
    Missing {
        /// They share one bucket.
        #[default]
        Anonymous = "anonymous",
        /// They are rejected.
        Deny = "deny",
        /// They are unlimited, but for the ceiling.
        Allow = "allow",
    }
}

section_with_terms! {
    /// The terms a client gets. A field left out is inherited: override, then plan, then `client`.
    Plan {}
}

section! {
    Plans {
        /// Where the plan's name comes from, tried in order.
        pub from: Vec<KeySource>,
        /// Terms by plan name. A name not listed gets the terms in `client`.
        pub terms: Map<Plan>,
    }
}

section_with_terms! {
    Override {
        /// The client's key.
        pub key: Option<String>,
        /// The key's digest, from `tidegate digest`, which keeps the key out of the config.
        pub digest: Option<String>,
        /// The source the key belongs to. Required when the config has more than one.
        pub source: Option<KeySource>,
        /// The entry of `limits` whose terms it changes. Default: the client's own terms.
        pub limit: Option<String>,
    }
}

section! {
    /// One source of a key.
    KeySource {
        /// A request header.
        pub header: Option<String>,
        /// A claim that Envoy's `jwt_authn` verified: one name, or a list for a nested claim.
        pub jwt_claim: Option<List<String>>,
        /// With `jwt_claim`: the provider's `payload_in_metadata`. Default: `payload`.
        pub metadata_key: Option<String>,
        /// A claim from a bearer token that nobody checked. Callers can forge it.
        pub unverified_jwt_claim: Option<List<String>>,
        /// The client address as Envoy worked it out.
        pub address: Option<Address>,
        /// The URI SAN, DNS SAN or subject of the mTLS peer.
        pub peer_identity: bool,
        /// A query parameter.
        pub query: Option<String>,
        /// A cookie.
        pub cookie: Option<String>,
        /// The `{name}` segments of a path template, or the whole path if the template names none.
        pub path: Option<String>,
        /// Dynamic metadata that a filter in front set: its namespace, then the field's path.
        pub metadata: Option<List<String>>,
        /// A string in the filter state that a filter in front set.
        pub filter_state: Option<String>,
        /// Several sources together; each must be present.
        pub all: Vec<KeySource>,
        /// Show the key itself in the status view. Default: true only for claims, addresses and peers.
        pub show: Option<bool>,
    }
}

section! {
    Address {
        /// IPv4 addresses that share this many leading bits are one client. Default: 32.
        pub ipv4_prefix: Option<u8>,
        /// The same for IPv6. Default: 64.
        pub ipv6_prefix: Option<u8>,
        /// Your own /96 prefixes that IPv4 callers are translated into. The standard ones are known.
        pub nat64_prefix: List<String>,
    }
}

/// The name under which Envoy hands over a request header.
pub fn envoy_header(name: &str) -> String {
    match name.eq_ignore_ascii_case("host") {
        true => ":authority".into(),
        false => name.to_ascii_lowercase(),
    }
}

impl KeySource {
    /// Whether a caller can make up values, unless a filter in front checks them.
    pub fn can_be_invented(&self) -> bool {
        let given = self.jwt_claim.is_some()
            || self.peer_identity
            || self.address.is_some()
            || self.is_set_by_filter();
        !given && (self.all.is_empty() || self.all.iter().any(Self::can_be_invented))
    }

    fn is_set_by_filter(&self) -> bool {
        self.metadata.is_some() || self.filter_state.is_some()
    }

    /// Names the source, such as `header:x-client-id`. Keys with different labels never collide.
    pub fn label(&self) -> String {
        let claim = |path: &List<String>| path.0.join(">");
        if let Some(name) = &self.header {
            format!("header:{}", envoy_header(name))
        } else if let Some(path) = &self.jwt_claim {
            match self.metadata_key() {
                "payload" => format!("jwt_claim:{}", claim(path)),
                provider => format!("jwt_claim@{provider}:{}", claim(path)),
            }
        } else if let Some(path) = &self.unverified_jwt_claim {
            format!("unverified_jwt_claim:{}", claim(path))
        } else if let Some(name) = &self.query {
            format!("query:{name}")
        } else if let Some(name) = &self.cookie {
            format!("cookie:{name}")
        } else if let Some(template) = &self.path {
            format!("path:{}", template.trim())
        } else if let Some(path) = &self.metadata {
            format!("metadata:{}", claim(path))
        } else if let Some(name) = &self.filter_state {
            format!("filter_state:{name}")
        } else if self.address.is_some() {
            "address".into()
        } else if self.peer_identity {
            "peer_identity".into()
        } else {
            self.all.iter().map(Self::label).collect::<Vec<_>>().join("+")
        }
    }

    pub fn metadata_key(&self) -> &str {
        self.metadata_key.as_deref().unwrap_or("payload")
    }

    /// Whether the status view may show this source's keys as text.
    pub fn shown(&self) -> bool {
        let may_be_secret =
            [&self.header, &self.query, &self.cookie, &self.path].iter().any(|it| it.is_some())
                || self.is_set_by_filter();
        self.show.unwrap_or_else(|| !may_be_secret && self.all.iter().all(Self::shown))
    }
}
