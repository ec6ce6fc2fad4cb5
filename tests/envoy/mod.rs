//! The built module in a real Envoy: `$ENVOY`, with `dist/tidegate.wasm`. Run it with `make test-envoy`.
//!
//! Envoy compiles the module on every start, so one test often loads several limiters.
//! Tests marked `#[ignore]` are the long ones, which `make soak` runs.

mod auto;
mod costs;
mod exactness;
mod faults;
mod hostile;
mod in_flight;
mod keys;
mod lease;
mod limits;
mod llm;
mod mixed;
mod operators;
mod orders;
mod outcomes;
mod overload;
mod page;
mod protocols;
mod queue;
mod readings;
mod redirects;
mod removal;
mod replies;
mod rules;
mod soak;
mod step;
mod updates;
mod windows;
