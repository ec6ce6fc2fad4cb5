//! The `auto` policy.
//!
//! It learns each endpoint's usual time ([`estimate`]). When a queue grows ([`suspicion`]), failures
//! rise or a target is exceeded, it bounds the requests in flight to the endpoints concerned
//! ([`bound`]). Those over the bound only wait, until an [`experiment`] has shown that it helps.

macro_rules! trace { ($($t:tt)*) => { if cfg!(feature = "testing") && std::env::var_os("DBG").is_some() { println!($($t)*) } } } // TEMPORARY
mod bound;
mod bypass;
mod ceiling;
mod estimate;
mod experiment;
mod level;
mod log;
mod suspicion;
mod tuning;

use self::log::Log;
use super::journal::{Cause, Signal};
use super::{Condition, Observation, Policy, Report, Unrelieved};
use crate::admit::gate::limits::{Limits, Published};
use crate::config::Config;
use crate::measure::flights::{MAX_BOUNDS, Profile};
use crate::measure::samples::Span;
use crate::units::{Requests, Seconds, TokenRate, requests};
use bound::{Bound, Lifted};
use bytemuck::{Pod, Zeroable};
use ceiling::Ceiling;
use estimate::{Estimates, Lateness, Series, Sums, Timing};
use experiment::Backoff;
use level::{Level, usual_time};
use suspicion::{Growth, Late, Suspicion};
use tuning::*;

/// What is usual for one endpoint, as a checkpoint keeps it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Learned {
    endpoint: u32,
    is_stream: u32,
    usual: Sums,
}

/// What calls for an experiment.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Queue,
    Failures,
    Target,
}

#[derive(Default)]
pub struct Auto {
    now: Seconds,
    estimates: Estimates,
    log: Log,
    suspicion: Suspicion,
    bounds: [Option<(Bound, Trouble)>; MAX_BOUNDS],
    /// For each kind of [`Trouble`].
    backoffs: [Backoff; 3],
    /// Since when `latency_p95` has been exceeded.
    slow_since: Option<Seconds>,
    ceiling: Ceiling,
    shadow: bool,
}

impl Auto {
    pub fn resume(learned: &[Learned], published: Option<&Published>, now: Seconds) -> Self {
        let mut auto = Self::default();
        auto.estimates.has_served = !learned.is_empty();
        for Learned { endpoint, is_stream, usual } in learned {
            let span = if *is_stream == 0 { Span::Answer } else { Span::Stream };
            let series = auto.estimates.entry((*endpoint, span), now);
            let profile =
                published.map(|published| published.profile(*endpoint)).unwrap_or_default();
            series.sums = *usual;
            series.bound =
                profile.bound().filter(|_| span == Span::Answer || profile.streams_count != 0);
        }
        let bounds = published.iter().flat_map(|published| published.limits.bounds).enumerate();
        for ((index, old), new) in bounds.zip(&mut auto.bounds) {
            *new = old.is_in_use().then(|| (Bound::resume(index, &old, now), Trouble::Queue));
        }
        auto
    }

