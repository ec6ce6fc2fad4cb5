//! One scenario with one seed: the same requests for whichever proxy is tried.

use crate::engine::simulate;
use crate::fleet::Fleet;
use crate::ideal::best_run;
use crate::{Proxy, Run};
use tidegate_model::{Record, Request, Scenario, Score, schedule};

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

    /// `make` is called once for each of the scenario's proxies.
    pub fn run<P: Proxy>(&self, make: impl FnMut(&Scenario) -> P) -> Run {
        simulate(self, Fleet::new(&self.scenario, self.seed, make))
    }

    pub fn record(&self, run: &Run) -> Record<'_> {
        Record::new(&self.scenario, &self.requests, run.attempts.clone())
    }

    pub fn score(&self, run: &Run) -> Score {
        self.record(run).score()
    }

    /// What a limiter that sees the true capacity and queue loses on these requests.
    pub fn reference_loss(&self) -> f64 {
        best_run(self).1
    }
}
