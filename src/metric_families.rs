//! Every family of metrics, for a host that must declare them before it knows their labels' values.

use crate::host::MetricKind::{self, Counter, Gauge};

pub struct Family {
    pub kind: MetricKind,
    pub name: &'static str,
    pub labels: &'static [&'static str],
}

const FAMILIES: [(MetricKind, &[&str], &str); 6] = [
    (Counter, &["limiter", "rule", "basis"], "cost_settlements cost_tokens"),
    (Counter, &["limiter", "rule", "decision", "reason"], "requests"),
    (Counter, &["limiter", "fault"], "faults"),
    (
        Counter,
        &["limiter"],
        "controller_heartbeats table_evictions fleet_syncs fleet_sync_failures fleet_dropped_reports",
    ),
    (
        Gauge,
        &["limiter"],
        "controller_age_ms controller_is_service workers_lost config_refused table_clients \
         table_capacity top_client_permille anonymous_permille fleet_connected fleet_replicas \
         fleet_backlog fleet_cap",
    ),
    (
        Gauge,
        &["limiter", "upstream"],
        "ceiling state unrelieved at_floor in_flight in_flight_limit latency_p95_ms latency_known \
         error_permille errors_known saturation_permille saturation_known",
    ),
];

pub fn all() -> impl Iterator<Item = Family> {
    FAMILIES.into_iter().flat_map(|(kind, labels, names)| {
        names.split(' ').map(move |name| Family { kind, name, labels })
    })
}

/// The place in [`all`] of a metric's family, and the values of its labels, from a name such as
/// `tidegate.limiter.api.fault.contention.faults`. Only the last value can hold dots.
pub fn split(name: &str) -> Option<(usize, Vec<&str>)> {
    let (labelled, name) = name.strip_prefix("tidegate.")?.rsplit_once('.')?;
    let (index, family) = all().enumerate().find(|(_, family)| family.name == name)?;
    let mut parts = labelled.splitn(2 * family.labels.len(), '.');
    let value = |label: &&str| parts.next().filter(|part| part == label).and(parts.next());
    Some((index, family.labels.iter().map(value).collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_clusters_dots_stay_in_its_label() {
        let name = "tidegate.limiter.api.upstream.outbound|80||a.upstream.svc.ceiling";
        let (index, labels) = super::split(name).unwrap();
        assert_eq!(super::all().nth(index).unwrap().name, "ceiling");
        assert_eq!(labels, ["api", "outbound|80||a.upstream.svc"]);
        assert_eq!(super::split("tidegate.limiter.api.ceiling"), None);
    }
}
