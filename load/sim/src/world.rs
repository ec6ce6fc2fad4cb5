//! Seeded random scenarios, so that a limiter is not tuned to the named ones.
//!
//! A world keeps their shape (two windows calm, four disturbed, three calm) and stretches time
//! to suit its service time and rate.

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use tidegate_model::{
    Arrivals, Call, Curve, Group, Kind, Numbers, Phase, RateLimit, Retries, Role, Scenario,
    Scoring, Service,
};

const MOST_REQUESTS: f64 = 300_000.0;
const PEAK_RATE: f64 = 50_000.0;
/// Bounds the number of ticks, which would swamp a long, slow world with many workers.
const MOST_WORKER_SECONDS: f64 = 20_000.0;
const WINDOWS: f64 = 9.0;
/// A heavy client sends as much as this many quiet ones.
const HEAVY_WEIGHT: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    Nothing,
    BadDeploy,
    LongPolls,
    Slowdown,
    Drift,
    FewerWorkers,
    ShortQueue,
    RetryStorm,
    RateLimit,
    Spike,
    Noisy,
    Flood,
}

/// Each with its weight.
const TROUBLES: [(Trouble, u32); 12] = [
    (Trouble::Nothing, 1),
    (Trouble::BadDeploy, 1),
    (Trouble::LongPolls, 1),
    (Trouble::Slowdown, 4),
    (Trouble::Drift, 2),
    (Trouble::FewerWorkers, 2),
    (Trouble::ShortQueue, 1),
    (Trouble::RetryStorm, 1),
    (Trouble::RateLimit, 1),
    (Trouble::Spike, 4),
    (Trouble::Noisy, 1),
    (Trouble::Flood, 1),
];

/// The draws that fix a world's scale.
struct Scale {
    trouble: Trouble,
    healthy: Phase,
    /// Calm demand, in requests a second.
    rate: f64,
    /// The factor by which the trouble raises demand or cuts capacity.
    severity: f64,
    scoring: Scoring,
}

/// The world of this number, which is the same on every run.
pub fn world(number: u64) -> Scenario {
    let rng = &mut SmallRng::seed_from_u64(number ^ 0x0077_6f72_6c64);
    let scale = Scale::draw(rng);
    let window = scale.scoring.window;
    let duration = WINDOWS * window;
    let proxies = if rng.random_bool(0.25) { rng.random_range(2..=5) } else { 1 };
    let most_workers = (MOST_WORKER_SECONDS / duration / proxies as f64).clamp(1.0, 32.0);
    let mut scenario = Scenario {
        name: format!("world-{number}"),
        about: String::new(),
        duration,
        disturbed: 2.0 * window..6.0 * window,
        groups: scale.clients(rng),
        service: Service::steady(scale.healthy),
        scoring: scale.scoring,
        numbers: None,
        proxies,
        workers_per_proxy: log_uniform(rng, 1.0, most_workers).round() as usize,
        proxies_start: 0.0,
    };
    scale.disturb(&mut scenario, rng);
    for group in &mut scenario.groups {
        group.timeout = scale.scoring.in_time / 0.3;
    }
    scenario.numbers = Some(scale.numbers(&scenario));
    scenario.about = scale.describe(&scenario);
    scenario
}

