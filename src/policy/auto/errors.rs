//! Holds traffic back while errors come from overload, and lets go when that does not help.
//!
//! Errors are suspected only when they are spread over clients and endpoints, and either strike
//! at higher load than successes do or are too many to ignore. Then a cap is tried, on the load
//! or on the rate. If the errors fall it stays, and creeps up until they return. If they do not,
//! they are the upstream's own, and become the background.

use super::latency::Latency;
use crate::config::Adapt;
use crate::host::Seconds;
use crate::measure::samples::{Counts, Moments, Spread};
use crate::policy::Observation;
use bytemuck::{Pod, Zeroable};

const NO_CAP: u64 = 0;
const LOAD_CAP: u64 = 1;
const RATE_CAP: u64 = 2;

/// Errors that show no link to load are worth a trial from this share of requests.
const TOO_MANY: f64 = 0.12;
/// Above this share of errors there is next to nothing left to lose.
const DOWN: f64 = 0.9;
/// A trial that did not help is not repeated for this long.
const REST: Seconds = 60.0;

/// The outcomes since the first failure or, under a cap, since it last moved.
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
    fn add(&mut self, seen: &Observation) {
        let settling = self.span < 0.0;
        self.span += seen.elapsed;
        if settling {
            self.span = self.span.min(0.0);
            return;
        }
        self.counts.blend(1.0, &seen.samples.counts);
        self.served.blend(1.0, &seen.samples.served);
        self.failed.blend(1.0, &seen.samples.failed);
        self.seen.add(seen.samples.seen);
        self.failing.add(seen.samples.failing);
    }

    fn outcomes(&self) -> f64 {
        self.counts.outcomes - self.counts.held
    }

    fn error_rate(&self) -> f64 {
        self.failed.count / self.outcomes().max(1.0)
    }

    /// The part of the latency that is spent waiting.
    fn queued_share(&self, latency: &Latency) -> f64 {
        1.0 - latency.normal / self.served.latency().max(latency.normal)
    }

    fn shed(&self) -> f64 {
        self.counts.shed_for_load + self.counts.shed_for_rate
    }

    /// The share of errors beyond `background`, less what chance could explain.
    fn excess(&self, background: f64) -> f64 {
        self.error_rate()
            - background
            - 2.5 * (background * (1.0 - background) / self.outcomes().max(1.0)).sqrt()
    }

    /// Whether failures clearly met more load than successes did.
    fn is_linked_to_load(&self) -> bool {
        let (served, failed) = (&self.served, &self.failed);
        let variance = served.load_variance().max(failed.load_variance()).max(0.25);
        failed.load() - served.load()
            > 4.0 * (variance * (1.0 / served.count + 1.0 / failed.count)).sqrt()
    }

    fn is_widespread(&self) -> bool {
        let spread = |failing: u64, seen: u64| {
            let (failing, seen) = (f64::from(failing.count_ones()), f64::from(seen.count_ones()));
            failing >= seen.min(2.0).min(self.failed.count)
                && failing >= 0.3 * seen.min(self.failed.count)
        };
        // A new client's first requests count among the newcomers, but it is still only one.
        let known = self.failing.clients & !Spread::NEWCOMERS;
        spread(if known == 0 { self.failing.clients } else { known }, self.seen.clients)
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
    /// The error rate and the throughput before the current run of cuts; zero between runs.
    run_error_rate: f64,
    run_throughput: f64,
    /// The cap before the last run of cuts.
    run_cap: f64,
    /// Whether this cap has been seen to bring the errors down.
    helped: u64,
    /// Whether requests have queued upstream under this cap.
    had_queue: u64,
    unused: Seconds,
    idle: Seconds,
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
        let was_resting = self.rest > 0.0;
        self.rest -= seen.elapsed;
        if was_resting && self.rest <= 0.0 {
            self.background = self.background.min(TOO_MANY);
        }
        if self.is_capping() {
            let counts = &seen.samples.counts;
            let traffic =
                counts.outcomes + counts.admitted + counts.shed_for_load + counts.shed_for_rate;
            self.idle = if traffic + seen.load > 0.0 { 0.0 } else { self.idle + seen.elapsed };
            // With no traffic the cap cannot be tested, and the next burst must not meet it.
            if self.idle > 1.5 {
                *self = Self::zeroed();
                return false;
            }
            self.window.add(seen);
            return self.adjust(adapt, latency, least_rate);
        }
        if self.background > 0.0 || self.window.failed.count + seen.samples.failed.count > 0.0 {
            self.window.add(seen);
            self.suspect(adapt, latency, least_rate);
        }
        false
    }

    fn restart(&mut self, settle: Seconds) {
        self.window = Window { span: -settle, ..Window::zeroed() };
    }

    fn suspect(&mut self, adapt: &Adapt, latency: &Latency, least_rate: f64) {
        let window = self.window;
        let (rate, excess) = (window.error_rate(), window.excess(self.background));
        let queueing =
            latency.delay() > 0.5 * latency.normal && window.failed.load() > window.served.load();
        let linked = window.failed.count >= 8.0
            && window.is_linked_to_load()
            && self.rest <= 0.0
            && rate > adapt.error_rate();
        let by_load = linked || queueing || window.counts.expired > 0.5 * window.failed.count;
        // A cap on the rate starts from the goodput, which takes longer to measure.
        let measured = window.span >= if by_load || rate > DOWN { 0.07 } else { 0.4 };
        let many = window.failed.count >= 16.0 && excess > TOO_MANY.max(adapt.error_rate());
        if measured && window.is_widespread() && (linked || many) {
            self.kind = if by_load { LOAD_CAP } else { RATE_CAP };
            self.cap = if by_load { window.failed.load() } else { window.outcomes() / window.span };
            (self.error_rate, self.run_error_rate, self.helped, self.had_queue) = (rate, 0.0, 0, 0);
            self.cut(
                if by_load && rate < DOWN { 0.57 } else { (0.85 * (1.0 - excess)).min(0.7) },
                latency,
                least_rate,
            );
        } else if measured && (window.failed.count >= 32.0 || window.outcomes() >= 400.0) {
            // Errors that were not worth a trial are the background. A trial's verdict only fades.
            let noise = 2.0 * (rate / window.outcomes()).sqrt();
            self.background = if self.rest > 0.0 {
                self.background.min(rate + noise)
            } else {
                rate.min(if window.is_widespread() { TOO_MANY } else { 0.5 })
            };
            self.restart(0.0);
        }
    }

    fn cut(&mut self, kept: f64, latency: &Latency, least_rate: f64) {
        if self.run_error_rate == 0.0 {
            self.run_cap = self.cap;
        }
        if self.run_error_rate == 0.0 || self.is_down() {
            self.run_error_rate = self.error_rate;
            self.run_throughput = self.window.outcomes() / self.window.span;
        }
        self.cap = (self.cap * kept).max(if self.kind == LOAD_CAP { 2.0 } else { least_rate });
        self.step = if self.is_down() { 2.0 } else { 0.01 };
        self.unused = 0.0;
        self.restart(0.025 + self.window.failed.latency().max(latency.recent.latency()).min(2.0));
    }

    /// Cuts overshoot while an abandoned queue drains, and a cap that low must climb back quickly.
    fn is_cut_deep(&self) -> bool {
        self.cap < 0.3 * self.run_cap
    }

    pub fn is_down(&self) -> bool {
        self.error_rate > DOWN
    }

    fn adjust(&mut self, adapt: &Adapt, latency: &Latency, least_rate: f64) -> bool {
        let window = self.window;
        // The queue that this cap used to keep has gone, so the upstream has room again.
        let relieved =
            self.had_queue != 0 && window.failed.count == 0.0 && window.queued_share(latency) < 0.2;
        let wanted = if self.step >= 0.5 {
            2.0
        } else if self.is_cut_deep() && window.failed.count == 0.0 {
            6.0
        } else if relieved {
            20.0
        } else {
            30.0 + 200.0 * self.background.max(0.5 * self.run_error_rate.min(0.3))
        };
        let waited = window.span > (5.0 * latency.normal).max(1.0);
        if !(window.outcomes() >= wanted && window.span >= 0.02 || waited) {
            return false;
        }
        if window.outcomes() < 1.0 {
            // An empty window says nothing.
            return false;
        }
        let (excess, was_down) = (window.excess(self.background), self.is_down());
        self.error_rate = window.error_rate();
        if was_down && self.kind == RATE_CAP && window.failed.count == 0.0 {
            // An outage says nothing of capacity. From here the ceiling climbs by itself.
            self.kind = NO_CAP;
            self.restart(0.0);
        } else if excess <= adapt.error_rate() || !window.is_widespread() {
            self.raise(latency);
        } else if was_down && !self.is_down() {
            // The window straddles a recovery, so the next one will say more.
            self.restart(0.0);
        } else if self.cuts_did_nothing() {
            *self = Self {
                background: self.error_rate.max(self.run_error_rate).min(DOWN),
                rest: REST,
                ..Self::zeroed()
            };
            return true;
        } else {
            let most = match (self.is_down(), self.kind) {
                (true, _) => 0.5,
                (_, LOAD_CAP) => 0.25,
                _ => (0.07 * window.failed.count).clamp(0.07, 0.5),
            };
            let to_goodput = (1.0 - self.error_rate) * window.outcomes() / window.span / self.cap;
            let kept =
                if self.kind == RATE_CAP { to_goodput.min(1.0 - excess) } else { 1.0 - excess };
            self.cut(kept.clamp(1.0 - most, 0.94), latency, least_rate);
        }
        false
    }

    /// Relieving an overload costs errors but no successes. These cuts have cost both alike.
    fn cuts_did_nothing(&self) -> bool {
        let goodput = (1.0 - self.error_rate) * self.window.outcomes() / self.window.span;
        let earlier_goodput = (1.0 - self.run_error_rate) * self.run_throughput;
        let errors_stayed =
            self.error_rate - self.background > 0.55 * (self.run_error_rate - self.background);
        self.run_error_rate > 0.0
            && !self.is_down()
            && errors_stayed
            && goodput < earlier_goodput * if self.helped != 0 { 0.55 } else { 0.75 }
    }

    fn raise(&mut self, latency: &Latency) {
        (self.run_error_rate, self.helped) = (0.0, 1);
        // Whatever is shed under a cap far above its use is shed by another limit.
        let used = match self.kind {
            RATE_CAP => self.window.counts.admitted / self.window.span,
            _ => self.window.served.load(),
        };
        let far_above_use = self.cap > 4.0 * used + 10.0;
        if self.window.shed() > 0.0 && !far_above_use {
            // With requests waiting upstream a higher cap gains nothing. With none it is leaving
            // workers idle.
            let queued_share = self.window.queued_share(latency);
            self.had_queue |= u64::from(queued_share > 0.35);
            let jump = if self.had_queue != 0 { 0.25 } else { 0.1 };
            self.step = match self.kind {
                _ if self.is_cut_deep() => self.step.max(1.0),
                LOAD_CAP if queued_share < 0.2 && self.step > 0.004 => (self.step * 3.0).max(jump),
                LOAD_CAP if queued_share * self.window.served.load() > 3.0 && self.step < 0.5 => {
                    0.005
                }
                // Windows are long at low rates, and must not make a recovery as much slower.
                _ => self.step * (1.0 + 1.5 * self.window.span).clamp(1.25, 3.0),
            }
            .min(2.0);
            self.cap *= 1.0 + self.step;
            self.unused = 0.0;
        } else {
            self.unused += self.window.span;
            if self.unused > (5.0 * latency.normal).max(0.5) {
                self.kind = NO_CAP;
            }
        }
        self.restart(0.0);
    }
}
