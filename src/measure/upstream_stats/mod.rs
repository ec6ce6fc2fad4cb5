//! Reads Envoy's own cluster stats from its admin port, which a module cannot see any other way.

mod admin;
mod cluster;
#[cfg(test)]
mod tests;

use crate::config::UpstreamStats;
use crate::host::{Call, Host};
use crate::units::{Seconds, seconds};
use cluster::Cluster;
use hashbrown::HashMap;

const TIMEOUT: Seconds = seconds(1.0);
/// Envoy answers every call by its timeout, so a call this old has been lost.
const LOST_AFTER: Seconds = seconds(3.0 * TIMEOUT.0);
/// Admin queries run on Envoy's main thread. Resting 19 times as long keeps it 5% busy.
const REST_PER_BUSY_SECOND: f64 = 19.0;
/// With no traffic anywhere there is nothing to react to, and it stays 0.25% busy.
const IDLE_REST_PER_BUSY_SECOND: f64 = 399.0;
/// Breaker limits change only with Envoy's config, and listing them lists every endpoint too.
const DESCRIBE_EVERY: Seconds = seconds(60.0);

/// What happened in one cluster over a span of time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    /// The time the counts cover; 0 when there is nothing yet to count from.
    pub span: Seconds,
    /// Requests that ended, including by timeout, reset or overflow.
    pub completed: u64,
    /// 5xx, timeouts, resets and overflows, each request once.
    pub failed: u64,

    /// Requests active or pending at the end of the span.
    pub in_flight: u64,
    /// Present only the first time a flush window is seen.
    pub p95: Option<Seconds>,
    /// Active and pending requests over the configured concurrency, or else the breaker limits.
    pub saturation: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Query {
    Stats,
    Clusters,
}

#[derive(Clone, Copy)]
struct Pending {
    query: Query,
    token: u32,
    started: Seconds,
}

#[derive(Default)]
pub struct StatsReader {
    clusters: HashMap<String, Cluster>,
    concurrency: Option<u32>,
    pending: Option<Pending>,
    stats_asked: Option<Seconds>,
    /// When the last call ended, and how long it took.
    answered: Seconds,
    took: Seconds,
    /// Whether the last stats showed any request ending.
    saw_traffic: bool,
    /// Set by the caller while requests are passing the filter.
    pub filter_is_busy: bool,
    /// Set by a good stats reply when some cluster's name or limits are due a look.
    describe: bool,
    problem: Option<String>,
}

impl StatsReader {
    /// Call on every tick. Starts at most one call at a time, and one for stats each `period`.
    pub fn poll(
        &mut self,
        host: &dyn Host,
        now: Seconds,
        config: &UpstreamStats,
        period: Seconds,
        clusters: &[&str],
    ) {
        if let Some(pending) = self.pending {
            if now - pending.started < LOST_AFTER {
                return;
            }
            self.reply(pending.started + TIMEOUT, pending.token, None, &[]);
        }
        if clusters.is_empty() {
            self.clusters.clear();
            self.problem = None;
            return;
        }
        let idle = !self.filter_is_busy && !self.saw_traffic && self.problem.is_none();
        if now
            < self.answered
                + self.took * if idle { IDLE_REST_PER_BUSY_SECOND } else { REST_PER_BUSY_SECOND }
        {
            return;
        }
        let (query, path) = if std::mem::take(&mut self.describe) {
            for cluster in self.clusters.values_mut() {
                cluster.described = Some(now);
            }
            let names = self.clusters.keys().map(String::as_str);
            (Query::Clusters, admin::clusters_path(names))
        } else if self.stats_asked.is_none_or(|asked| now - asked >= period) {
            self.stats_asked = Some(now);
            self.concurrency = config.concurrency;
            self.watch(clusters);
            let names = self.clusters.values().map(|c| c.stat_name.as_str());
            (Query::Stats, admin::stats_path(names))
        } else {
            return;
        };
        let token = host.call(&Call {
            cluster: config.admin_cluster.clone(),
            method: "GET",
            authority: "tidegate".into(),
            path,
            body: Vec::new(),
            timeout: TIMEOUT,
        });
        self.pending = token.map(|token| Pending { query, token, started: now });
        if token.is_none() {
            self.fail(format!("Envoy has no cluster {:?}", config.admin_cluster));
        }
    }

    /// Takes a call's reply, with no `status` if none came. False if the call was not ours.
    pub fn reply(&mut self, now: Seconds, token: u32, status: Option<u16>, body: &[u8]) -> bool {
        let Some(pending) = self.pending.take_if(|pending| pending.token == token) else {
            return false;
        };
        (self.answered, self.took) = (now, (now - pending.started).min(TIMEOUT));
        match (pending.query, status) {
            (Query::Stats, Some(200)) => self.read_stats(now, body),
            (Query::Stats, None | Some(504)) => self.fail("the admin port did not answer".into()),
            (Query::Stats, Some(503)) => self.fail("the admin port refused the call (503)".into()),
            (Query::Stats, Some(status)) => self.fail(format!("the admin port answered {status}")),
            (Query::Clusters, Some(200)) => {
                for (name, setting, value) in admin::settings(body) {
                    if let Some(cluster) = self.clusters.get_mut(name) {
                        cluster.learn(setting, value);
                    }
                }
            }
            // Saturation stays unknown; the other signals do not need this call.
            (Query::Clusters, _) => {}
        }
        true
    }

    /// What is new for `cluster` since the last take.
    pub fn take(&mut self, cluster: &str) -> Option<Reading> {
        self.clusters.get_mut(cluster)?.unread.take()
    }

    /// Why stats cannot be had right now.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    fn watch(&mut self, names: &[&str]) {
        let mut known = std::mem::take(&mut self.clusters);
        for name in names {
            if !self.clusters.contains_key(*name) {
                let cluster = known.remove(*name).unwrap_or_else(|| Cluster::new(name));
                self.clusters.insert((*name).into(), cluster);
            }
        }
    }

    fn read_stats(&mut self, now: Seconds, body: &[u8]) {
        let Some(samples) = admin::samples(body) else {
            return self.fail("the admin port's reply is not Envoy's stats".into());
        };
        let mut missing: Option<&str> = None;
        for (name, cluster) in &mut self.clusters {
            let sample = samples.get(&cluster.stat_name);
            match sample {
                Some(sample) => cluster.observe(now, sample, self.concurrency),
                None => {
                    cluster.lose_track();
                    // The least name, so that the message holds still.
                    missing = Some(missing.map_or(name, |other| other.min(name)));
                }
            }
            self.describe |= (sample.is_none() || self.concurrency.is_none())
                && (cluster.described).is_none_or(|at| now - at >= DESCRIBE_EVERY);
        }
        self.problem = missing.map(|name| {
            format!(
                "Envoy has no request stats for cluster {name:?}: the stats matcher \
                 (proxyStatsMatcher in Istio) must include its upstream_rq_* stats"
            )
        });
        self.saw_traffic = self
            .clusters
            .values()
            .any(|cluster| cluster.unread.is_some_and(|reading| reading.completed > 0));
    }

    fn fail(&mut self, problem: String) {
        self.clusters.values_mut().for_each(Cluster::lose_track);
        self.problem = Some(problem);
    }
}
