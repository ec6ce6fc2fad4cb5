//! How one client's requests to one endpoint differ from everyone's.

use super::series::{Recent, Series};
use super::tuning::*;
use crate::measure::samples::Sample;
use crate::units::Seconds;

#[derive(Default)]
pub struct Client {
    /// The logarithm of the roots of its times over everyone's, and the square of how far that strays.
    cost: Recent,
    scatter: Recent,
    failure_streak: u32,
    pub seen: Seconds,
    /// When it last counted towards what is typical of everyone.
    counted: Seconds,
    /// How many had counted when it was last compared with them.
    compared: u32,
}

impl Client {
    /// How many times the endpoint's usual time its requests take.
    pub fn factor(&self, series: &Series) -> f64 {
        let spread = series.usual().map_or(0.0, |usual| usual.spread.min(SPREAD.0 * 2.0));
        let error = self.scatter.mean.sqrt().max(spread) * self.cost.variance.sqrt();
        let differs = self.cost.variance < 1.0 / KNOWN
            && self.cost.mean.abs() > ATYPICAL.1.ln() / 2.0 + SURE * error;
        if differs { (2.0 * self.cost.mean).exp() } else { 1.0 }
    }

    /// It is compared with others' latest requests, which met the same queue. It is compared only once
    /// with each, or a change for everyone would seem to be its own while others are few.
    pub fn learn(&mut self, sample: &Sample, time: Seconds, series: &mut Series) {
        let (own, typical) = (time.0.ln() / 2.0, series.typical);
        let usual = series.usual().filter(|_| typical.variance > 0.0);
        let reach = usual.map_or(f64::INFINITY, |it| (SURE * it.spread).max(2.0 * SPREAD.0));
        if self.compared != series.counted {
            let stray = own - typical.mean - self.cost.mean;
            self.scatter.add(stray * stray * f64::from(self.cost.variance > 0.0), ATYPICAL.0);
            self.cost.add(own - typical.mean, ATYPICAL.0);
        }
        if self.factor(series) == 1.0
            && sample.end() - self.counted > UNNOTICED
            && series.last_client != sample.client
        {
            (self.counted, series.last_client) = (sample.end(), sample.client);
            series.typical.add(own.min(typical.mean + reach).max(typical.mean - reach), ATYPICAL.2);
            series.counted = series.counted.wrapping_add(1);
        }
        self.compared = series.counted;
    }

    /// Whether it keeps failing while others do not.
    pub fn is_at_fault(&mut self, failed: bool, series: &mut Series) -> bool {
        for streak in [&mut self.failure_streak, &mut series.failure_streak] {
            *streak = if failed { streak.saturating_add(1) } else { 0 };
        }
        self.failure_streak >= OWN_FAULT && series.failure_streak < self.failure_streak
    }
}
