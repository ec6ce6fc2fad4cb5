//! One replica's part of a ceiling. The policy sees a ceiling of that size, and knows of no fleet.
//!
//! ```text
//! spare = the fleet's rate − the fleet's demand, and at least 5% of the demand
//! share = (own demand + spare / replicas) / (the fleet's demand + spare)
//! ```

use crate::admit::gate::limits::Limits;
use crate::config::{Config, Rate, Scope};
use crate::measure::samples::Counts;
use crate::units::{Seconds, TokenRate, seconds, tokens};

/// Long enough to smooth chance arrivals, and short enough to follow a change within two seconds.
const DEMAND_MEMORY: Seconds = seconds(0.4);
/// Under a cap, no more than this much time's worth of requests goes through at once.
const CAP_BURST: Seconds = seconds(0.25);

#[derive(Clone, Copy, Default)]
pub struct Portion {
    /// `None` outside a fleet.
    pub share: Option<f64>,
    /// The operator's cap on the whole fleet, or on this proxy if it is in none.
    pub cap: Option<TokenRate>,
    /// Tokens per second that reach this replica's ceiling, and the rate that it allows.
    pub demand: TokenRate,
    pub rate: TokenRate,
}

/// One of this replica's ceilings, as the fleet sees it.
pub trait Ceiling {
    /// The same in every replica.
    fn id(&self) -> u64;
    fn portion(&mut self) -> &mut Portion;
    /// Whether it has had traffic of late.
    fn is_watched(&self, now: Seconds) -> bool;
    /// Makes it take up a changed portion on the next tick.
    fn wake(&mut self);
}

pub fn is_shared(config: &Config) -> bool {
    config.ceiling.as_ref().is_some_and(|ceiling| ceiling.scope == Some(Scope::Fleet))
}

impl Portion {
    pub fn observe(&mut self, counts: &Counts, limits: &Limits, elapsed: Seconds) {
        self.demand = (self.demand * DEMAND_MEMORY + counts.demanded).per(DEMAND_MEMORY + elapsed);
        self.rate = limits.rate;
    }

    /// This replica's share of a shared ceiling, and the config cut down to it.
    pub fn narrow(&self, config: &Config) -> Option<(f64, Config)> {
        let share = self.share.filter(|_| is_shared(config))?;
        let mut ceiling = config.ceiling.clone()?;
        for rate in [&mut ceiling.rate, &mut ceiling.min, &mut ceiling.max] {
            *rate = rate.map(|rate| Rate { count: rate.count * share, ..rate });
        }
        ceiling.burst = ceiling.burst.map(|burst| (burst as f64 * share).round().max(1.0) as u64);
        let narrowed = Config {
            shadow: config.shadow,
            ceiling: Some(ceiling),
            adapt: config.adapt.clone(),
            queue: config.queue.clone(),
            fleet: config.fleet.clone(),
            ..Config::default()
        };
        Some((share, narrowed))
    }

    pub fn apply_cap(&self, limits: &mut Limits) {
        if let Some(rate) = self.cap.map(|cap| cap * self.share.unwrap_or(1.0)) {
            limits.rate = limits.rate.min(rate);
            limits.burst = limits.burst.min((rate * CAP_BURST).max(tokens(1.0)));
        }
    }
}

/// The share of one of `members` that wants `own` of their `demand`, when they allow `rate` in all.
pub fn share(own: f64, members: f64, demand: f64, rate: f64) -> f64 {
    let spare = (rate - demand).max(0.05 * demand).clamp(1e-9, 1e12);
    ((own + spare / members) / (demand + spare)).clamp(1e-6, 1.0)
}
