//! The requests that wait for one bound, and whether waiting can still absorb them.

use super::tuning::*;
use crate::units::Seconds;

#[derive(Default)]
pub struct Backlog {
    /// When requests began to wait without a break, and when one last did.
    pub since: Seconds,
    pub last: Seconds,
    /// How many wait, and the most of late.
    count: f64,
    peak: f64,
    pub refuses: bool,
}

impl Backlog {
    pub fn resume(refuses: bool, now: Seconds) -> Self {
        Self { since: now - BURST * f64::from(refuses), last: now, refuses, ..Self::default() }
    }

    pub fn observe(&mut self, count: u32, has_refused: bool, elapsed: Seconds, now: Seconds) {
        self.count = count.into();
        self.peak = self.count.max(self.peak / (1.0 + elapsed / BURST));
        if count > 0 || has_refused && self.refuses {
            // Refusing keeps the queue short, so it is often empty though the overload goes on.
            let gap = if self.refuses { LONG_WAIT.1 } else { SHORT_WAIT.0 / 2.0 };
            (self.since, self.last) = (if now - self.last > gap { now } else { self.since }, now);
        }
    }

    /// Refusals begin once overload `is_shown`, has outlasted a burst, and is not draining away.
    /// While the upstream `is_silent` it may only have paused.
    pub fn decide(&mut self, is_shown: bool, is_silent: bool, now: Seconds) {
        if is_silent && !self.refuses {
            self.since = now;
        }
        let stands = self.last - self.since >= BURST && self.count >= self.peak * ENDED;
        self.refuses = is_shown && self.is_binding(now) && (self.refuses || stands);
    }

    pub fn is_binding(&self, now: Seconds) -> bool {
        now - self.last < LONG_WAIT.1
    }
}
