//! Which endpoints a bound covers.

use super::Bound;
use crate::measure::samples::Span;
use crate::policy::auto::estimate::{Estimates, SeriesId, Timing};
use crate::policy::auto::level::{Level, by_series};
use crate::policy::auto::series::Series;
use crate::policy::auto::tuning::*;
use crate::units::{Requests, Seconds};

/// The times of one series, as if from an ordinary client.
pub fn times(timings: &[Timing], id: SeriesId) -> impl Iterator<Item = Seconds> {
    let own = timings.iter().filter(move |timing| timing.series() == id && timing.is_served());
    own.map(|timing| timing.sample.latency / timing.factor)
}

impl Bound {
    /// Ends the round: corrects usual times that were too long, frees the unaffected, and covers further suspects.
    pub(super) fn review_members(&mut self, estimates: &mut Estimates, now: Seconds) {
        let since = std::mem::replace(&mut self.round_began, now);
        std::mem::take(&mut self.round)
            .timings
            .into_iter()
            .for_each(|timing| self.recent.add(timing));
        if now - self.reviewed < UNNOTICED.max(self.level.latency * 2.0)
            || (self.recent.timings.len() as f64) < 4.0 * ROUND.0
        {
            return;
        }
        let span = now - std::mem::replace(&mut self.reviewed, now);
        let recent = std::mem::take(&mut self.recent).representative(span, self.index, estimates);
        for (id, level) in by_series(&recent) {
            let quicker = level.is_quicker_than_usual()
                && level.ratio < MOSTLY
                && level.stretch_error < NOTABLE;
            if let Some(series) = estimates.series.get_mut(&id).filter(|_| quicker) {
                series.relearn(times(&recent, id), 1.0 + level.lateness.stretch, ROUND.0);
                self.log = self.log.under(self.index, estimates);
            }
        }
        if self.level.is_slower_than_usual() {
            self.free_the_spared(&recent, estimates);
        }
        if self.level.is_slower_than_usual() && self.level.lateness.delay > TROUBLE {
            estimates.enlist(self.index, self.level.lateness, since);
        }
    }

    /// Lets the endpoints pass freely that were far less late than others. Says whether they took up room.
    pub(super) fn free_the_spared(
        &mut self,
        timings: &[Timing],
        estimates: &mut Estimates,
    ) -> bool {
        let levels = by_series(timings);
        let surely = levels.iter().map(|(_, level)| level.lateness_give_or_take(-LIKELY));
        let Some(worst) = surely
            .filter(|it| it.delay > JITTER * 2.0)
            .max_by(|a, b| a.stretch.total_cmp(&b.stretch))
        else {
            return false;
        };
        let mut freed = Requests::ZERO;
        for (id, level) in levels {
            // Being quicker than usual shows only that the usual is off, and by more than the delay.
            let late =
                Level { ratio: level.ratio.max(1.0), ..level }.lateness_give_or_take(SURE).delay;
            let is_late = level.is_slower_than_usual() && level.lateness.delay > JITTER;
            let is_spared = |series: &&mut Series| !is_late && worst.spares(series, late);
            if let Some(series) = estimates
                .series
                .get_mut(&id)
                .filter(|it| it.bound == Some(self.index))
                .filter(is_spared)
            {
                (series.bound, series.cleared) = (None, true);
                freed += if id.1 == Span::Answer && level.outcomes.all == 0.0 {
                    Requests::ZERO
                } else {
                    series.in_flight
                };
                self.log = self.log.under(self.index, estimates);
            }
        }
        let took_room = freed > self.limit / 4.0;
        if took_room {
            let left = estimates.in_flight(self.index);
            self.limit = (self.limit - freed).max(left.min(self.limit)).max(LEAST_LIMIT);
        }
        took_room
    }
}
