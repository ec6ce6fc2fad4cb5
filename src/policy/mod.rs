//! How a gate's limits move.

pub mod auto;
pub mod journal;
pub mod shares;
pub mod step;

use crate::host::Seconds;
use crate::measure::samples::Samples;
use crate::measure::upstream_stats::Reading;

/// What one step of a policy learns of an upstream.
pub struct Observation {
    pub now: Seconds,
    pub wall_clock: Seconds,
    /// Since the last step.
    pub elapsed: Seconds,
    pub samples: Samples,
    pub in_flight: u32,
    /// The requests in flight that are not held, and their mean age.
    pub load: f64,
    pub mean_age: Seconds,
    /// The share of the ceiling's burst that is spent.
    pub burst_used: f64,
    pub stats: Option<Reading>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    /// Nothing is being shed.
    Open,
    /// The ceiling's rate is refusing requests.
    AtCeiling,
    /// The upstream is queueing, and requests in flight are bounded.
    Overloaded,
    /// Errors are holding traffic back.
    Failing,
}

impl Condition {
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::AtCeiling => "at_ceiling",
            Self::Overloaded => "overloaded",
            Self::Failing => "failing",
        }
    }
}
