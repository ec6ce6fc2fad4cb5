//! Sharing limits between proxies.

section! {
    Fleet {
        /// Required. The Envoy cluster that reaches Redis or Valkey.
        pub cluster: String,
    }
}
