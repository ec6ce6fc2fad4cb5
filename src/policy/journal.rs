//! Why the ceiling moved: its last few changes of direction.

use crate::units::{Seconds, TokenRate};
use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    Latency,
    QueueDelay,
    ErrorRate,
    Saturation,
    Healthy,
    NoEffect,
    Lapsed,
    Config,
}

/// A signal and its reading.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Cause {
    signal: u64,
    reading: f64,
}

impl Signal {
    pub fn at(self, reading: f64) -> Cause {
        Cause { signal: self as u64, reading }
    }
}

/// Rounds to two decimal places, or to three significant digits of a small value.
pub fn rounded(value: f64) -> f64 {
    let mut scale = 100.0;
    while value != 0.0 && (value * scale).abs() < 100.0 {
        scale *= 10.0;
    }
    (value * scale).round() / scale
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let is = |signal: Signal| self.signal == signal as u64;
        let milliseconds = (self.reading * 1e3).round();
        if is(Signal::Latency) {
            write!(f, "latency_p95 {milliseconds}ms")
        } else if is(Signal::QueueDelay) {
            write!(f, "queue delay {milliseconds}ms")
        } else if is(Signal::ErrorRate) {
            write!(f, "error_rate {}", rounded(self.reading))
        } else if is(Signal::Saturation) {
            write!(f, "saturation {}", rounded(self.reading))
        } else if is(Signal::Healthy) {
            write!(f, "healthy, latency {milliseconds}ms")
        } else if is(Signal::NoEffect) {
            write!(f, "throttling did not help, latency {milliseconds}ms")
        } else if is(Signal::Lapsed) {
            write!(f, "no trouble for {}s", self.reading.round())
        } else {
            f.write_str("config")
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Change {
    /// Zero for an unused entry.
    pub at: Seconds,
    pub from: TokenRate,
    pub to: TokenRate,
    pub cause: Cause,
}

/// Newest first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Journal(pub [Change; 8]);

impl Journal {
    /// Says whether this is a change of direction. A move that goes on only extends its entry.
    pub fn record(&mut self, change: Change) -> bool {
        let [last, ..] = &mut self.0;
        let turned = last.at == Seconds::ZERO || (last.to > last.from) != (change.to > change.from);
        if turned || last.cause.signal != change.cause.signal {
            self.0.rotate_right(1);
            self.0[0] = change;
        } else {
            *last = Change { from: last.from, ..change };
        }
        turned
    }
}
