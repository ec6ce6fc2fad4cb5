//! Turns one cluster's successive samples into readings.

use super::Reading;
use super::admin::{Counters, Sample, stat_name};
use crate::units::Seconds;

/// Istio writes 2³²−1 for "no limit", and other control planes 2³¹−1.
const UNLIMITED: u32 = i32::MAX as u32;

#[derive(Default)]
pub struct Cluster {
    pub stat_name: String,
    /// When its stat name and breaker limits were last asked for.
    pub described: Option<Seconds>,
    pub unread: Option<Reading>,
    max_connections: Option<u32>,
    max_requests: Option<u32>,
    max_pending: Option<u32>,
    last: Option<(Seconds, Counters)>,
    window: Option<u64>,
}

impl Cluster {
    pub fn new(name: &str) -> Self {
        Self { stat_name: stat_name(name), ..Self::default() }
    }

    pub fn learn(&mut self, setting: &str, value: &str) {
        let limit = value.parse().ok().filter(|n| (1..UNLIMITED).contains(n));
        match setting {
            "observability_name" => self.stat_name = stat_name(value),
            "max_connections" => self.max_connections = limit,
            "max_requests" => self.max_requests = limit,
            "max_pending_requests" => self.max_pending = limit,
            _ => {}
        }
    }

    /// Failures from a gap in the stats are old news by the time it ends, so they are not counted.
    pub fn lose_track(&mut self) {
        self.last = None;
    }

    pub fn observe(&mut self, now: Seconds, sample: &Sample, concurrency: Option<u32>) {
        let saturation = self.saturation(sample, concurrency);
        let reading = self.unread.get_or_insert_default();
        reading.saturation = saturation;
        reading.in_flight = sample.active.unwrap_or(0).saturating_add(sample.pending);
        if self.window.replace(sample.window) != Some(sample.window) {
            reading.p95 = sample.p95.or(reading.p95);
        }
        let Some((then, before)) = self.last.replace((now, sample.counters)) else {
            return;
        };
        let new = rise(before, sample.counters).unwrap_or(sample.counters);
        // Envoy counts a timeout, reset or overflow as a 5xx too, unless the response had begun.
        let failed = (new.timeouts_and_resets.saturating_add(new.overflows)).max(new.server_errors);
        reading.span += now - then;
        reading.completed = reading.completed.saturating_add(new.completed.max(failed));
        reading.failed = reading.failed.saturating_add(failed);
    }

    fn saturation(&self, sample: &Sample, concurrency: Option<u32>) -> Option<f64> {
        let pending = sample.pending as f64;
        let load = sample.active? as f64 + pending;
        let share = |used: f64, limit: Option<u32>| Some(used / f64::from(limit?));
        share(load, concurrency).or_else(|| {
            // Only in HTTP/1 does each request need a connection.
            let connections = self.max_connections.filter(|_| sample.uses_http1);
            let shares = [
                share(load, self.max_requests),
                share(load, connections),
                share(pending, self.max_pending),
            ];
            shares.into_iter().flatten().reduce(f64::max)
        })
    }
}

/// None if the counters were reset in between.
fn rise(before: Counters, after: Counters) -> Option<Counters> {
    Some(Counters {
        completed: after.completed.checked_sub(before.completed)?,
        server_errors: after.server_errors.checked_sub(before.server_errors)?,
        timeouts_and_resets: (after.timeouts_and_resets).checked_sub(before.timeouts_and_resets)?,
        overflows: after.overflows.checked_sub(before.overflows)?,
    })
}
