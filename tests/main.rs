//! The built module in real Envoys. `make test` builds and installs what these tests need.

/// Gives every test here a prefix, by which make leaves them out of the other crates' run.
#[path = "."]
mod system {
    mod envoy;
    mod fleet;
    mod istio;
    mod monitoring;
    mod native;
    mod upgrade;
}
