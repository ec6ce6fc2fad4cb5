//! Plain means over the latest requests under one bound.

use super::history::{Fate, Timing, count, select, sum};
use super::tuning::*;
use crate::units::{Seconds, seconds};

pub struct Vitals {
    pub latency: Seconds,
    /// The mean usual time, with each request weighted by its own.
    pub long: Seconds,
    /// Places that are held for each request in the upstream. Uploads and failures hold more.
    pub places: f64,
    /// Shares of the requests.
    pub expired: f64,
    pub failed: f64,
    /// When a request was last let in, and for how long none has ended.
    pub admitted: Seconds,
    pub silence: Seconds,
    /// Those in flight that are overdue, and so hold no place.
    pub overdue: f64,
    /// Of a slice.
    pub width: Seconds,
}

impl Default for Vitals {
    fn default() -> Self {
        let (latency, long, width) = (UNKNOWN_TIME, UNKNOWN_TIME, SLICE.0);
        Self {
            latency,
            long,
            places: 1.0,
            expired: 0.0,
            failed: 0.0,
            overdue: 0.0,
            admitted: Seconds::ZERO,
            silence: Seconds::ZERO,
            width,
        }
    }
}

/// One request that hangs, or an old stream, must not set the pace of everything.
fn bounded(timing: &Timing, time: Seconds) -> Seconds {
    time.min(timing.sample.held * 2.0).min(SLOWEST)
}

impl Vitals {
    pub fn is_stalled(&self) -> bool {
        self.expired > 0.5
    }

    /// `own` are in the order that they ended.
    pub fn measure(&mut self, own: &[&Timing], now: Seconds) {
        let open = select(own, &|it| it.fate == Fate::Open);
        let age =
            seconds(sum(&open, &|it| bounded(it, it.sample.held).0) / (sum(&open, &|_| 1.0) + 1.0));
        let may_have_recovered = self.is_stalled() && age * 4.0 < self.latency;
        let mut ended: Vec<&Timing> = Vec::new();
        for it in own.iter().rev().filter(|it| it.fate != Fate::Open) {
            let (kept, age) = (ended.len() as f64, now - it.sample.end());
            let is_prompt = |later: &&Timing| later.sample.latency * 4.0 < it.sample.latency;
            let has_recovered = may_have_recovered && kept >= KNOWN && ended.iter().all(is_prompt);
            if has_recovered
                || kept >= 2.0 * HANDFUL && age > self.latency.max(UNNOTICED)
                || kept >= 2.0 * KNOWN && age > self.latency * 4.0 + IDLE
            {
                break;
            }
            ended.push(it);
        }
        let Some((newest, oldest)) = ended.first().zip(ended.last()) else {
            return;
        };
        let count = count(&ended);
        let mean = |value: &dyn Fn(&Timing) -> f64| sum(&ended, value) / count;
        let works = |power| {
            [&ended, &open].map(|all| sum(all, &|it| it.work().0.powi(power))).iter().sum::<f64>()
        };
        let latency = seconds(mean(&|it| bounded(it, it.sample.latency).0));
        let gap = (now - oldest.sample.end()) / count;
        *self = Self {
            latency,
            long: seconds(works(2) / works(1)),
            places: ((mean(&|it| it.sample.held.0) + 1e-9)
                / (mean(&|it| it.stay().min(it.sample.held * 2.0).0) + 1e-9))
                .clamp(1e-3, 1e3),
            expired: mean(&|it| f64::from(it.fate == Fate::Expired)),
            failed: mean(&|it| f64::from(it.fate == Fate::Failed)),
            overdue: sum(&open, &|it| f64::from(it.sample.held < it.sample.latency)),
            admitted: own.iter().map(|it| it.sample.start).fold(Seconds::ZERO, Seconds::max),
            silence: now - newest.sample.end(),
            width: (latency.max(age * CUT) * SLICE.1)
                .max((gap * SLICE.2).min(YOUTH.0))
                .max(SLICE.0),
        };
    }
}
