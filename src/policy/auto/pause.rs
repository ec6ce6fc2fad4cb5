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
    let rates = members.map(|(id, it)| (*id, it.load().0 / it.time().0));
    let (id, rate) = rates.max_by(|a, b| a.1.total_cmp(&b.1))?;
    let served = history.timings(&|it| it.series() == id && it.fate == Fate::Served);
    let (before, latest) = served.split_at_checked(served.len().checked_sub(PAUSE.0)?)?;
    let least = seconds(PAUSE.0 as f64 / rate).max(TROUBLE / 2.0);
    let (mut earlier, mut gaps) = (latest.first()?.sample.end(), before.windows(PAUSE.0 + 1).rev());
    gaps.find_map(|window| {
        let (next, preceding) = window.split_last()?;
        let began = preceding.iter().map(|it| it.sample.end()).fold(Seconds::ZERO, Seconds::max);
        earlier = earlier.min(next.sample.end());
        let gap = earlier - began;
        let is_pause = gap > least && next.sample.latency > gap * CUT && are_prompt(preceding);
        (is_pause && now - earlier < gap * PAUSE.1 + UNNOTICED).then_some(began)
    })
    .filter(|_| are_prompt(latest))
}
