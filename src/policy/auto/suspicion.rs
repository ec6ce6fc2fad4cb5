//! Notices a queue that grows.
//!
//! Being late proves nothing: a service can get slower with no queue. But then every request is late
//! in the same way, and those that are only a little late keep coming. Behind a growing queue they
//! dry up. That test is sound even while the slowest requests have yet to come back.

use super::tuning::*;
use crate::units::Seconds;
use std::collections::VecDeque;

/// The late requests kept at each of several scales. Each scale keeps one in `THINNING` of the last.
const KEPT_AT_EACH_SCALE: usize = 64;
const THINNING: u32 = 8;
const SCALES: usize = 5;
/// The numbers of latest requests that are tried as a window.
const WINDOWS: [usize; 7] = [8, 11, 16, 22, 32, 45, 64];

#[derive(Clone, Copy)]
pub struct Late {
    pub end: Seconds,
    pub delay: Seconds,
    pub latency: Seconds,
}

/// A queue that has grown.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub since: Seconds,
    /// The least delay in the window, which may be a slowdown and no queue; and the median of late.
    pub first_delay: Seconds,
    pub delay: Seconds,
}

#[derive(Default)]
pub struct Suspicion {
    scales: [VecDeque<Late>; SCALES],
    count: u32,
    /// How many scales have had a request since they were last tested.
    changed: usize,
}

impl Suspicion {
    pub fn add(&mut self, late: Late) {
        self.count = self.count.wrapping_add(1);
        let scales = (0..SCALES)
            .take_while(|scale| self.count.is_multiple_of(THINNING.pow(*scale as u32)))
            .count();
        self.changed = self.changed.max(scales);
        for scale in self.scales.iter_mut().take(scales) {
            scale.push_front(late);
            scale.truncate(KEPT_AT_EACH_SCALE);
        }
    }

    pub fn growth(&mut self, now: Seconds) -> Option<Growth> {
        self.scales.iter_mut().take(std::mem::take(&mut self.changed)).find_map(|scale| {
            let lates = &*scale.make_contiguous();
            WINDOWS.iter().rev().find_map(|count| test(lates.get(..*count)?, now))
        })
    }
}

/// Compares the two halves of the time that these requests, the newest first, ended in.
fn test(lates: &[Late], now: Seconds) -> Option<Growth> {
    let (newest, since) = (lates.first()?, lates.last()?.end);
    let middle = since + (now - since) / 2.0;
    let (newer, older) = lates.split_at(lates.partition_point(|late| late.end > middle));
    let sum = |half: &[Late]| half.iter().map(|late| late.delay).sum::<Seconds>();
    let delay = sum(newer) / newer.len() as f64;
    if newer.len() < 3 || delay < TROUBLE || sum(newer) < sum(older) * 1.2 {
        return None;
    }
    let sure = if newest.latency < UNNOTICED { LIKELY } else { SURE };
    let has_dried_up = |threshold: &Late| {
        let count =
            |half: &[Late]| half.iter().filter(|late| late.delay <= threshold.delay).count() as f64;
        let (before, after) = (count(older), count(newer));
        before - after >= sure * (before + after).sqrt() && after < before / 2.0
    };
    let first_delay = older.iter().map(|late| late.delay).fold(delay, Seconds::min);
    older.iter().any(has_dried_up).then_some(Growth { since, first_delay, delay })
}
