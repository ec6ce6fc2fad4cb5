//! The proxies that the command line can name.

use crate::engine::simulate;
use crate::reference::Reference;
use crate::tidegate::Tidegate;
use crate::{Fixed, Run, Trial};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Contender {
    /// Tidegate with its default policy
    Auto,
    /// No limit of any kind
    AdmitAll,
    /// Quotas, and a rate fixed at 95% of the healthy capacity
    Static,
    /// Quotas, and a fixed bound on requests in flight
    Breaker,
    /// The reference, which is told each pool's size and users
    Reference,
}

impl Contender {
    pub fn run(self, trial: &Trial) -> Run {
        match self {
            Self::Auto => trial.run(|seed| Tidegate::new(&trial.scenario, seed)),
            Self::AdmitAll => trial.run(|_| Fixed::default()),
            Self::Static => trial.run(|_| Fixed::rate(&trial.scenario)),
            Self::Breaker => trial.run(|_| Fixed::concurrency(&trial.scenario)),
            Self::Reference => simulate(trial, vec![Reference::new(&trial.scenario)]),
        }
    }
}
