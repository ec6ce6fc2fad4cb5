//! How many requests were in flight, at any time.

use super::history::{Fate, Timing, sum};
use crate::units::{Seconds, seconds};
use std::ops::Range;

/// The load after each change.
pub struct Timeline(Vec<(Seconds, f64)>);

impl Timeline {
    /// `length` is for how long a request that has ended counts.
    pub fn new(timings: &[&Timing], length: fn(&Timing) -> Seconds) -> Self {
        let mut changes = Vec::new();
        for it in timings {
            let length = if it.fate == Fate::Open { Seconds::INFINITY } else { length(it) };
            // One that takes over a place must not meet the one that left it.
            let (start, end) = (it.sample.start, it.sample.start + length - seconds(1e-6));
            changes.extend([(start, it.weight()), (end, -it.weight())]);
        }
        changes.sort_unstable_by(|a, b| a.0.0.total_cmp(&b.0.0));
        let mut load = 0.0;
        for (_, change) in &mut changes {
            load += *change;
            *change = load;
        }
        Self(changes)
    }

    fn after(&self, time: Seconds) -> usize {
        self.0.partition_point(|(at, _)| *at <= time)
    }

    pub fn at(&self, time: Seconds) -> f64 {
        self.0.get(self.after(time).wrapping_sub(1)).map_or(0.0, |(_, load)| *load)
    }

    /// The time in flight during `span`.
    pub fn during(&self, span: &Range<Seconds>) -> Seconds {
        let inside = self.0.iter().skip(self.after(span.start)).take_while(|it| it.0 < span.end);
        let (mut last, mut sum) = ((span.start, self.at(span.start)), Seconds::ZERO);
        for change in inside.chain([&(span.end, 0.0)]) {
            sum += (change.0 - last.0) * last.1;
            last = *change;
        }
        sum
    }

    /// The mean load that these requests met at this part of their lives. A mean over time would
    /// not do: a request that chance made slow raises it, and would seem to be slow because of it.
    pub fn met(&self, timings: &[&Timing], part: f64) -> f64 {
        let others =
            |it: &Timing| self.at(it.sample.start + it.sample.latency * part) - it.weight();
        1.0 + sum(timings, &|it| others(it).max(0.0)) / sum(timings, &|_| 1.0).max(1.0)
    }
}
