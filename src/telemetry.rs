//! Metric names, and faults: each has a counter and an occasional log line.

use crate::host::{Host, MetricId, MetricKind};
use crate::units::{Seconds, seconds};
use std::rc::Rc;

const LOG_EVERY: Seconds = seconds(60.0);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    CorruptRecord,
    NewerRecord,
    Contention,
    ClaimMissing,
    ClaimRounded,
    ServiceLost,
    WorkerLost,
    UpstreamStats,
    MetricsDropped,
    NameShared,
    TooManyClusters,
    FleetSync,
    FleetCap,
    FleetSecret,
    ConfigRefused,
    Panic,
}

impl Fault {
    pub const ALL: [Self; 16] = [
        Self::CorruptRecord,
        Self::NewerRecord,
        Self::Contention,
        Self::ClaimMissing,
        Self::ClaimRounded,
        Self::ServiceLost,
        Self::WorkerLost,
        Self::UpstreamStats,
        Self::MetricsDropped,
        Self::NameShared,
        Self::TooManyClusters,
        Self::FleetSync,
        Self::FleetCap,
        Self::FleetSecret,
        Self::ConfigRefused,
        Self::Panic,
    ];

    fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::CorruptRecord => {
                ("corrupt_record", "a record in shared data is corrupt and starts afresh")
            }
            Self::NewerRecord => (
                "newer_record",
                "a newer release wrote a record in shared data; this one keeps its own beside it",
            ),
            Self::Contention => {
                ("contention", "an update of shared data lost too many races and was given up")
            }
            Self::ClaimMissing => (
                "claim_missing",
                "bearer tokens arrive but a jwt_claim never resolves; check that jwt_authn runs \
                 first, that its payload_in_metadata is metadata_key, and that tokens have the claim",
            ),
            Self::ClaimRounded => (
                "claim_rounded",
                "a jwt_claim is a number of 2^53 or more, which Envoy rounds, so neighbouring ids are \
                 one client; issue such ids as strings",
            ),
            Self::ServiceLost => {
                ("service_lost", "the controller service stopped; a filter has taken over")
            }
            Self::WorkerLost => (
                "worker_lost",
                "a worker's VM trapped or hung; its requests in flight no longer count",
            ),
            Self::UpstreamStats => (
                "upstream_stats",
                "upstream stats are unavailable; using the filter's own outcomes",
            ),
            Self::MetricsDropped => (
                "metrics_dropped",
                "the stats matcher drops wasmcustom.tidegate.*; limiting is not affected",
            ),
            Self::NameShared => (
                "name_shared",
                "two different configs serve under this name, and the newer sets the ceiling; give each its own `name`",
            ),
            Self::TooManyClusters => (
                "too_many_clusters",
                "there are too many upstream clusters; further ones share one ceiling",
            ),
            Self::FleetSync => {
                ("fleet_sync", "cannot sync with Redis; this proxy keeps to its last share")
            }
            Self::FleetCap => (
                "fleet_cap",
                "the cap in Redis is not a number of requests per second, and is ignored",
            ),
            Self::FleetSecret => (
                "fleet_secret",
                "another proxy of the fleet has a different TIDEGATE_SECRET, and so keeps separate quotas",
            ),
            Self::ConfigRefused => (
                "config_refused",
                "the config was refused; this proxy runs the last that it accepted, or else limits nothing",
            ),
            Self::Panic => ("panic", "a bug was caught, and any request that it touched passed"),
        }
    }
}

pub struct Telemetry {
    host: Rc<dyn Host>,
    pub name: String,
    /// The limiter's name as it stands in metrics and logs.
    pub label: String,
}

impl Telemetry {
    pub fn new(host: Rc<dyn Host>, limiter: &str) -> Self {
        Self { host, name: limiter.into(), label: cluster_label(limiter).replace('.', "_") }
    }

    pub fn counter(&self, name: &str) -> MetricId {
        self.metric(MetricKind::Counter, name)
    }

    pub fn gauge(&self, name: &str) -> MetricId {
        self.metric(MetricKind::Gauge, name)
    }

    fn metric(&self, kind: MetricKind, name: &str) -> MetricId {
        self.host.metric(kind, &format!("tidegate.limiter.{}.{name}", self.label))
    }

    pub fn fault_counter(&self, fault: Fault) -> MetricId {
        self.counter(&format!("fault.{}.faults", fault.describe().0))
    }

    /// Counts the fault, and logs it unless some worker lately has.
    pub fn fault(&self, fault: Fault, detail: &str) {
        self.host.add(self.fault_counter(fault), 1);
        let (name, message) = fault.describe();
        let key = format!("tidegate\0logged\0{}\0{name}", self.label);
        let now = self.host.wall_clock().0;
        let (logged, cas) = self.host.get(key.as_bytes()).unwrap_or((Vec::new(), u32::MAX));
        let logged = logged.try_into().map_or(f64::NEG_INFINITY, f64::from_le_bytes);
        let lately = (now - logged).abs() < LOG_EVERY.0;
        if !lately && self.host.set(key.as_bytes(), &now.to_le_bytes(), cas) {
            let separator = if detail.is_empty() { "" } else { ": " };
            log::warn!("tidegate {}: {message}{separator}{}", self.label, printable(detail));
        }
    }
}

/// For a host that has no sandbox, and so catches panics. `place` is where in the source it was.
pub fn count_panic(host: Rc<dyn Host>, limiter: &str, place: &str) {
    Telemetry::new(host, limiter).fault(Fault::Panic, place);
}

/// A cluster's name as it stands in metrics and logs.
pub fn cluster_label(cluster: &str) -> String {
    match cluster {
        "" => "default".into(),
        name => name.replace(|c: char| !c.is_ascii_graphic(), "_"),
    }
}

/// Keeps text from outside on one line of the log.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
