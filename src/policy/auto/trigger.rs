//! What calls for an experiment, which endpoints it covers, and how far its first cut goes.

use super::Auto;
use super::bound::Bound;
use super::estimate::{Lateness, Timing};
use super::level::{Level, usual_time};
use super::series::Series;
use super::suspicion::Growth;
use super::tuning::*;
use crate::config::Config;
use crate::measure::samples::Span;
use crate::policy::Observation;
use crate::units::{Requests, Seconds, requests};

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Queue,
    Failures,
    Target,
}

#[derive(Clone, Copy)]
struct Alarm {
    trouble: Trouble,
    since: Seconds,
    /// The least delay seen, which may be a slowdown and no queue.
    first_delay: Seconds,
}

impl Auto {
    /// How the requests since a time have fared, at the endpoints that `select` picks.
    fn level(&self, since: Seconds, select: &dyn Fn(&Series) -> bool) -> Level {
        let selected = self
            .log
            .ended_after(since)
            .filter(|it| self.estimates.series.get(&it.series()).is_some_and(select));
        let timings: Vec<Timing> = selected.copied().collect();
        Level::of(&timings, Requests::ZERO, usual_time(timings.iter()))
    }

    pub(super) fn free_series(&mut self) -> impl Iterator<Item = &mut Series> {
        self.estimates.series.values_mut().filter(|series| series.bound.is_none())
    }

    /// Sets a bound if anything calls for one.
    pub(super) fn suspect(&mut self, config: &Config, seen: &Observation) -> Option<()> {
        let now = seen.now;
        let index = self.bounds.iter().position(Option::is_none)?;
        let [queue, failures, target] = self.backoffs.map(|backoff| now >= backoff.until);
        // A queue is never ignored, but after a false alarm it must be longer.
        let least_delay = if queue { TROUBLE } else { UNNOTICED };
        let slow_after = config.adapt.latency_p95.map(|target| target.seconds());
        let is_slow = slow_after.is_some_and(|target| seen.latency_p95 > Some(target));
        self.slow_since = is_slow.then(|| self.slow_since.unwrap_or(now));

        let growth = self.suspicion.growth(least_delay, now).or_else(|| self.surge(queue));
        let alarm = if let Some(growth) = growth {
            self.cover_the_late(index, growth, least_delay)?
        } else if let Some(since) = failures.then(|| self.failing_since(config)).flatten() {
            self.cover_the_failing(index, since)
        } else {
            let has_lasted = |since: &Seconds| target && now - *since > IDLE && !self.is_binding();
            let since = self.slow_since.filter(has_lasted)?;
            self.cover_the_slow(index, since, slow_after)
        };
        let bound = self.first_cut(index, &alarm)?;
        *self.bounds.get_mut(index)? = Some((bound, alarm.trouble));
        Some(())
    }

    /// `None` if they are not late enough, or if they have joined a bound that is there already.
    fn cover_the_late(
        &mut self,
        index: usize,
        growth: Growth,
        least_delay: Seconds,
    ) -> Option<Alarm> {
        let now = self.now;
        let middle = growth.since + (now - growth.since) / 2.0;
        let is_late = |it: &Series| it.bound.is_none() && it.was_late(now);
        let level = self.level(middle, &is_late);
        // Without more requests than usual, the lateness is all the evidence that there is.
        let has_surged = self.estimates.series.values().any(|it| is_late(it) && it.has_surged());
        let doubt = if has_surged { 0.0 } else { level.stretch_error };
        // The quickest come back first, so at a start the usual time is too short and seems to grow.
        let is_young = self.estimates.series.values().any(|it| is_late(it) && !it.is_settled());
        let least_stretch = if is_young { YOUNG_STRETCH } else { NOTABLE };
        let is_plain = level.is_slower_than_usual()
            && level.lateness.delay > least_delay / 2.0
            && level.lateness.stretch - doubt > least_stretch;
        if !is_plain {
            return None;
        }
        let first_delay = std::mem::take(&mut self.suspicion).least_delay.unwrap_or_default();
        // An endpoint that is as late as those under a bound waits on the same thing. If it was let
        // go, their queue must have outgrown what their bound keeps as well.
        let were_cleared = self.estimates.series.values().any(|it| it.cleared && it.was_late(now));
        let is_same = |(index, slot): (usize, &Option<(Bound, _)>)| {
            let lately = self.level(middle, &|it| it.bound == Some(index));
            let delay = match (slot, were_cleared) {
                (Some(_), true) if lately.ratio > 1.0 + 2.0 * SLACK.0 => lately.lateness.delay,
                (Some((bound, _)), false) => lately.lateness.delay.max(bound.level.lateness.delay),
                _ => Seconds::ZERO,
            };
            delay > growth.delay / 2.0
        };
        let joined = self.bounds.iter().enumerate().position(is_same);
        self.free_series()
            .filter(|it| it.was_late(now) && it.seen > growth.since)
            .for_each(|it| it.cover(joined.unwrap_or(index)));
        if joined.is_some() {
            return None;
        }
        self.estimates.enlist(index, level.lateness, growth.since);
        Some(Alarm {
            trouble: Trouble::Queue,
            since: growth.since,
            first_delay: first_delay.min(level.usual),
        })
    }

    fn cover_the_failing(&mut self, index: usize, since: Seconds) -> Alarm {
        let is_failing =
            |it: &&mut Series| it.seen > since && it.recent_failures.mean > it.failure_share();
        self.free_series().filter(is_failing).for_each(|series| series.cover(index));
        self.estimates.enlist(index, Lateness::default(), since);
        Alarm { trouble: Trouble::Failures, since, first_delay: Seconds::ZERO }
    }

