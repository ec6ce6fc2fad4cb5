//! The ceiling, how it adapts, and the queue in front of it.

use super::{Duration, Rate};
use crate::units::{Seconds, TokenRate, Tokens, seconds, tokens};

section! {
    Ceiling {
        /// Where the ceiling starts. Default: `max`, or no ceiling.
        pub rate: Option<Rate>,
        /// Requests allowed at once at the starting rate. Default: the count in `rate`.
        pub burst: Option<u64>,
        /// The lowest the rate may go. Default: 1, or `rate` if that is less.
        pub min: Option<Rate>,
        /// The highest the rate may go. Default: no bound.
        pub max: Option<Rate>,
        /// What one ceiling covers. Default: `cluster`.
        pub per: Per,
        /// Whose ceiling it is. Required with `fleet`.
        pub scope: Option<Scope>,
    }
}

choice! {
    Per {
        /// Each upstream cluster has its own.
        #[default]
        Cluster = "cluster",
        /// One for all the limiter's traffic.
        Limiter = "limiter",
    }
}

choice! {
    Scope {
        /// Each proxy keeps its own, as sidecars should.
        #[default]
        Replica = "replica",
        /// The proxies divide one between them by demand.
        Fleet = "fleet",
    }
}

impl Ceiling {
    /// The starting rate; infinite when there is none.
    pub fn start(&self) -> TokenRate {
        self.rate.map_or(self.max(), Rate::per_second)
    }

    pub fn min(&self) -> TokenRate {
        self.min.map_or(self.start().min(TokenRate::new(1.0)), Rate::per_second)
    }

    pub fn max(&self) -> TokenRate {
        self.max.map_or(TokenRate::INFINITY, Rate::per_second)
    }

    pub fn bound(&self, rate: TokenRate) -> TokenRate {
        rate.within(self.min(), self.max())
    }

    /// The burst that goes with `rate`: it scales with the ceiling.
    pub fn burst_at(&self, rate: TokenRate) -> Tokens {
        match (self.rate.or(self.max), self.burst) {
            (Some(start), burst) => {
                let burst = burst.map_or(start.default_burst(), |burst| tokens(burst as f64));
                (burst * (rate / start.per_second())).max(tokens(1.0))
            }
            (None, Some(burst)) => tokens(burst as f64),
            (None, None) => (rate * seconds(1.0)).max(tokens(1.0)),
        }
    }
}

section! {
    Adapt {
        /// How the ceiling moves. Default: `auto`.
        pub policy: Policy,
        /// The p95 latency to stay under. Default: learned under `auto`, 300ms under `step`.
        pub latency_p95: Option<Duration>,
        /// The share of failed requests that is trouble. Default: 0.01.
        pub error_rate: Option<f64>,
        /// The share of the upstream's concurrency in use that is trouble. Default: 0.85.
        pub saturation: Option<f64>,
        /// Also read Envoy's own stats for the upstream cluster.
        pub upstream_stats: Option<UpstreamStats>,
        /// `step` only: how often it decides. Default: 10s.
        pub interval: Option<Duration>,
        /// `step` only: the factor after a bad interval. Default: 0.85.
        pub tighten: Option<f64>,
        /// `step` only: the factor once healthy. Default: 1.05.
        pub relax: Option<f64>,
        /// `step` only: healthy intervals in a row before relaxing. Default: 6.
        pub healthy_intervals: Option<u32>,
        /// `step` only: an interval with fewer outcomes changes nothing. Default: 20.
        pub min_samples: Option<u32>,
    }
}

choice! {
    Policy {
        /// Estimate what the upstream can deliver now.
        #[default]
        Auto = "auto",
        /// Multiply the ceiling down or up once an interval.
        Step = "step",
        /// Keep the ceiling at its starting rate.
        Off = "off",
    }
}

impl Adapt {
    /// The latency above which a response is slow.
    pub fn slow_after(&self) -> Seconds {
        self.latency_p95.map_or(seconds(0.3), Duration::seconds)
    }

    pub fn error_rate(&self) -> f64 {
        self.error_rate.unwrap_or(0.01)
    }

    pub fn saturation(&self) -> f64 {
        self.saturation.unwrap_or(0.85)
    }

    /// `step`'s interval.
    pub fn interval(&self) -> Seconds {
        self.interval.map_or(seconds(10.0), Duration::seconds)
    }
}

section! {
    UpstreamStats {
        /// Required. A cluster that reaches Envoy's admin port.
        pub admin_cluster: String,
        /// How many requests the upstream handles at once. Default: its circuit-breaker limits.
        pub concurrency: Option<u32>,
        /// Clusters to watch before any request for them passes the filter.
        pub clusters: Vec<String>,
    }
}

section! {
    Queue {
        /// The most requests that wait for one ceiling. Default: 100.
        pub max_length: Option<u32>,
        /// The longest a request waits. Default: 500ms.
        pub max_wait: Option<Duration>,
    }
}

impl Queue {
    pub fn max_length(&self) -> u32 {
        self.max_length.unwrap_or(100)
    }

    pub fn max_wait(&self) -> Seconds {
        self.max_wait.map_or(seconds(0.5), Duration::seconds)
    }
}
