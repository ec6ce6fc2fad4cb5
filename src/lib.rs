//! The Tidegate limiter. It has no clock and does no I/O: time and the host are arguments.
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::indexing_slicing
    )
)]

pub mod config;
pub mod digest;
pub mod host;
pub mod memory_host;
pub mod status;
#[cfg(test)]
mod testing;
pub mod upstream_stats;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