impl Scale {
    fn draw(rng: &mut SmallRng) -> Self {
        let trouble = TROUBLES
            .choose_weighted(rng, |entry| entry.1)
            .map_or(Trouble::Nothing, |entry| entry.0);
        let service_time = log_uniform(rng, 0.001, 2.0);
        let load = rng.random_range(0.3..0.85);
        let severity = log_uniform(rng, 1.1, 3.0) / load;
        let mut healthy = Phase {
            sigma: log_uniform(rng, 0.1, 0.8),
            delay: sometimes(rng, 0.15, 0.5, 5.0) * service_time,
            thrash: sometimes(rng, 0.2, 0.02, 0.2),
            ..Phase::healthy(1, service_time)
        };
        let (slowing, surge) = match trouble {
            Trouble::Slowdown | Trouble::Drift => (severity, 1.0),
            Trouble::Spike | Trouble::Noisy | Trouble::Flood => (1.0, severity),
            Trouble::RetryStorm => (1.0, 4.0),
            Trouble::LongPolls => (1.0, 2.0),
            _ => (1.0, 1.0),
        };
        let slowest = Service::steady(Phase { service_time: service_time * slowing, ..healthy });
        let in_time = (3.0 * slowest.unloaded_p95(&(0.0..1.0))).max(0.3);

        // A run sends this many windows' worth of calm demand.
        let volume = WINDOWS + 4.0 * (surge - 1.0);
        let most_rate = (MOST_REQUESTS / volume / (2.0 * in_time)).min(PEAK_RATE / surge);
        let per_worker = load / service_time;
        let wanted = if rng.random_bool(0.5) {
            log_uniform(rng, 1.0, 32.0)
        } else {
            log_uniform(rng, 5.0, PEAK_RATE) / per_worker
        };
        let fewest = (5.0 / per_worker).ceil().max(if trouble.takes_workers() { 2.0 } else { 1.0 });
        healthy.workers = wanted.round().min(most_rate / per_worker).max(fewest) as usize;
        let rate = healthy.workers as f64 * per_worker;
        let window = (8.0 * in_time).max(4.0).max(200.0 / rate).min(MOST_REQUESTS / volume / rate);
        Self {
            trouble,
            healthy,
            rate,
            severity,
            scoring: Scoring { from: 2.0 * window, window, in_time },
        }
    }

    fn capacity(&self) -> f64 {
        self.healthy.workers as f64 / self.healthy.service_time
    }

    /// The heavy clients, then the quiet.
    fn clients(&self, rng: &mut SmallRng) -> Vec<Group> {
        // Many more than this and most would never send at all.
        let most = (4.0 * self.rate * self.scoring.window).min(10_000.0);
        let clients = log_uniform(rng, 1.0, most).round();
        let heavy = (clients * log_uniform(rng, 0.02, 0.5)).ceil();
        let quiet_rate = self.rate / (heavy * HEAVY_WEIGHT + clients - heavy);
        // From a pair up to half of what the upstream can answer in time.
        let largest = (self.capacity() * self.scoring.in_time / 2.0).clamp(2.0, 500.0);
        let size = log_uniform(rng, 2.0, largest).round() as u32;
        let arrivals = match rng.random_range(0..10) {
            0 | 1 => Arrivals::Clumps { size },
            2 => Arrivals::Batches { size: size.min(20) },
            _ => Arrivals::Poisson,
        };
        let group = |role, clients: f64, rate| Group {
            arrivals,
            ..Group::new(role, clients as usize, Curve::flat(rate))
        };
        let mut groups = vec![
            group(Role::Heavy, heavy, quiet_rate * HEAVY_WEIGHT),
            group(Role::Quiet, clients - heavy, quiet_rate),
        ];
        groups.retain(|group| group.clients > 0);
        groups
    }

    fn disturb(&self, scenario: &mut Scenario, rng: &mut SmallRng) {
        let Self { healthy, severity, .. } = *self;
        let span = scenario.disturbed.clone();
        let in_time = self.scoring.in_time;
        let extra = self.rate * (severity - 1.0);
        let joining = |clients, rate: f64| {
            Group::new(Role::Heavy, clients, Curve::pulse(0.0, rate / clients as f64, &span))
        };
        let mut troubled = healthy;
        if self.trouble.takes_workers() {
            troubled.workers = ((healthy.workers as f64 / severity) as usize).max(1);
        }
        match self.trouble {
            Trouble::Nothing | Trouble::FewerWorkers => {}
            Trouble::BadDeploy => troubled.error_share = log_uniform(rng, 0.02, 0.3),
            Trouble::Slowdown => troubled.service_time *= severity,
            Trouble::ShortQueue => troubled.queue_bound = Some(2 * troubled.workers + 2),
            Trouble::Drift => {
                scenario.disturbed.end = scenario.duration;
                scenario.service.drift = Curve::ramp(1.0, severity, &scenario.disturbed);
            }
            Trouble::RetryStorm => {
                for group in &mut scenario.groups {
                    group.retries = Retries { times: 3, gap: in_time / 3.0 };
                }
            }
            Trouble::RateLimit => {
                let rate = self.capacity() / severity;
                troubled.rate_limit =
                    Some(RateLimit { rate, burst: (rate * in_time / 3.0).max(5.0) });
            }
            Trouble::Spike => {
                let heavy = &mut scenario.groups[0];
                let calm = heavy.rate.peak();
                heavy.rate = Curve::pulse(calm, calm + extra / heavy.clients as f64, &span);
            }
            Trouble::Noisy => scenario.groups.push(joining(1, extra)),
            Trouble::Flood => {
                let arrivals = Arrivals::Rotating {
                    uses: rng.random_range(1..=10),
                    spacing: log_uniform(rng, 0.001, in_time),
                };
                scenario.groups.push(Group { arrivals, ..joining(1, extra) });
            }
            Trouble::LongPolls => {
                let rate = self.rate * log_uniform(rng, 0.05, 1.0);
                let clients =
                    (rate / scenario.groups[0].rate.peak() * HEAVY_WEIGHT).ceil() as usize;
                let calls = vec![Call::unscored("/poll", Kind::Held(2.7 * in_time))];
                scenario.groups.push(Group { calls, ..joining(clients, rate) });
            }
        }
        scenario.service.phases = Service::pulse(healthy, troubled, &span).phases;
    }

