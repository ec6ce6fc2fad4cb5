//! The upstream's condition as a person or a load script sets it.

use crate::model::{Call, Phase, Pool};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The default serves 600 requests a second.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub workers: usize,
    /// The mean time a request spends on a worker.
    pub service_ms: f64,
    /// The share of requests answered 500.
    pub error_share: f64,
    /// A request that finds this many waiting is answered 503 at once.
    pub queue_bound: Option<usize>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { workers: 12, service_ms: 20.0, error_share: 0.0, queue_bound: None }
    }
}

impl Settings {
    pub(super) fn pools(self) -> Result<Vec<Pool>> {
        ensure!(self.workers > 0, "workers must be at least 1");
        ensure!((0.0..=60_000.0).contains(&self.service_ms), "service_ms must be from 0 to 60000");
        ensure!((0.0..=1.0).contains(&self.error_share), "error_share must be from 0 to 1");
        Ok(vec![Pool::steady(Phase {
            slowdown: self.service_ms / 1e3 / Call::USUAL_TIME.mean,
            error_share: self.error_share,
            queue_bound: self.queue_bound,
            ..Phase::healthy(self.workers)
        })])
    }
}
