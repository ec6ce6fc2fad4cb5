//! What `tidegate client` and `tidegate ceiling` say to the status listener. It holds no key.

use crate::units::{Seconds, seconds};
use serde::{Deserialize, Serialize};

/// The variable that both the VM and the command read.
pub const TOKEN_VARIABLE: &str = "TIDEGATE_ADMIN_TOKEN";
/// The header of a POST that holds a [`Command`]. Envoy shows a filter no body while it holds the request.
pub const COMMAND_HEADER: &str = "x-tidegate-command";
pub const MAX_COMMAND_BYTES: usize = 2048;
pub const LONGEST: Seconds = seconds(31.0 * 86_400.0);
/// Its digest shows whether two secrets are the same.
pub const PROBE: &[u8] = b"tidegate probe";

/// It is sent again for as long as the reply is 202.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    /// Random, so that a command that is sent again is carried out once.
    pub id: u64,
    /// `sources`, `digest_key`, `neighbours`, `show`, `reset`, `block`, `grant` or `ceiling`.
    pub action: String,
    pub limiter: String,
    pub source: String,
    /// For `neighbours`, the number of a set of the client table.
    pub digest: u64,
    /// A limit's name as in the `RateLimit` header, or empty.
    pub limit: String,
    pub amount: f64,
    /// In seconds. Zero lifts a block or a cap.
    pub lasts: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub error: Option<String>,
    /// Each key source's label, and as much of its JSON as decides how keys are spelt.
    pub sources: Vec<[String; 2]>,
    /// The digest of [`PROBE`].
    pub probe: u64,
    /// What the listener's VM digests keys with.
    pub digest_key: Option<[u64; 2]>,
    /// The clients in the set that was asked for.
    pub neighbours: Vec<u64>,
    /// As it was before the command.
    pub client: ClientReport,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ClientReport {
    /// Whether the client table holds it.
    pub seen: bool,
    /// The plan whose terms these are. An empty name stands for no plan.
    pub plan: String,
    /// Whether its last request named that plan. If not, the plan only fits its buckets best.
    pub plan_is_known: bool,
    pub has_override: bool,
    pub blocked_by_config: bool,
    pub weight: f64,
    pub priority: String,
    pub limits: Vec<LimitReport>,
    /// Those whose key is `"everyone"`.
    pub shared_limits: Vec<LimitReport>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LimitReport {
    pub name: String,
    pub size: f64,
    pub left: f64,
    /// Tokens a second. Null for a cap on requests in flight.
    pub rate: Option<f64>,
    /// For a window, the seconds for which its size stands in the config.
    pub period: Option<f64>,
    pub full_in: f64,
    /// What is left of a grant.
    pub granted: Option<f64>,
}
