//! What clients are told.

use super::Map;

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
        Ietf = "ietf",
        /// Envoy's `x-ratelimit-limit`, `-remaining` and `-reset`.
        Envoy = "envoy",
        /// Spring Cloud Gateway's four `X-RateLimit-*` headers.
        Spring = "spring",
        /// No headers.
        None = "none",
    }
}

section! {
    Rejection {
        /// From 400 to 599. Default: 429.
        pub status: Option<u16>,
        /// Sent as plain text in place of the problem document.
        pub body: Option<String>,
        /// Extra headers. They replace Tidegate's own of the same name; an empty value removes one.
        pub headers: Map<String>,
    }
}
