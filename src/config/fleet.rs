//! Sharing limits between proxies.

use super::Duration;
use crate::units::{Seconds, seconds};

section! {
    Fleet {
        /// Required. The Envoy cluster that reaches Redis or Valkey.
        pub cluster: String,
        /// How many proxies to assume until Redis has first been reached. Default: 1.
        pub replicas: Option<u32>,
        /// A sync that takes longer has failed. Default: 500ms.
        pub timeout: Option<Duration>,
    }
}

impl Fleet {
    pub fn replicas(&self) -> u32 {
        self.replicas.unwrap_or(1)
    }

    pub fn timeout(&self) -> Seconds {
        self.timeout.map_or(seconds(0.5), Duration::seconds)
    }
}