    /// In the proportions of the named scenarios, with a quota that the usual clients stay within.
    fn numbers(&self, scenario: &Scenario) -> Numbers {
        let capacity = self.capacity() / scenario.proxies as f64;
        let quota = 1.5 * scenario.groups[0].rate.peak();
        let clump = match scenario.groups[0].arrivals {
            Arrivals::Clumps { size } | Arrivals::Batches { size } => size,
            _ => 1,
        };
        let burst = |rate: f64| ((rate * self.scoring.window / 2.0) as u32).max(10).max(4 * clump);
        Numbers {
            quota,
            quota_burst: burst(quota),
            ceiling: capacity * 5.0 / 6.0,
            ceiling_burst: burst(capacity * 2.0 / 3.0),
            ceiling_min: capacity / 6.0,
            ceiling_max: capacity * 4.0 / 3.0,
            latency_p95: self.scoring.in_time,
            error_rate: 0.01,
        }
    }

    fn describe(&self, scenario: &Scenario) -> String {
        let Phase { workers, service_time, sigma, delay, thrash, .. } = self.healthy;
        let usual = scenario.groups.iter().filter(|group| group.rate.at(0.0) > 0.0);
        let clients: usize = usual.map(|group| group.clients).sum();
        let mut line = format!("{:?}", self.trouble);
        if !matches!(self.trouble, Trouble::Nothing | Trouble::BadDeploy | Trouble::LongPolls) {
            line += &format!(" x{:.1}", self.severity);
        }
        line += &format!(": {:.0}/s of {:.0}/s", self.rate, self.capacity());
        line += &format!(", {workers} x {:.1}ms sd{sigma:.1}", service_time * 1e3);
        if delay > 0.0 {
            line += &format!(" +{:.0}ms", delay * 1e3);
        }
        line += &format!(
            ", {clients} clients, {}x{} proxy",
            scenario.proxies, scenario.workers_per_proxy
        );
        line +=
            &format!(", window {:.1}s, in time {:.1}s", self.scoring.window, self.scoring.in_time);
        if thrash > 0.0 {
            line += &format!(", thrash {thrash:.2}");
        }
        match scenario.groups[0].arrivals {
            Arrivals::Clumps { size } => format!("{line}, clumps of {size}"),
            Arrivals::Batches { size } => format!("{line}, batches of {size}"),
            _ => line,
        }
    }
}

impl Trouble {
    fn takes_workers(self) -> bool {
        matches!(self, Self::FewerWorkers | Self::ShortQueue | Self::RetryStorm)
    }
}

fn log_uniform(rng: &mut SmallRng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.random())
}

/// Log-uniform with this `chance`, and otherwise zero.
fn sometimes(rng: &mut SmallRng, chance: f64, low: f64, high: f64) -> f64 {
    if rng.random_bool(chance) { log_uniform(rng, low, high) } else { 0.0 }
}