    fn observe(&mut self, seen: &Observation) {
        for census in &seen.seen.census {
            self.estimates.entry((census.endpoint, Span::Answer), seen.now);
        }
        for ((endpoint, span), series) in &mut self.estimates.series {
            let own = seen.seen.census.iter().filter(|census| census.endpoint == *endpoint);
            let in_flight = own.map(|it| {
                f64::from(it.working) + f64::from(it.streaming) * f64::from(*span == Span::Stream)
            });
            series.age(requests(in_flight.sum()), seen.elapsed);
        }
        let late = self
            .estimates
            .series
            .values()
            .filter(|it| it.bound.is_none() && (it.was_late(seen.now) || it.has_grown()));
        let backlog = late.map(|series| series.in_flight).sum();
        if !self.free_series().any(|series| series.was_late(seen.now)) {
            self.suspicion = Suspicion::default();
        }
        for sample in &seen.seen.samples {
            let Some(timing) = self.estimates.observe(*sample) else {
                continue;
            };
            let (bound, latency) = (self.estimates.bound(timing.series()), sample.latency);
            let series = self.estimates.series.get(&timing.series());
            let (is_late, is_new) = (
                series.is_some_and(|it| it.was_late(seen.now)),
                series.is_some_and(|it| !it.is_mature()),
            );
            let late = |delay| Late { start: sample.start, delay, latency, backlog };
            match (bound.and_then(|index| self.bounds.get_mut(index)?.as_mut()), timing.usual) {
                (Some((bound, _)), _) => bound.observe(timing),
                (None, Some(_)) if timing.expired || timing.partial => {}
                // Its usual time is still moving, and would make the quick seem to dry up.
                (None, Some(_)) if is_new && is_late => self.suspicion.add(late(latency)),
                (None, Some(usual)) if is_late && latency > usual.at(1.0) + JITTER => {
                    self.suspicion.add(late(latency - usual.at(0.0)))
                }
                (None, _) => {}
            }
            self.log.add(timing);
        }
    }

    /// How the requests since a time have fared, at the endpoints that `select` picks.
    fn level(&self, since: Seconds, select: &dyn Fn(&Series) -> bool) -> Level {
        let selected = self
            .log
            .ended_after(since)
            .filter(|it| self.estimates.series.get(&it.series()).is_some_and(select));
        let timings: Vec<Timing> = selected.copied().collect();
        Level::of(&timings, Requests::ZERO, usual_time(timings.iter()))
    }

    fn free_series(&mut self) -> impl Iterator<Item = &mut Series> {
        self.estimates.series.values_mut().filter(|series| series.bound.is_none())
    }

