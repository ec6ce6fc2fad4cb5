//! Holds traffic back while errors come from overload, and lets go when that does not help.
//!
//! Errors are suspected only when they are spread over clients and endpoints, and either strike
//! at higher load than successes do or are too many to ignore. Then a cap is tried, on the load
//! or on the rate. If the errors fall it stays, and creeps up until they return. If they do not,
//! they are the upstream's own, and become the background.

use super::latency::Latency;
use crate::config::Adapt;
use crate::control::Observation;
use crate::gate::samples::{Counts, Moments, Spread};
use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};

const NO_CAP: u64 = 0;
const LOAD_CAP: u64 = 1;
const RATE_CAP: u64 = 2;

/// Errors that show no link to load are worth a trial from this share of requests.
const TOO_MANY: f64 = 0.12;
/// Above this share of errors there is next to nothing left to lose.
const DOWN: f64 = 0.9;
/// After a trial that did not help, a link to load alone starts no other for this long.
const REST: Seconds = 10.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Window {
    /// Negative while outcomes from before the last change are still coming in.
    span: Seconds,
    counts: Counts,
    served: Moments,
    failed: Moments,
    seen: Spread,
    failing: Spread,
}

impl Window {
    fn outcomes(&self) -> f64 {
        self.counts.outcomes - self.counts.held
    }

    fn error_rate(&self) -> f64 {
        self.failed.count / self.outcomes().max(1.0)
    }

    /// Standard errors by which failures met more load than successes.
    fn link_to_load(&self) -> f64 {
        let (served, failed) = (&self.served, &self.failed);
        let variance = served.load_variance().max(failed.load_variance()).max(0.25);
        let error = (variance * (1.0 / served.count + 1.0 / failed.count)).sqrt();
        (failed.load() - served.load()) / error
    }

