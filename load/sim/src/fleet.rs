//! A scenario's proxies: each request lands on a random worker, and every worker has a timer.

use crate::engine::Gate;
use crate::{End, Probe, Proxy};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use tidegate_model::{Request, Scenario, Upstream};

pub(crate) struct Fleet<P> {
    proxies: Vec<P>,
    workers: usize,
    start: f64,
    rng: SmallRng,
}

impl<P> Fleet<P> {
    pub fn new(scenario: &Scenario, seed: u64, mut make: impl FnMut(&Scenario) -> P) -> Self {
        Self {
            proxies: (0..scenario.proxies).map(|_| make(scenario)).collect(),
            workers: scenario.workers_per_proxy,
            start: scenario.proxies_start,
            rng: SmallRng::seed_from_u64(seed.rotate_left(32) ^ 2),
        }
    }

    /// A timer's proxy and worker.
    fn owner(&self, timer: usize) -> (usize, usize) {
        (timer % self.proxies.len(), timer / self.proxies.len())
    }
}

impl<P: Proxy> Gate for Fleet<P> {
    type Ticket = (usize, usize, P::Ticket);

    fn admit(&mut self, now: f64, request: &Request, _: &Upstream) -> Option<Self::Ticket> {
        let (proxy, worker) = (request.proxy?, self.rng.random_range(0..self.workers));
        let ticket = self.proxies[proxy].request(now, worker, request.id, request.call.path)?;
        Some((proxy, worker, ticket))
    }

    fn finish(&mut self, now: f64, (proxy, worker, ticket): Self::Ticket, end: End) {
        self.proxies[proxy].finish(now, worker, ticket, end);
    }

    /// Spread evenly over the first period.
    fn timers(&self) -> Vec<f64> {
        let count = self.proxies.len() * self.workers;
        let first = |timer| {
            let period = self.proxies[self.owner(timer).0].tick_period()?;
            Some(self.start + period * (timer + 1) as f64 / count as f64)
        };
        (0..count).map_while(first).collect()
    }

    fn tick(&mut self, now: f64, timer: usize) -> Option<f64> {
        let (proxy, worker) = self.owner(timer);
        self.proxies[proxy].tick(now, worker);
        Some(now + self.proxies[proxy].tick_period()?)
    }

    fn probe(&self) -> Probe {
        Probe {
            ceiling: self.proxies.iter().map(P::ceiling).sum(),
            description: self.proxies.iter().map(P::describe).collect::<Vec<_>>().join(" | "),
            ..Probe::default()
        }
    }
}
