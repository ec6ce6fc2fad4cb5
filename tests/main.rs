//! The built module in real Envoys. `make test` builds and installs what these tests need.

mod envoy;
mod fleet;
mod istio;
mod monitoring;
mod upgrade;
