//! One scenario with one seed: the same requests for whichever proxy is tried.

use crate::engine::simulate;
use crate::model::{Record, Request, Scenario, Score, schedule};
use crate::{Contender, Proxy, Run};

pub struct Trial {
    pub scenario: Scenario,
    pub seed: u64,
    pub requests: Vec<Request>,
    /// When to note the queue and the proxies' state, in order.
    pub probe_times: Vec<f64>,
}

impl Trial {
    pub fn new(scenario: Scenario, seed: u64) -> Self {
        Self { requests: schedule(&scenario, seed), scenario, seed, probe_times: Vec::new() }
    }

    /// `make` is called once for each of the scenario's proxies, with a seed far from the others'.
    pub fn run<P: Proxy>(&self, make: impl FnMut(u64) -> P) -> Run {
        let seeds = (0..self.scenario.proxies as u64).map(|nth| self.seed << 40 | nth << 32);
        simulate(self, seeds.map(make).collect())
    }

    pub fn record(&self, run: &Run) -> Record<'_> {
        Record::new(&self.scenario, &self.requests, run.attempts.clone())
    }

    pub fn score(&self, run: &Run) -> Score {
        self.record(run).score()
    }

    pub fn reference(&self) -> Score {
        self.score(&Contender::Reference.run(self))
    }
}
