//! Fleets to test and measure: a real store, with real Envoys or with simulated proxies.

mod cluster;
mod replica;
pub mod sim;
mod store;

pub use cluster::Cluster;
pub use replica::{Replica, SECRET, bootstrap, limiter, plugin, redis_cluster, shipped};
pub use store::{Kind, Store};

/// The limiter's name in every fleet here, and the key of its cap.
pub const NAME: &str = "api";
pub const CAP_KEY: &str = "tidegate:v1:{api}:cap";

/// One client's steady traffic, and each replica's part of it.
#[derive(Clone)]
pub struct Flow {
    pub client: String,
    pub rate: f64,
    pub spread: Vec<usize>,
}

impl Flow {
    pub fn new(client: &str, rate: f64, spread: &[usize]) -> Self {
        Self { client: client.into(), rate, spread: spread.into() }
    }

    /// Draws a replica by its part of the traffic.
    pub fn pick(&self, random: &mut fastrand::Rng) -> usize {
        let mut draw = random.usize(..self.spread.iter().sum::<usize>());
        let drawn = self
            .spread
            .iter()
            .position(|part| draw.checked_sub(*part).map(|rest| draw = rest).is_none());
        drawn.expect("the draw is below the sum")
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub admitted: u32,
    pub refused: u32,
}

impl Tally {
    pub fn count(&mut self, admitted: bool) {
        *if admitted { &mut self.admitted } else { &mut self.refused } += 1;
    }
}
