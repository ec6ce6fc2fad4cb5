//! What the tests share. The lab starts each Envoy; [`Running`] and [`Limiter`] are how a test
//! talks to it, whether it came from a [`Setup`], joined a [`fleet`] or was given [`istio`] manifests.

mod call;
mod command;
pub mod completions;
pub mod fleet;
mod flow;
pub mod istio;
mod limiter;
#[path = "../../src/testing/property.rs"]
mod property;
mod proxy;
mod running;
pub mod saboteur;
pub mod xds;

pub use anyhow::Result;
pub use call::{Call, KEY, by, nobody};
pub use command::{TOKEN, assert_says, tidegate, with_token};
pub use flow::Tally;
pub use limiter::Limiter;
pub use property::for_all;
pub use proxy::{Proxy, Setup, filter};
pub use running::Running;
pub use serde_json::{Value, json};
pub use tidegate_lab::config::{self, Build, Listener, Plugin, UPSTREAM, merge};
pub use tidegate_lab::upstream::{Settings, script};

use std::fmt::Debug;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(45);

/// A config whose clients, named by [`KEY`], get `burst` requests and no refill that a test could see.
pub fn allowing(burst: u32) -> Value {
    json!({"client": {"key": [{"header": KEY}], "rate": "1/day", "burst": burst}})
}

/// A config with keys and no quota, and whatever `more` adds.
pub fn keyed(more: Value) -> Value {
    merge(json!({"client": {"key": [{"header": KEY}]}}), more)
}

/// A ceiling that nothing moves.
pub fn pinned(rate: impl Into<Value>, burst: u32) -> Value {
    json!({"ceiling": {"rate": rate.into(), "burst": burst}, "adapt": {"policy": "off"}})
}

/// Three requests for each client, under a ceiling that moves between 200 and 1,000 in one step.
pub fn restless() -> Value {
    let adapt = json!({
        "policy": "step", "interval": "300ms", "min_samples": 3, "latency_p95": "5s",
        "tighten": 0.2, "relax": 5, "healthy_intervals": 1,
    });
    merge(allowing(3), json!({"ceiling": {"min": 200, "max": 1000}, "adapt": adapt}))
}

/// An upstream that serves `workers` requests every `service_ms`.
pub fn serving(workers: usize, service_ms: f64) -> Settings {
    Settings { workers, service_ms, ..Settings::default() }
}

pub async fn pause(seconds: f64) {
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
}

/// Polls until `holds`. A failure shows the last value seen.
pub async fn until<T: Debug>(
    what: &str,
    mut read: impl AsyncFnMut() -> Result<T>,
    holds: impl Fn(&T) -> bool,
) -> Result<T> {
    let began = Instant::now();
    loop {
        let value = read().await?;
        if holds(&value) {
            return Ok(value);
        }
        assert!(began.elapsed() < PATIENCE, "waiting for {what}; last saw {value:?}");
        pause(0.03).await;
    }
}
