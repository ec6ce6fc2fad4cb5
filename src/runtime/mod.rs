//! What runs in a proxy: the filter, the controller service and the status view.

mod checkpoint;
pub mod controller;
pub(crate) mod election;
pub mod filter;
pub(crate) mod gate_list;
mod history;
pub mod limiter;
pub mod naming;
pub mod native;
pub mod operator;
pub mod refused_config;
pub(crate) mod registry;
pub mod service;
pub mod status;

/// How often a root ticks, by what it is doing.
pub mod tick {
    use crate::units::{Seconds, seconds};

    /// Queued requests are released on the tick, so this is how even their stream is.
    pub const QUEUEING: Seconds = seconds(0.003);
    /// Samples reach the controller, and its limits the workers, within two of these.
    pub const BUSY: Seconds = seconds(0.025);
    /// An idle controller notices new traffic within this.
    pub const CONTROLLING: Seconds = seconds(0.1);
    /// Just often enough to keep a config from lapsing, and to notice a lease that has.
    pub const IDLE: Seconds = seconds(0.45);
    /// While another root does that. Should it go, this one wakes before the limiter seems removed.
    pub const DORMANT: Seconds = seconds(2.0);
}
