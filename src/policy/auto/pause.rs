//! Tells a pause of the upstream, or of this machine, from a queue.
//!
//! Load and lateness rise together in both, and any cut seems to help once a pause has ended. But a
//! pause is a silence between prompt answers.

use super::history::{Fate, History, Timing, sum};
use super::tuning::*;
use crate::units::{Seconds, seconds};

fn are_prompt(timings: &[&Timing]) -> bool {
    sum(timings, &|it| {
        (it.sample.latency - it.usual.map_or(Seconds::ZERO, |usual| usual.at(1.0)) - JITTER).0
    }) < 0.0
}

/// When a pause began, if the busiest endpoint under the bound has just come out of one.
pub fn just_ended(bound: usize, history: &History, now: Seconds) -> Option<Seconds> {
    let members = history.series.iter().filter(|(_, it)| it.bound == Some(bound) && it.is_mature);
    let rates = members.map(|(id, it)| (*id, it.load().0 / it.time().0, it.long_time()));
    let (id, rate, long) = rates.max_by(|a, b| a.1.total_cmp(&b.1))?;
    let served = history.timings(&|it| it.series() == id && it.fate == Fate::Served);
    let (before, latest) = served.split_at_checked(served.len().checked_sub(PAUSE.0)?)?;
    let least = seconds(PAUSE.0 as f64 / rate).max(TROUBLE / 2.0);
    let mut ended = latest.first().filter(|_| are_prompt(latest))?.sample.end();
    before.windows(2 * PAUSE.0).rev().find_map(|window| {
        let (preceding, caught) = window.split_at_checked(PAUSE.0)?;
        // Workers report in turn, so the ends are only roughly in order.
        let began = preceding.iter().map(|it| it.sample.end()).fold(Seconds::ZERO, Seconds::max);
        ended = caught.iter().map(|it| it.sample.end()).fold(ended, Seconds::min);
        let gap = ended - began;
        let is_silence = gap > least
            && are_prompt(preceding)
            && sum(caught, &|it| (it.sample.latency - it.work() - gap / 2.0).0) > 0.0;
        // Unlike a queue, those that it caught leave faster than they came.
        let has_left = |it: &&Timing| {
            it.sample.start > ended || it.sample.end() < ended + gap * CUT + long * 2.0
        };
        let is_recent = now - ended < gap * PAUSE.1 + UNNOTICED;
        (is_silence && is_recent && served.iter().all(has_left)).then_some(began)
    })
}
