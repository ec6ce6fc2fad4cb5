//! One ceiling's gauges.

use super::governor::State;
use crate::admit::gate::Limits;
use crate::host::MetricId;
use crate::store::Store;
use crate::telemetry::cluster_label;

const NAMES: [&str; 11] = [
    "ceiling",
    "state",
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

    pub fn record(
        &mut self,
        store: &Store,
        state: &State,
        limits: &Limits,
        in_flight: u32,
        at_floor: bool,
    ) {
        // Zero stands for "none", so a small limit rounds up to one.
        let limit = |value: f64| {
            if value.is_finite() { value.round().max(1.0) as u64 } else { 0 }
        };
        let thousandths = |signal: Option<f64>| (signal.unwrap_or(0.0) * 1e3).round() as u64;
        let signals = &state.signals;
        let (p95, errors, saturation) =
            (signals.latency_p95(), signals.error_rate(), signals.saturation());
        let values: [u64; NAMES.len()] = [
            limit(limits.rate),
            state.condition() as u64,
            at_floor.into(),
            in_flight.into(),
            limit(limits.load),
            thousandths(p95),
            p95.is_some().into(),
            thousandths(errors),
            errors.is_some().into(),
            thousandths(saturation),
            saturation.is_some().into(),
        ];
        for ((gauge, recorded), value) in self.0.iter_mut().zip(values) {
            if recorded.replace(value) != Some(value) {
                store.host.record(*gauge, value);
            }
        }
    }
}
