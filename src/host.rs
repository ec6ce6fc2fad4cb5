//! What the limiter needs from the proxy it runs in.

use crate::units::Seconds;

/// A shared value and its compare-and-swap token.
pub type Versioned = (Vec<u8>, u32);

pub type MetricId = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MetricKind {
    Counter,
    Gauge,
}

/// An HTTP call through one of Envoy's clusters.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub cluster: String,
    pub method: &'static str,
    pub authority: String,
    pub path: String,
    pub body: Vec<u8>,
    pub timeout: Seconds,
}

pub trait Host {
    fn get(&self, key: &[u8]) -> Option<Versioned>;

    /// Stores `value` if the key is absent or its token is still `cas`.
    fn set(&self, key: &[u8], value: &[u8], cas: u32) -> bool;

    /// The same name always gives the same metric.
    fn metric(&self, kind: MetricKind, name: &str) -> MetricId;

    fn add(&self, metric: MetricId, amount: i64);

    fn record(&self, gauge: MetricId, value: u64);

    fn read(&self, metric: MetricId) -> u64;

    /// An attribute of the current request. `path` has a NUL between its parts.
    fn property(&self, path: &[u8]) -> Option<Vec<u8>>;

    /// Starts a call, and returns the token that its reply will carry.
    fn call(&self, call: &Call) -> Option<u32>;

    /// Makes a doorbell for the current root, and returns its token, which is not zero.
    fn doorbell(&self, name: u64) -> u32;

    /// Has the root that made the doorbell tick at once, on whichever worker it is.
    fn ring(&self, doorbell: u32);

    /// An environment variable of the VM.
    fn env(&self, name: &str) -> Option<Vec<u8>>;

    fn random(&self) -> u64;

    /// Unix time. It may jump, so nothing is timed by it.
    fn wall_clock(&self) -> Seconds;
}