    /// Sets a bound if anything calls for one.
    fn suspect(&mut self, config: &Config, seen: &Observation) -> Option<()> {
        let now = seen.now;
        let index = self.bounds.iter().position(Option::is_none)?;
        let [queue, failures, target] = self.backoffs.map(|backoff| now >= backoff.until);
        // A queue is never ignored, but after a false alarm it must be longer.
        let least_delay = if queue { TROUBLE } else { UNNOTICED };
        let slow_after = config.adapt.latency_p95.map(|target| target.seconds());
        let is_slow = slow_after.is_some_and(|target| seen.latency_p95 > Some(target));
        self.slow_since = is_slow.then(|| self.slow_since.unwrap_or(now));

        let (trouble, since, first_delay) = if let Some(growth) =
            self.suspicion.growth(least_delay, now).or_else(|| self.surge(queue))
        {
            let middle = growth.since + (now - growth.since) / 2.0;
            let level = self.level(middle, &|it| it.bound.is_none() && it.was_late(now));
            let level = Some(level).filter(|it| {
                it.is_slower_than_usual()
                    && it.lateness.delay > least_delay / 2.0
                    && it.lateness.stretch > 2.0 * PRECISION.0
            })?;
            let first_delay = std::mem::take(&mut self.suspicion)
                .least_delay
                .unwrap_or_default()
                .min(level.usual);
            // An endpoint that is as late as those under a bound waits on the same thing.
            let is_same = |slot: &Option<(Bound, _)>| {
                slot.as_ref().is_some_and(|(it, _)| it.level.lateness.delay > growth.delay / 2.0)
            };
            let were_cleared =
                self.estimates.series.values().any(|it| it.cleared && it.was_late(now));
            let joined = self.bounds.iter().position(is_same).filter(|_| !were_cleared);
            self.free_series()
                .filter(|it| it.was_late(now) && it.seen > growth.since)
                .for_each(|it| it.cover(joined.unwrap_or(index)));
            if joined.is_some() {
                return None;
            }
            self.estimates.enlist(index, level.lateness, growth.since);
            (Trouble::Queue, growth.since, first_delay)
        } else if let Some(since) = failures.then(|| self.failing_since(config)).flatten() {
            let failing =
                |it: &&mut Series| it.seen > since && it.recent_failures.mean > it.failure_share();
            self.free_series().filter(failing).for_each(|series| series.cover(index));
            self.estimates.enlist(index, Lateness::default(), since);
            (Trouble::Failures, since, Seconds::ZERO)
        } else if let Some(since) =
            self.slow_since.filter(|since| target && now - *since > IDLE && !self.is_binding())
        {
            let slow = |it: &&mut Series| {
                it.seen > since
                    && it.usual().map(|usual| usual.at(LIKELY).max(it.recent_time(LIKELY)))
                        > slow_after
            };
            let answers = self
                .estimates
                .series
                .iter_mut()
                .filter(|(id, it)| id.1 == Span::Answer && it.bound.is_none());
            answers.map(|(_, series)| series).filter(slow).for_each(|series| series.cover(index));
            self.slow_since = None;
            (Trouble::Target, since, Seconds::ZERO)
        } else {
            return None;
        };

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
                (load, (busy * (CUT + 0.2)).max(load / 4.0))
            }
        };
        let busy = if level.outcomes.mostly_expired() { busy.max(calm) } else { busy };
        let before = Level { load: load.max(LEAST_LIMIT), busy, ..level };
        trace!(
            "{:.2} SUSPECT {} {before} wanted {:.1} members {} span {:.2}",
            now.0 - 1000.0,
            trouble as u8,
            wanted.0,
            members().count(),
            (now - since).0
        );
        let mut bound = Bound::holding(index, load, before, log, now);
        bound.test(before, lately, wanted, now);
        bound.second_chance = trouble == Trouble::Queue || level.outcomes.expired > 0.0;
        *self.bounds.get_mut(index)? = Some((bound, trouble));
        Some(())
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
        let mut windows = [3.0, 12.0]
            .into_iter()
            .filter_map(|times| ends.iter().take((times * FAILURES) as usize + 1).next_back());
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

    fn step_bounds(&mut self, config: &Config, seen: &Observation) {
        for (index, slot) in self.bounds.iter_mut().enumerate() {
            let Some((bound, trouble)) = slot else {
                continue;
            };
            let stepped = match config.shadow {
                false => bound.step(&mut self.estimates, config.adapt.error_rate(), seen),
                // Nothing is held back, so the overload lasts for as long as its signs do.
                true => {
                    let troubled = |it: &Series| {
                        it.is_late() && it.in_flight > it.load() || it.recent_failures.mean > CUT
                    };
                    self.estimates
                        .members(index)
                        .any(|(_, it)| troubled(it))
                        .then_some(())
                        .ok_or(Lifted::Unused)
                }
            };
            let Err(lifted) = stepped else {
                continue;
            };
            let length = seen.now - bound.began;
            if matches!(lifted, Lifted::NoEffect) && *trouble != Trouble::Queue {
                // What was held back may make a short queue.
                self.backoffs[0].lengthen(Seconds::ZERO, seen.now);
            }
            if let (Lifted::NoEffect, Some(backoff)) =
                (lifted, self.backoffs.get_mut(*trouble as usize))
            {
                backoff.lengthen(
                    length * if *trouble == Trouble::Target { BACKOFF.1 } else { 0.5 },
                    seen.now,
                );
            }
            self.estimates.members(index).for_each(|(_, series)| series.bound = None);
            self.estimates.series.values_mut().for_each(|series| series.cleared = false);
            *slot = None;
        }
    }

    fn bounds(&self) -> impl Iterator<Item = &Bound> {
        self.bounds.iter().flatten().map(|(bound, _)| bound)
    }

    fn is_binding(&self) -> bool {
        self.bounds().any(|bound| bound.is_binding(self.now))
    }

    /// The cause, while a bound holds the upstream at what it can deliver.
    fn overload(&self) -> Option<Cause> {
        let bound = self.bounds().find(|bound| self.shadow || bound.refuses(self.now))?;
        Some(match bound.is_failing() {
            true => Signal::ErrorRate.at(bound.worst.outcomes.failing()),
            false => Signal::QueueDelay.at((bound.worst.latency - bound.worst.usual).0.max(0.0)),
        })
    }
}

