//! The admin port's queries and replies.

use crate::request::digest::fingerprint;
use crate::units::{Seconds, seconds};
use hashbrown::HashMap;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

/// Past this many bytes of names, a query asks for every cluster. Encoding may triple it.
const MAX_NAMES_PATTERN: usize = 4096;

const STATS: &str = "rq_(completed|5xx|timeout|rx_reset|(pending|active)_overflow\
                     |active|pending_active|time)|cx_http1_total";

/// Counters that only rise, unless the cluster is made anew.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub completed: u64,
    pub server_errors: u64,
    pub timeouts_and_resets: u64,
    pub overflows: u64,
}

/// One cluster's stats at one moment.
#[derive(Default)]
pub struct Sample {
    pub counters: Counters,
    pub active: Option<u64>,
    pub pending: u64,
    pub uses_http1: bool,
    pub p95: Option<Seconds>,
    /// Differs between flush windows.
    pub window: u64,
}

pub fn stats_path<'a>(stat_names: impl Iterator<Item = &'a str>) -> String {
    let names = any_of(stat_names);
    let filter = format!(r"^(server\.uptime|cluster\.({names});?\.upstream_({STATS}))$");
    with_filter("/stats?format=json&", &filter)
}

/// Older Envoys ignore the filter and list every cluster.
pub fn clusters_path<'a>(names: impl Iterator<Item = &'a str>) -> String {
    with_filter("/clusters?", &format!("^({})$", any_of(names)))
}

fn with_filter(path: &str, filter: &str) -> String {
    let filter = utf8_percent_encode(filter, NON_ALPHANUMERIC);
    format!("{path}filter={filter}")
}

fn any_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut pattern = String::new();
    for name in names {
        if !pattern.is_empty() {
            pattern.push('|');
        }
        for c in name.chars() {
            if r"\.+*?()|[]{}^$".contains(c) {
                pattern.push('\\');
            }
            pattern.push(c);
        }
        if pattern.len() > MAX_NAMES_PATTERN {
            return ".+".into();
        }
    }
    pattern
}

/// A cluster's name as Envoy writes it in stats, less the `;` that Istio may end it with.
pub fn stat_name(name: &str) -> String {
    let name = name.trim_matches('.').trim_end_matches(';');
    name.replace("://", "_").replace(":/", "_").replace(":", "_")
}

#[derive(Deserialize)]
struct Reply {
    stats: Vec<Stat>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stat {
    name: String,
    value: u64,
    histograms: Histograms,
}

#[derive(Default, Deserialize)]
struct Histograms {
    supported_quantiles: Vec<f64>,
    computed_quantiles: Vec<Histogram>,
}

#[derive(Deserialize)]
struct Histogram {
    name: String,
    values: Vec<Quantile>,
}

#[derive(Deserialize)]
struct Quantile {
    interval: Option<f64>,
    cumulative: Option<f64>,
}

/// Splits `cluster.NAME.upstream_STAT`.
fn cluster_stat(name: &str) -> Option<(&str, &str)> {
    let (cluster, stat) = name.strip_prefix("cluster.")?.rsplit_once('.')?;
    Some((cluster.trim_end_matches(';'), stat.strip_prefix("upstream_")?))
}

/// The samples in a `/stats` reply, by [`stat_name`].
pub fn samples(body: &[u8]) -> Option<HashMap<String, Sample>> {
    let stats = serde_json::from_slice::<Reply>(body).ok()?.stats;
    let mut samples = HashMap::<String, Sample>::new();
    for Stat { name, value, .. } in &stats {
        let Some((cluster, stat)) = cluster_stat(name) else {
            continue;
        };
        let sample = samples.entry_ref(cluster).or_default();
        let counters = &mut sample.counters;
        let add = |total: &mut u64| *total = total.saturating_add(*value);
        match stat {
            "rq_completed" => add(&mut counters.completed),
            "rq_5xx" => add(&mut counters.server_errors),
            "rq_timeout" | "rq_rx_reset" => add(&mut counters.timeouts_and_resets),
            "rq_pending_overflow" | "rq_active_overflow" => add(&mut counters.overflows),
            "rq_active" => sample.active = Some(*value),
            "rq_pending_active" => sample.pending = *value,
            "cx_http1_total" => sample.uses_http1 = *value > 0,
            _ => {}
        }
    }
    // Envoy updates its uptime at each flush, which tells apart two windows with equal quantiles.
    let uptime = stats.iter().find(|stat| stat.name == "server.uptime");
    let uptime = uptime.map_or(0, |stat| stat.value);
    for Stat { histograms, .. } in &stats {
        let p95 = (histograms.supported_quantiles.iter()).position(|q| *q == 95.0);
        for Histogram { name, values } in &histograms.computed_quantiles {
            let Some((cluster, "rq_time")) = cluster_stat(name) else {
                continue;
            };
            let sample = samples.entry_ref(cluster).or_default();
            let millis = p95.and_then(|index| values.get(index)?.interval);
            sample.p95 = millis.filter(|ms| *ms >= 0.0).map(|ms| seconds(ms / 1000.0));
            let quantiles = values.iter().flat_map(|q| [q.interval, q.cumulative]);
            sample.window = quantiles.flatten().fold(uptime, |window, quantile| {
                fingerprint((window ^ quantile.to_bits()).to_le_bytes())
            });
        }
    }
    Some(samples)
}

/// The cluster, setting and value on each line of a `/clusters` reply that describes a cluster.
pub fn settings(body: &[u8]) -> impl Iterator<Item = (&str, &str, &str)> {
    let lines = std::str::from_utf8(body).unwrap_or_default().lines();
    lines.filter_map(|line| {
        if let Some((cluster, name)) = line.split_once("::observability_name::") {
            return Some((cluster, "observability_name", name));
        }
        let (cluster, rest) = line.split_once("::default_priority::")?;
        let (setting, value) = rest.split_once("::")?;
        Some((cluster, setting, value))
    })
}
