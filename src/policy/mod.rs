//! How a gate's limits move. A policy lives in the controller's own memory, and decides outside any swap.

mod auto;
pub mod journal;
pub mod newcomers;
mod step;

pub use auto::Learned;

use crate::admit::gate::limits::Published;
use crate::config::{self, Config};
use crate::measure::flights::MAX_BOUNDS;
use crate::measure::samples::Samples;
use crate::measure::upstream_stats::Reading;
use crate::units::{Seconds, TokenRate};
use journal::Cause;

/// What one step of a policy learns of an upstream.
#[derive(Default)]
pub struct Observation {
    pub now: Seconds,
    pub wall_clock: Seconds,
    /// Since the last step.
    pub elapsed: Seconds,
    pub seen: Samples,
    /// The requests that wait in the proxy for each bound.
    pub waiting: [u32; MAX_BOUNDS],
    /// The share of the ceiling's burst that is spent.
    pub burst_used: f64,
    pub stats: Option<Reading>,
    /// Over the last few seconds.
    pub latency_p95: Option<Seconds>,
    pub error_rate: Option<f64>,
}

/// The values of the gauge `state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Condition {
    /// Nothing is being held back.
    #[default]
    Open,
    /// The ceiling's rate is refusing requests.
    AtCeiling,
    /// The upstream is queueing, and requests in flight are bounded.
    Overloaded,
    /// Errors are holding traffic back.
    Failing,
}

impl Condition {
    pub const NAMES: [&str; 4] = ["open", "at_ceiling", "overloaded", "failing"];
}

/// Why nothing is held back although a target is exceeded: the values of the gauge `unrelieved`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unrelieved {
    /// Holding requests back was tried, and did not help.
    NoEffect = 1,
    /// Too few requests show the trouble, or too few clients, for it to be overload.
    NoEvidence,
    /// The policy is `off`, or the limiter is in shadow mode.
    Disabled,
}

impl Unrelieved {
    pub const NAMES: [&str; 3] = ["no_effect", "no_evidence", "disabled"];
}

/// What a policy says of its upstream.
#[derive(Clone, Copy, Default)]
pub struct Report {
    pub condition: Condition,
    /// The rate that its bounds let through, while they hold the upstream at what it can deliver.
    pub capacity: Option<(TokenRate, Cause)>,
    pub normal_latency: Option<Seconds>,
    /// Why a target that is exceeded may be leading to nothing.
    pub excuse: Option<Unrelieved>,
    /// Whether it must go on being stepped though no requests come.
    pub pending: bool,
}

pub trait Policy {
    /// Takes in what has been seen. Returns the ceiling's new rate, if that should move.
    fn step(
        &mut self,
        config: &Config,
        rate: TokenRate,
        seen: &Observation,
    ) -> Option<(TokenRate, Cause)>;

    /// Adds to the limits whatever the policy sets besides the rate.
    fn restrict(&self, _config: &Config, _published: &mut Published) {}

    fn report(&self) -> Report;

    /// What the next leader should start from.
    fn learned(&self) -> Vec<Learned> {
        Vec::new()
    }
}

struct Off;

impl Policy for Off {
    fn step(&mut self, _: &Config, _: TokenRate, _: &Observation) -> Option<(TokenRate, Cause)> {
        None
    }

    fn report(&self) -> Report {
        Report { excuse: Some(Unrelieved::Disabled), ..Report::default() }
    }
}

/// The policy of this name, carrying on from what the last leader had learned and published.
pub fn resume(
    name: config::Policy,
    learned: &[Learned],
    published: Option<&Published>,
    now: Seconds,
) -> Box<dyn Policy> {
    match name {
        config::Policy::Auto => Box::new(auto::Auto::resume(learned, published, now)),
        config::Policy::Step => Box::new(step::Step::default()),
        config::Policy::Off => Box::new(Off),
    }
}