impl Policy for Auto {
    fn step(
        &mut self,
        config: &Config,
        rate: TokenRate,
        seen: &Observation,
    ) -> Option<(TokenRate, Cause)> {
        (self.now, self.shadow) = (seen.now, config.shadow);
        self.observe(seen);
        for (id, s) in &self.estimates.series {
            if cfg!(feature = "testing")
                && std::env::var_os("DBGS").is_some()
                && (seen.now.0 % 1.0) < seen.elapsed.0
            {
                println!(
                    "{:.2} {id:?} n {:.0} {:?} recent {:.3} late {} surged {} fl {} b {:?}",
                    seen.now.0 - 1000.0,
                    s.usual().map_or(0.0, |u| u.count),
                    s.usual().map(|u| (u.mean.0, u.spread)),
                    s.recent_time(0.0).0,
                    s.is_late(),
                    s.has_surged(),
                    s.in_flight.0,
                    s.bound
                );
            }
        } // TEMPORARY
        self.step_bounds(config, seen);
        self.suspect(config, seen);
        self.estimates.default_bound = self.bounds.iter().position(Option::is_some);
        self.ceiling.step(config, rate, self.overload(), seen)
    }

    fn restrict(&self, config: &Config, published: &mut Published) {
        let Published { limits, profiles } = published;
        limits.burst = limits.burst.min(Limits::initial(config).burst);
        let number = |bound: Option<usize>| {
            bound.filter(|_| !config.shadow).map_or(0, |index| index as u16 + 1)
        };
        for (published, slot) in
            limits.bounds.iter_mut().zip(&self.bounds).filter(|_| !config.shadow)
        {
            *published =
                slot.as_ref().map(|(bound, _)| bound.publish(self.now)).unwrap_or_default();
        }
        let bound = number(self.estimates.default_bound);
        limits.unknown =
            Profile { usual: UNKNOWN_TIME, long: UNKNOWN_TIME, bound, ..Profile::default() };
        for (&(endpoint, _), answers) in
            self.estimates.series.iter().filter(|(id, _)| id.1 == Span::Answer)
        {
            let streams = self
                .estimates
                .series
                .get(&(endpoint, Span::Stream))
                .filter(|it| it.bound.is_some());
            let series = streams.unwrap_or(answers);
            profiles.push(Profile {
                usual: series.time().unwrap_or(UNKNOWN_TIME),
                long: series.long_time().unwrap_or(UNKNOWN_TIME),
                endpoint,
                bound: number(series.bound),
                streams_count: streams.is_some().into(),
            });
        }
    }

    fn report(&self) -> Report {
        let binding = || self.bounds().filter(|bound| self.shadow || bound.is_binding(self.now));
        let condition = if binding().any(Bound::is_failing) {
            Condition::Failing
        } else if binding().next().is_some() || self.ceiling.bypass.is_troubled(self.now) {
            Condition::Overloaded
        } else {
            Condition::Open
        };
        let mut backoffs = self.backoffs.iter().chain([&self.ceiling.bypass.backoff]);
        let tried = backoffs
            .any(|backoff| backoff.until > Seconds::ZERO && self.now < backoff.until + FORGET);
        Report {
            condition,
            capacity: self.ceiling.capacity.zip(self.overload()),
            normal_latency: self.estimates.normal_latency(),
            excuse: Some(match (self.shadow, tried) {
                (true, _) => Unrelieved::Disabled,
                (false, true) => Unrelieved::NoEffect,
                (false, false) => Unrelieved::NoEvidence,
            }),
            pending: self.bounds().next().is_some(),
        }
    }

    fn learned(&self) -> Vec<Learned> {
        let known = self.estimates.series.iter().filter(|(_, series)| series.time().is_some());
        let learned = |(&(endpoint, span), series): (&_, &Series)| Learned {
            endpoint,
            is_stream: (span == Span::Stream).into(),
            usual: series.sums,
        };
        known.map(learned).collect()
    }
}
