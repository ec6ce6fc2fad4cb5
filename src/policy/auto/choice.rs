//! The limit that is expected to lose least, given what is believed of the upstream.
//!
//! Too low a limit idles workers, and too high a one makes requests late or fail. Where requests are
//! quick a long queue is cheap, so doubt raises the limit. Where they are slow, doubt lowers it.

use super::curve::Hypothesis;
use super::estimate::Estimate;
use super::model::Sharing;
use super::tuning::*;
use crate::units::{Requests, Seconds, requests};

impl Estimate {
    /// What requests wait in the upstream at this load. On a shared CPU the long ones suffer most,
    /// and among proxies the queue swings far above its mean.
    fn delay(&self, it: &Hypothesis, load: f64) -> Seconds {
        let time = match it.sharing {
            Sharing::Cpu => self.vitals.long.max(self.mix),
            Sharing::Queue | Sharing::Apart => self.mix,
            Sharing::QueueAmong => self.mix * SWING,
        };
        time * (it.slowdown.exp() * (load / it.workers - 1.0).max(0.0))
    }

    /// In the last two slices.
    pub fn load(&self, picks: fn(&super::estimate::Slice) -> bool) -> f64 {
        self.slices
            .iter()
            .rev()
            .filter(|it| picks(it))
            .take(2)
            .map(|it| it.load)
            .fold(0.0, f64::max)
    }

    /// The probability that the load causes a queue that matters, and that it causes failures.
    pub fn trouble(&self) -> (f64, f64) {
        let load = self.load(|_| true);
        // Other proxies can explain any lateness at first, and a step is told from a rise only by answers.
        let is_late = self.vitals.latency - self.mix > LATE_AMONG;
        let counts = |it: &Hypothesis| f64::from(is_late || it.sharing != Sharing::QueueAmong);
        let queues = |it: &Hypothesis| {
            let is_over = load > it.workers * (1.0 + 2.0 * BLUR.0) + BLUR.1;
            counts(it) * f64::from(is_over && self.delay(it, load) > TROUBLE)
        };
        let failing = self.failures.under(load * self.vitals.places / (1.0 + MANY_FAILURES));
        (self.times.mean(&queues) / self.times.mean(&counts).max(MISTAKEN), failing)
    }

    /// The probability that the upstream has no use for twice this limit.
    pub fn is_near_knee(&self, limit: Requests) -> f64 {
        let twice = limit.0 * 2.0 + BLUR.1;
        self.times.under(twice / self.vitals.places).max(self.failures.under(twice))
    }

    /// The share that is lost of what could be served with at most `most` in flight.
    fn loss(&self, limit: f64, most: f64) -> f64 {
        let places = self.vitals.places;
        let by_time = self.times.mean(&|it| {
            let busy = (it.workers * BUSY.0 + BUSY.1 * it.workers.clamp(1.0 - CUT, 1.0)) * places;
            let late = self.delay(it, limit / places) / UNNOTICED;
            let delay_cost = (late * (DELAY_COST.0 + late * DELAY_COST.1))
                .min(DELAY_COST.2 + late.ln_1p() * DELAY_COST.1);
            (1.0 - limit / busy.min(most)).max(0.0) + delay_cost
        });
        by_time + FAILURE_COST * self.failures.mean(&|it| (1.0 - it.workers / limit).max(0.0))
    }

    /// Where nothing comes back, each request is a probe, and they must not be far apart.
    fn least_limit(&self) -> Requests {
        if self.vitals.is_stalled() { requests(1.0) } else { LEAST_LIMIT }
    }

    /// It is no more than what is `safe`, or than a little above the load that has been tried.
    pub fn best_limit(&self, safe: Requests) -> Requests {
        let growth = UNNOTICED / self.vitals.latency.max(self.mix);
        let growth = 1.0 + growth.clamp(GROWTH_OF_LIMIT.0, GROWTH_OF_LIMIT.1);
        let most = safe.0.max((self.load(|it| it.is_read) * growth + 1.0) * self.vitals.places);
        let (mut best, mut limit) = ((f64::INFINITY, most), most.min(1e6));
        while limit > self.least_limit().0 {
            let loss = self.loss(limit, most);
            best = if loss < best.0 { (loss, limit) } else { best };
            // Finely, until the best is well behind.
            limit *= if limit > best.1 * ENDED { 0.97 } else { 0.85 };
        }
        requests(best.1)
    }

    /// One load cannot tell a queue from a slowdown, so now and then the limit dips towards the knee.
    /// Proxies that share an upstream must do so together, which is why it goes by the wall clock.
    pub fn with_checks(&self, best: Requests, wall_clock: Seconds) -> Requests {
        let length = (self.vitals.width * 2.0).max(self.vitals.latency * CHECKS.0);
        let knee = self.times.quantile(CHECK_DEPTH.0) * (1.0 + BLUR.0) + 1.0 - CUT;
        let least = (best * CHECK_DEPTH.1).max(self.least_limit());
        let dip = requests(knee * self.vitals.places).within(least, best);
        let pause = if dip < best * CUT * CUT { CHECKS.1 } else { CHECKS.2 };
        let period = (length * pause).0.log2().ceil().exp2();
        if wall_clock.0 % period < length.0 { dip } else { best }
    }
}
