//! What the real-Envoy lab and the simulator share, so that their figures compare.
//!
//! A driver takes a [`Scenario`], sends its [`schedule`] through a proxy to an [`Upstream`],
//! notes each [`Attempt`], and asks the [`Record`] for its [`Score`] and timeline.
//! Times are seconds from the start of the run, and rates are per second.

pub mod catalog;
mod curve;
mod oracle;
mod record;
mod scenario;
mod schedule;
mod score;
mod service;
mod timing;
mod upstream;

pub use curve::Curve;
pub use record::{Attempt, Outcome, Record, Step, percentile};
pub use scenario::{Arrivals, Call, Group, Kind, Numbers, Retries, Role, Scenario, Scoring};
pub use schedule::{Request, schedule};
pub use score::Score;
pub use service::{Phase, RateLimit, Service};
pub use timing::Timing;
pub use upstream::{Reply, Upstream};

/// The header that carries [`Request::id`].
pub const CLIENT_HEADER: &str = "x-client-id";
