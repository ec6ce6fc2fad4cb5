//! The dynamic-module adapter: the limiter as a shared library that Envoy loads.
//!
//! Envoy gives such a module no timer, no shared data and no metrics named at run time, so those
//! are made here. Each worker has a root of its own, as under proxy-wasm.
#![deny(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)
)]

#[allow(unsafe_code)]
mod abi;
mod clock;
mod envoy;
mod guard;
mod host;
mod main_thread;
mod metrics;
mod plugin;
mod property;
mod root;
mod shared_data;
mod stream;
