//! When a window's count starts again, and the wall clock that this goes by.

use crate::host::Host;
use crate::units::{Seconds, TokenRate, seconds};
use std::cell::Cell;
use std::rc::Rc;

/// Resets are kept modulo this many seconds, which is over four times the longest period.
const CYCLE: i64 = 1 << 28;
/// How long the wall clock is taken to have run with the monotonic one.
const TRUSTED_FOR: Seconds = seconds(0.1);

/// The end of a period.
///
/// A count is stored as a bucket, in shared data and in Redis, with its reset in the bits of the
/// rate. Such a rate is below 1e-18, so whatever takes the count for a debt sees it never repaid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reset(u32);

impl Reset {
    pub fn at(unix_time: i64) -> Self {
        Self((CYCLE + unix_time.rem_euclid(CYCLE)) as u32)
    }

    /// `None` for the rate of a real bucket.
    pub fn in_rate(rate: f32) -> Option<Self> {
        (CYCLE..2 * CYCLE).contains(&rate.to_bits().into()).then_some(Self(rate.to_bits()))
    }

    pub fn as_rate(self) -> TokenRate {
        TokenRate::new(f32::from_bits(self.0).into())
    }

    /// Negative if it comes before `other`.
    pub fn seconds_after(self, other: Self) -> i64 {
        (i64::from(self.0) - i64::from(other.0) + CYCLE / 2).rem_euclid(CYCLE) - CYCLE / 2
    }

    /// Negative once it has passed.
    pub fn left(self, unix_time: Seconds) -> Seconds {
        seconds(self.seconds_after(Self::at(unix_time.0 as i64)) as f64 - unix_time.0.fract())
    }
}

/// Unix time, without a call into the host for each request.
pub struct WallClock {
    host: Rc<dyn Host>,
    /// The last reading, and the monotonic time at which it was made.
    last: Cell<(Seconds, Seconds)>,
}

impl WallClock {
    pub fn new(host: Rc<dyn Host>) -> Self {
        Self { host, last: Cell::new((Seconds::ZERO, -Seconds::INFINITY)) }
    }

    /// It may miss a step that the clock has just made.
    pub fn estimate(&self, now: Seconds) -> Seconds {
        let (time, read_at) = self.last.get();
        if now - read_at < TRUSTED_FOR { time + (now - read_at) } else { self.read(now) }
    }

    pub fn read(&self, now: Seconds) -> Seconds {
        if self.last.get().1 != now {
            self.last.set((self.host.wall_clock(), now));
        }
        self.last.get().0
    }

    /// No count is given up on an estimate.
    pub fn has_passed(&self, reset: Reset, now: Seconds) -> bool {
        let passed = |time| reset.left(time) <= Seconds::ZERO;
        passed(self.estimate(now)) && passed(self.read(now))
    }
}
