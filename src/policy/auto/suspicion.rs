//! Notices a queue that grows.
//!
//! Being late proves nothing: a service can get slower with no queue. But then every request is late
//! in the same way, and those that are only a little late keep coming. Behind a growing queue they
//! dry up. That test is sound even while the slowest requests have yet to come back.

use super::tuning::*;
use crate::units::{Requests, Seconds};
use std::collections::VecDeque;

/// The late requests kept at each of several scales. Each scale keeps one in `THINNING` of the last.
const KEPT_AT_EACH_SCALE: usize = 64;
const THINNING: u32 = 6;
const SCALES: usize = 5;
/// The numbers of latest requests that are tried as a window.
const WINDOWS: [usize; 9] = [5, 6, 8, 11, 16, 22, 32, 45, 64];

#[derive(Clone, Copy)]
pub struct Late {
    pub start: Seconds,
    pub delay: Seconds,
    pub latency: Seconds,
    /// In flight to the endpoints that were late then.
    pub backlog: Requests,
}

impl Late {
    fn end(&self) -> Seconds {
        self.start + self.latency
    }
}

/// A queue that has grown.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    pub since: Seconds,
    /// The median of late.
    pub delay: Seconds,
}

#[derive(Default)]
pub struct Suspicion {
    scales: [VecDeque<Late>; SCALES],
    count: u32,
    /// How many scales have had a request since they were last tested.
    changed: usize,
    /// It may be a slowdown, and no queue.
    pub least_delay: Option<Seconds>,
}

impl Suspicion {
    pub fn add(&mut self, late: Late) {
        self.least_delay = Some(self.least_delay.unwrap_or(late.delay).min(late.delay));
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

    pub fn growth(&mut self, least_delay: Seconds, now: Seconds) -> Option<Growth> {
        self.scales.iter_mut().take(std::mem::take(&mut self.changed)).find_map(|scale| {
            let lates = &*scale.make_contiguous();
            WINDOWS.iter().rev().find_map(|count| test(lates.get(..*count)?, least_delay, now))
        })
    }
}

fn median(lates: &[Late], value: fn(&Late) -> f64) -> Option<f64> {
    let mut values: Vec<f64> = lates.iter().map(value).collect();
    values.sort_unstable_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// By how many standard errors the requests that started later were delayed longer (Kendall's test).
fn trend(lates: &[Late]) -> f64 {
    let mut agreements = 0.0;
    for (index, first) in lates.iter().enumerate() {
        for second in lates.iter().skip(index + 1) {
            agreements +=
                ((first.start - second.start).0 * (first.delay - second.delay).0).signum();
        }
    }
    let count = lates.len() as f64;
    agreements / (count * (count - 1.0) * (2.0 * count + 5.0) / 18.0).sqrt()
}

/// Compares the two halves of the time that these requests, the newest first, ended in.
fn test(lates: &[Late], least_delay: Seconds, now: Seconds) -> Option<Growth> {
    let (newest, since) =
        (lates.first().filter(|newest| newest.delay > least_delay)?, lates.last()?.end());
    let middle = since + (now - since) / 2.0;
    let (newer, older) = lates.split_at(lates.partition_point(|late| late.end() > middle));
    let (delay, earlier) = (median(newer, |it| it.delay.0)?, median(older, |it| it.delay.0)?);
    // A jump is a pause or a slowdown, and a queue takes time to grow.
    if newer.len() < 2 || delay < least_delay.0 || !(GROWN.0..GROWN.1).contains(&(delay / earlier))
    {
        return None;
    }
    let backlog = median(older, |it| it.backlog.0)?;
    let piles_up = newest.backlog.0 > backlog * GROWN.0 + backlog.sqrt();
    let sure = match (piles_up, newest.latency < UNNOTICED) {
        (true, true) => LIKELY,
        (true, false) => SURE,
        // Clients that wait for each answer cannot pile up further.
        (false, _) if newest.backlog.0 >= backlog => 2.0 * LIKELY,
        (false, _) => return None,
    };
    let has_dried_up = |threshold: &Late| {
        let count =
            |half: &[Late]| half.iter().filter(|late| late.delay <= threshold.delay).count() as f64;
        let (before, after) = (count(older), count(newer));
        before - after >= sure * (before + after).sqrt() && after < before / 2.0
    };
    (older.iter().any(has_dried_up) || trend(lates) >= sure)
        .then_some(Growth { since, delay: Seconds::new(delay) })
}