    fn cover_the_slow(
        &mut self,
        index: usize,
        since: Seconds,
        slow_after: Option<Seconds>,
    ) -> Alarm {
        for ((_, span), series) in &mut self.estimates.series {
            let long = series.usual().map(|usual| usual.at(LIKELY).max(series.recent_time(LIKELY)));
            if *span == Span::Answer
                && series.bound.is_none()
                && series.seen > since
                && long > slow_after
            {
                series.cover(index);
            }
        }
        self.slow_since = None;
        Alarm { trouble: Trouble::Target, since, first_delay: Seconds::ZERO }
    }

    fn first_cut(&self, index: usize, alarm: &Alarm) -> Option<Bound> {
        let (Alarm { trouble, since, first_delay }, now) = (*alarm, self.now);
        let log = self.log.under(index, &self.estimates);
        let since = self.log.reach(since);
        let lately = if trouble == Trouble::Queue { since + (now - since) / 2.0 } else { since };
        let members = || self.estimates.holders(index);
        members().next()?;
        let in_flight = self.estimates.in_flight(index);
        let calm: Requests = members().map(Series::load).sum();
        let timings: Vec<Timing> = log.ended_after(lately).copied().collect();
        let (level, busy) = (
            Level::of(&timings, in_flight, usual_time(log.ended_after(since))),
            log.busy(since, now),
        );
        let (load, wanted) = match trouble {
            Trouble::Queue => {
                // The least delay seen may be a slowdown, which those that were late would need room for.
                let late = log
                    .ended_after(since)
                    .filter(|it| !it.partial && it.sample.latency > it.work + first_delay);
                let late = requests(late.map(|it| f64::from(it.sample.weight)).sum())
                    .per((now - since).max(JITTER));
                (in_flight, level.full(busy + late * first_delay).max(calm))
            }
            _ if level.outcomes.mostly_expired() => {
                (in_flight, level.full(busy.max(calm)).max(in_flight / (4.0 * ROUND.0)))
            }
            _ => {
                let arrivals: f64 = timings
                    .iter()
                    .filter(|it| !it.partial)
                    .map(|it| f64::from(it.sample.weight))
                    .sum();
                let load = requests(
                    arrivals * (level.latency.max(level.usual) / (now - since).max(JITTER)),
                );
                (load, (busy * KEPT).max(load / 4.0))
            }
        };
        let busy = if level.outcomes.mostly_expired() { busy.max(calm) } else { busy };
        let before = Level { load: load.max(LEAST_LIMIT), busy, ..level };
        let mut bound = Bound::holding(index, load, before, log, now);
        bound.test(before, lately, wanted, now);
        bound.second_chance = trouble == Trouble::Queue || level.outcomes.expired > 0.0;
        Some(bound)
    }

    /// Slow requests take long to show a queue that grows. A little lateness in a surge of them is enough.
    fn surge(&self, allowed: bool) -> Option<Growth> {
        let is_suspect = |it: &Series| {
            it.bound.is_none() && it.time() > Some(TROUBLE * 2.0) && it.has_surged() && it.is_late()
        };
        self.estimates.series.values().find(|it| allowed && is_suspect(it))?;
        let suspects = self
            .log
            .iter()
            .filter(|it| self.estimates.series.get(&it.series()).is_some_and(is_suspect));
        let longest = suspects
            .clone()
            .take(ROUND.0 as usize)
            .map(|timing| timing.sample.latency)
            .fold(UNNOTICED, Seconds::max);
        let recent = suspects
            .take(4 * ROUND.0 as usize)
            .take_while(|it| self.now - it.sample.end() < longest * 2.0);
        let since = recent.last()?.sample.end();
        let level = self.level(since + (self.now - since) / 2.0, &is_suspect);
        let is_sure = level.ratio > 1.0 + SURE * level.error
            && level.lateness.delay > TROUBLE
            && level.ratio < 2.0;
        is_sure.then_some(Growth { since, delay: level.lateness.delay })
    }

    /// Since when endpoints under no bound have been failing, if that is worth an experiment.
    fn failing_since(&self, config: &Config) -> Option<Seconds> {
        self.log.iter().take(RECENT.0 as usize).find(|timing| timing.failure > 0.0)?;
        let is_failing = |it: &Series| {
            let share = it.failure_share();
            it.bound.is_none()
                && it.recent_failures.mean
                    > share + (share * (1.0 - share) * it.recent_failures.variance).sqrt() * LIKELY
        };
        let failures = self.log.iter().filter(|it| {
            it.failure > 0.0 && self.estimates.series.get(&it.series()).is_some_and(is_failing)
        });
        let ends: Vec<Seconds> = failures.map(|timing| timing.sample.end()).collect();
        let mut windows =
            FAILURE_WINDOWS.into_iter().filter_map(|count| ends.iter().take(count + 1).next_back());
        windows
            .find(|since| {
                self.is_worth_a_test(config, &self.level(**since, &is_failing), self.now - **since)
            })
            .copied()
    }

    /// Whether the failures of this level, which came in `span`, call for an experiment.
    fn is_worth_a_test(&self, config: &Config, level: &Level, span: Seconds) -> bool {
        let outcomes = level.outcomes;
        // It lasts until more failures than these would have come, and holds back a part of the requests.
        let setback = (span + level.latency) * 2.0 * (1.0 - CUT).max(outcomes.failing());
        let looks_like_overload =
            outcomes.expired * 2.0 > outcomes.failures || level.is_slower_than_usual();
        let worth_it =
            setback < UNNOTICED || looks_like_overload || config.adapt.error_rate.is_some();
        outcomes.are_failing(config.adapt.error_rate().max(MANY_FAILURES)) && worth_it
    }
}
