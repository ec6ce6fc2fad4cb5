//! The Tidegate limiter. It has no clock and does no I/O: time and the host are arguments.
//!
//! Each module uses only those declared above it.
#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)
)]

pub mod units;

pub mod host;

pub mod metric_families;

mod telemetry;

pub mod config;

pub mod request;

mod store;

pub mod measure;

pub mod admit;

mod policy;

mod fleet;

pub mod runtime;

#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

pub use telemetry::{count_panic, printable};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
