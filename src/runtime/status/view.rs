//! The status view's JSON. Rates are per second and times are in seconds; null is unknown.

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub limiters: Vec<LimiterStatus>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LimiterStatus {
    pub name: String,
    pub shadow: bool,
    pub controller: ControllerStatus,
    /// Null without `fleet`.
    pub fleet: Option<FleetStatus>,
    pub upstreams: Vec<UpstreamStatus>,
    /// By time in flight, as are `endpoints`.
    pub heaviest: Vec<ClientStatus>,
    pub most_rejected: Vec<ClientStatus>,
    #[serde(default)]
    pub endpoints: Vec<EndpointStatus>,
    /// An operator's blocks, grants and cap that are in force.
    #[serde(default)]
    pub orders: Vec<OrderStatus>,
    #[serde(default)]
    pub last_hour: Rankings,
    #[serde(default)]
    pub last_day: Rankings,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Rankings {
    pub heaviest: Vec<ClientStatus>,
    pub most_rejected: Vec<ClientStatus>,
    pub endpoints: Vec<EndpointStatus>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OrderStatus {
    /// `block`, `grant` or `ceiling`.
    pub kind: String,
    /// These three are empty where the kind has none.
    pub source: String,
    pub digest: String,
    pub limit: String,
    /// A grant's tokens, or the cap's rate. A block has 1 if its key may itself be a digest.
    pub amount: f64,
    pub ends_in: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ControllerStatus {
    /// `service` or `filter`.
    pub run_by: String,
    /// Time since it last ran.
    pub age: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FleetStatus {
    pub connected: bool,
    /// Why the last sync failed, if it did.
    pub problem: Option<String>,
    /// Time since a sync last succeeded.
    pub synced_ago: Option<f64>,
    pub replicas: u32,
    /// The operator's cap on the fleet's ceiling, if there is one.
    pub cap: Option<f64>,
    /// Buckets waiting to be synced.
    pub backlog: u32,
    /// An operator's orders that Redis does not have yet.
    #[serde(default)]
    pub unsent_orders: u32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub cluster: String,
    pub state: String,
    /// Why nothing is held back although a target stays exceeded.
    pub unrelieved: Option<String>,
    /// Null when there is none.
    pub ceiling: Option<f64>,
    pub in_flight: u32,
    /// Null when there is none.
    pub in_flight_limit: Option<f64>,
    pub queued: u32,
    pub signals: SignalsStatus,
    /// Newest first.
    pub changes: Vec<ChangeStatus>,
    /// Empty unless asked for. Oldest first: the time ago, demand, admitted, the ceiling and p95.
    #[serde(default)]
    pub history: Vec<[Option<f64>; 5]>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SignalsStatus {
    pub latency_p95: Option<f64>,
    pub normal_latency: Option<f64>,
    pub error_rate: Option<f64>,
    pub saturation: Option<f64>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ChangeStatus {
    pub ago: f64,
    pub from: Option<f64>,
    pub to: Option<f64>,
    /// The signal and its reading.
    pub reason: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ClientStatus {
    /// The key source's label, `anonymous` or `preflight`.
    pub source: String,
    pub digest: String,
    /// Present only for sources that are safe to show.
    pub key: Option<String>,
    pub requests: f64,
    pub rejected: f64,
    /// Its mean number of requests in flight.
    #[serde(default)]
    pub in_flight: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EndpointStatus {
    pub cluster: String,
    /// Such as `GET /orders/*`.
    pub template: String,
    /// Whether a bound on requests in flight covers it.
    pub bounded: bool,
    pub requests: f64,
    pub rejected: f64,
    pub in_flight: f64,
}
