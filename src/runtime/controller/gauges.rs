//! One upstream's gauges.

use crate::admit::gate::limits::Limits;
use crate::host::MetricId;
use crate::runtime::checkpoint::{Gauge, Summary};
use crate::store::Store;
use crate::telemetry::cluster_label;

const NAMES: [&str; 12] = [
    "ceiling",
    "state",
    "unrelieved",
    "at_floor",
    "in_flight",
    "in_flight_limit",
    "latency_p95_ms",
    "latency_known",
    "error_permille",
    "errors_known",
    "saturation_permille",
    "saturation_known",
];

/// Each gauge with the value last recorded.
pub struct Gauges([(MetricId, Option<u64>); NAMES.len()]);

impl Gauges {
    pub fn new(store: &Store, cluster: &str) -> Self {
        let cluster = cluster_label(cluster);
        Self(NAMES.map(|name| (store.telemetry.gauge(&format!("upstream.{cluster}.{name}")), None)))
    }

    pub fn clear(&self, store: &Store) {
        self.0.iter().for_each(|(gauge, _)| store.host.record(*gauge, 0));
    }

    pub fn record(&mut self, store: &Store, summary: &Summary, limits: &Limits, at_floor: bool) {
        // Zero stands for "none", so a small limit rounds up to one.
        let limit = |value: f64| if value.is_finite() { value.round().max(1.0) as u64 } else { 0 };
        let thousandths = |signal: Gauge| (signal.get().unwrap_or(0.0) * 1e3).round() as u64;
        let known = |signal: Gauge| signal.get().is_some().into();
        let values: [u64; NAMES.len()] = [
            limit(summary.own_ceiling.0),
            summary.condition.into(),
            summary.unrelieved.into(),
            at_floor.into(),
            summary.in_flight,
            limit(limits.in_flight().0),
            thousandths(summary.latency_p95),
            known(summary.latency_p95),
            thousandths(summary.error_rate),
            known(summary.error_rate),
            thousandths(summary.saturation),
            known(summary.saturation),
        ];
        for ((gauge, recorded), value) in self.0.iter_mut().zip(values) {
            if recorded.replace(value) != Some(value) {
                store.host.record(*gauge, value);
            }
        }
    }
}
