//! The proxies that the command line can name.

use crate::ideal::best_run;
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
    /// The reference, which sees the true capacity and queue
    Ideal,
}

impl Contender {
    pub fn run(self, trial: &Trial) -> Run {
        match self {
            Self::Auto => trial.run(Tidegate::new),
            Self::AdmitAll => trial.run(|_| Fixed::default()),
            Self::Static => trial.run(Fixed::rate),
            Self::Breaker => trial.run(Fixed::concurrency),
            Self::Ideal => best_run(trial).0,
        }
    }
}
