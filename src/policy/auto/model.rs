//! How requests take longer under load.
//!
//! ```text
//! excess = max(0, requests in flight / workers - 1)
//! time   = slowdown × (usual time + excess × the mix's usual time)    where requests queue
//! time   = slowdown × usual time × (1 + excess)                       where they share a CPU
//! ```
//!
//! A service that is merely slow has a slowdown, and workers to spare. Only lateness that rises with
//! load makes a knee.

use super::reading::Reading;
use super::tuning::*;
use crate::units::Seconds;

/// How requests share the workers.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Cpu,
    Queue,
    /// With other proxies, each taken to have in flight what this one has on average.
    QueueAmong,
    /// Not at all. The slowdown is then only that of the quick endpoints.
    Apart,
}

pub const SHARINGS: [Sharing; 4] =
    [Sharing::Cpu, Sharing::Queue, Sharing::QueueAmong, Sharing::Apart];

/// What some requests met.
#[derive(Clone, Copy, Default)]
pub struct Conditions {
    /// Requests in flight: as they were let in, through their lives, and of late on average.
    pub at_entry: f64,
    pub through: [f64; 3],
    pub mean: f64,
    /// The mean usual time of all.
    pub mix: Seconds,
}

/// What one hypothesis expects of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Forecast {
    /// In the logarithm.
    pub slowdown: f64,
    /// What each request waits, and the share by which each is stretched, before the slowdown.
    pub delay: Seconds,
    pub stretch: f64,
    /// The usual time beyond which the slowdown does not apply.
    pub spares: Option<Seconds>,
    /// The variance of that wait or stretch, over its square.
    pub roughness: f64,
}

fn blur(load: f64) -> f64 {
    BLUR.0 * load + BLUR.1.min(load * (1.0 - CUT)) + 1e-6
}

/// The shorter a queue, the more of it is chance.
fn roughness(least: f64, queue: f64, load: f64) -> f64 {
    least * least + (blur(load) / (queue + blur(load))).powi(2)
}

impl Conditions {
    pub fn forecast(&self, workers: f64, slowdown: f64, sharing: Sharing) -> Forecast {
        let loads = match sharing {
            Sharing::Cpu => &self.through[..],
            Sharing::Queue | Sharing::Apart => &[self.at_entry],
            Sharing::QueueAmong => &[self.mean],
        };
        let speed = |load: &f64| {
            let (over, blur) = (load - workers, blur(*load));
            let queue = if over.abs() < blur { (over + blur).powi(2) / (4.0 * blur) } else { over };
            workers / (workers + queue.max(0.0))
        };
        let excess = (loads.len() as f64 / loads.iter().map(speed).sum::<f64>() - 1.0).max(0.0);
        let roughness = roughness(ROUGHNESS.1, excess * workers, self.at_entry);
        let forecast = Forecast { slowdown, roughness, ..Forecast::default() };
        match sharing {
            Sharing::Cpu => Forecast { stretch: excess, ..forecast },
            Sharing::Apart => Forecast { spares: Some(self.mix * CUT), ..forecast },
            _ => Forecast { delay: self.mix * excess, ..forecast },
        }
    }

    /// The variance that the formulas add to a reading, if this is the slowdown. Were each
    /// hypothesis to have its own, that alone would favour some.
    pub fn noise(&self, reading: &Reading, slowdown: f64) -> f64 {
        let stretch = (reading.value - slowdown).exp().clamp(1.0, 1e6);
        let excess = (stretch - 1.0) * (reading.usual / self.mix).min(1.0);
        let load = self.most();
        roughness(ROUGHNESS.0, load * excess / (1.0 + excess), load) * (1.0 - 1.0 / stretch).powi(2)
    }

    pub fn most(&self) -> f64 {
        self.through.into_iter().fold(self.at_entry.max(self.mean), f64::max)
    }
}

impl Forecast {
    /// What load adds to a request that usually takes this long.
    pub fn queue(&self, usual: Seconds) -> Seconds {
        (usual * self.stretch + self.delay) * self.slowdown.exp()
    }

    /// The usual time of a request that has taken this long.
    pub fn usual(&self, time: Seconds) -> Seconds {
        (time / self.slowdown.exp() - self.delay) / (1.0 + self.stretch)
    }

    pub fn part_of_slowdown(&self, reading: &Reading) -> f64 {
        f64::from(self.spares.is_none_or(|spared| reading.usual < spared))
    }

    /// What it expects the reading to be, and the variance of that.
    pub fn expect(&self, reading: &Reading) -> (f64, f64) {
        let excess = self.stretch + self.delay / reading.usual;
        (
            self.slowdown * self.part_of_slowdown(reading) + (1.0 + excess).ln(),
            self.roughness * (excess / (1.0 + excess)).powi(2),
        )
    }
}