    fn is_widespread(&self) -> bool {
        let spread = |failing: u64, seen: u64| {
            let (failing, seen) = (
                f64::from(failing.count_ones()),
                f64::from(seen.count_ones()),
            );
            failing >= seen.min(2.0) && failing >= 0.3 * seen.min(self.failed.count)
        };
        self.error_rate() > DOWN
            || spread(self.failing.clients, self.seen.clients)
                && spread(self.failing.endpoints, self.seen.endpoints)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Errors {
    kind: u64,
    cap: f64,
    /// The share by which the cap next rises.
    step: f64,
    /// The error rate that throttling does not change.
    background: f64,
    pub error_rate: f64,
    /// The excess error rate and the cap before the current run of cuts; zero between runs.
    run_excess: f64,
    run_cap: f64,
    unused: Seconds,
    rest: Seconds,
    window: Window,
}

impl Errors {
    pub fn load_cap(&self) -> Option<f64> {
        (self.kind == LOAD_CAP).then_some(self.cap)
    }

    pub fn rate_cap(&self) -> Option<f64> {
        (self.kind == RATE_CAP).then_some(self.cap)
    }

    pub fn is_capping(&self) -> bool {
        self.kind != NO_CAP
    }

    /// Returns true if a cap has just been found not to help.
    pub fn observe(
        &mut self,
        adapt: &Adapt,
        latency: &Latency,
        least_rate: f64,
        seen: &Observation,
    ) -> bool {
        let (window, samples) = (&mut self.window, &seen.samples);
        self.rest -= seen.elapsed;
        let settling = window.span < 0.0;
        window.span += seen.elapsed;
        if settling {
            window.span = window.span.min(0.0);
            return false;
        }
        // Until a failure comes, only the latest successes are worth comparing it with.
        let keep = if self.kind == NO_CAP && window.failed.count < 1.0 {
            (-seen.elapsed / 0.1).exp()
        } else {
            1.0
        };
        window.span = (window.span - seen.elapsed) * keep + seen.elapsed;
        window.counts.blend(keep, &samples.counts);
        window.served.blend(keep, &samples.served);
        window.failed.blend(1.0, &samples.failed);
        window.seen.add(samples.seen);
        window.failing.add(samples.failing);
        if self.is_capping() {
            return self.adjust(adapt, latency, least_rate);
        }
        self.background *= if samples.failed.count == 0.0 {
            1.0 / (1.0 + 0.2 * self.background * samples.served.count)
        } else {
            1.0
        };
        self.suspect(adapt, latency, least_rate);
        false
    }

    fn restart(&mut self, settle: Seconds) {
        self.window = Window {
            span: -settle,
            ..Window::zeroed()
        };
    }

    /// The share of errors beyond the background, less what chance could explain.
    fn excess(&self) -> f64 {
        let (rate, background) = (self.window.error_rate(), self.background);
        rate - background
            - 2.5 * (background * (1.0 - background) / self.window.outcomes().max(1.0)).sqrt()
    }

    fn suspect(&mut self, adapt: &Adapt, latency: &Latency, least_rate: f64) {
        let window = self.window;
        if window.failed.count < 8.0 || window.span < 0.05 {
            if window.span > 5.0 + 20.0 * latency.normal {
                self.restart(0.0);
            }
            return;
        }
        let (rate, excess) = (window.error_rate(), self.excess());
        let linked = window.link_to_load() > 4.0 && self.rest <= 0.0 && rate > adapt.error_rate();
        let many = excess > TOO_MANY.max(adapt.error_rate()) && window.failed.count >= 16.0;
        if window.is_widespread() && (linked || many) {
            let by_load = linked || window.counts.expired > 0.5 * window.failed.count;
            let level = if by_load {
                window.failed.load()
            } else {
                window.outcomes() / window.span
            };
            *self = Self {
                kind: if by_load { LOAD_CAP } else { RATE_CAP },
                cap: level,
                error_rate: rate,
                run_excess: rate - self.background,
                run_cap: level,
                ..*self
            };
            let kept = if linked && rate < DOWN {
                0.7
            } else {
                (0.9 * (1.0 - excess)).min(0.75)
            };
            self.cut(kept, latency, least_rate);
        } else if window.failed.count >= 32.0 {
            self.background = if window.is_widespread() || window.error_rate() < self.background {
                rate
            } else {
                self.background.max(rate.min(0.5))
            };
            self.restart(0.0);
        }
    }

    fn cut(&mut self, kept: f64, latency: &Latency, least_rate: f64) {
        self.cap = (self.cap * kept).max(if self.kind == LOAD_CAP {
            1.0
        } else {
            least_rate
        });
        self.step = if self.error_rate > DOWN { 1.0 } else { 0.01 };
        self.unused = 0.0;
        self.restart(
            0.025
                + self
                    .window
                    .failed
                    .latency()
                    .max(latency.recent.latency())
                    .min(2.0),
        );
    }

    fn adjust(&mut self, adapt: &Adapt, latency: &Latency, least_rate: f64) -> bool {
        let window = self.window;
        let wanted = if self.step >= 0.5 {
            3.0
        } else {
            30.0 + 200.0 * self.background
        };
        let waited = window.span > (5.0 * latency.normal).max(1.0);
        if !(window.outcomes() >= wanted && window.span >= 0.05 || waited) {
            return false;
        }
        if window.outcomes() < 1.0 {
            // An empty window says nothing, but a cap that nobody meets any more can go.
            if window.span > REST
                && window.counts.shed_for_load + window.counts.shed_for_rate == 0.0
            {
                self.kind = NO_CAP;
            }
            return false;
        }
        let excess = self.excess();
        self.error_rate = window.error_rate();
        if excess > adapt.error_rate() && (window.is_widespread() || window.failed.count < 4.0) {
            let unmoved = self.error_rate - self.background > 0.6 * self.run_excess
                && self.cap <= 0.76 * self.run_cap;
            if unmoved && self.error_rate < DOWN && self.run_excess > 0.0 && self.step < 0.5 {
                *self = Self {
                    background: self
                        .error_rate
                        .max(self.background + self.run_excess)
                        .min(DOWN),
                    rest: REST,
                    ..Self::zeroed()
                };
                return true;
            }
            if self.run_excess == 0.0 || self.step >= 0.5 {
                (self.run_excess, self.run_cap) = (self.error_rate - self.background, self.cap);
            }
            self.cut(1.0 - excess.clamp(0.05, 0.5), latency, least_rate);
            return false;
        }
        self.run_excess = 0.0;
        if window.counts.shed_for_load + window.counts.shed_for_rate > 0.0 {
            // A cap on load that sheds while nothing queues is leaving workers idle.
            let idle = self.kind == LOAD_CAP
                && latency.delay() < 0.1 * latency.normal
                && self.step >= 0.04;
            self.cap *= 1.0 + self.step;
            self.step = (self.step * if idle { 4.0 } else { 1.6 }).min(1.0);
            self.unused = 0.0;
        } else {
            self.unused += window.span;
            if self.unused > (5.0 * latency.normal).max(0.5) {
                self.kind = NO_CAP;
            }
        }
        self.restart(0.0);
        false
    }
}
