//! What the real-Envoy lab and the simulator share, so that their figures compare.
//!
//! A driver takes a [`Scenario`], sends its [`schedule`] through a proxy to an [`Upstream`],
//! notes each [`Attempt`], and asks the [`Record`] for its [`Score`] and timeline.
//! Times are seconds from the start of the run, and rates are per second.

mod call;
pub mod catalog;
mod curve;
mod oracle;
mod pool;
mod record;
mod scenario;
mod schedule;
mod score;
mod target;
mod timing;
mod upstream;

pub use call::{Body, Call, Cancels, Job, Time, grpc_status};
pub use curve::Curve;
pub use pool::{Order, Phase, Pool, RateLimit};
pub use record::{Attempt, Outcome, Record, Step, percentile};
pub use scenario::{Arrivals, Group, Numbers, Retries, Role, Scenario, Scoring};
pub use schedule::{Request, schedule};
pub use score::Score;
pub use target::Target;
pub use timing::Timing;
pub use upstream::{Reply, Stage, Upstream};

/// The header that carries [`Request::id`].
pub const CLIENT_HEADER: &str = "x-client-id";
