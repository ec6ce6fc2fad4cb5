//! What clients are told.

use super::{Map, rendered};

section! {
    Response {
        /// The headers that describe a client's quota. Default: `ietf`.
        pub dialect: Dialect,
        /// The reply to a client over its quota.
        pub quota: Rejection,
        /// The reply when the upstream has no room.
        pub capacity: Rejection,
        /// The reply to a request with no key, when `client.missing` is `deny`.
        pub missing_key: Rejection,
    }
}

choice! {
    Dialect {
        /// `RateLimit` and `RateLimit-Policy`.
        #[default]
        Ietf,
        /// Envoy's `x-ratelimit-limit`, `-remaining` and `-reset`.
        Envoy,
        /// Spring Cloud Gateway's four `X-RateLimit-*` headers.
        Spring,
        /// No headers.
        None,
    }
}

section! {
    Rejection {
        /// From 400 to 599. Default: 429.
        #[serde(deserialize_with = "rendered::scalar")]
        pub status: Option<u16>,
        /// Sent as plain text in place of the problem document.
        pub body: Option<String>,
        /// Extra headers. They replace Tidegate's own of the same name; an empty value removes one.
        pub headers: Map<String>,
    }
}
