//! The Tidegate limiter. It has no clock and does no I/O: time and the host are arguments.
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)
)]

pub mod config;
mod control;
pub mod digest;
pub mod filter;
mod fleet;
pub mod gate;
pub mod host;
pub mod limiter;
pub mod memory_host;
pub mod request;
pub mod service;
mod shared;
pub mod status;
mod table;
mod telemetry;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
pub mod upstream_stats;

pub use telemetry::printable;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How often a root ticks, by what it is doing.
pub mod tick {
    use crate::host::Seconds;

    /// Queued requests are released on the tick, so this is how even their stream is.
    pub const QUEUEING: Seconds = 0.003;
    /// Samples reach the controller, and its limits the workers, within two of these.
    pub const BUSY: Seconds = 0.025;
    /// An idle controller notices new traffic within this.
    pub const CONTROLLING: Seconds = 0.1;
    /// Just often enough to keep a config from lapsing, and to notice a lease that has.
    pub const IDLE: Seconds = 0.45;
}
