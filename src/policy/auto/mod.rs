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
mod suspicion;
mod tuning;

use super::journal::{Cause, Signal};
use super::{Condition, Observation, Policy, Report, Unrelieved};
use crate::admit::gate::limits::{Limits, Published};
use crate::config::Config;
use crate::measure::flights::{MAX_BOUNDS, Profile};
use crate::measure::samples::{Ending, Span};
use crate::units::{Requests, Seconds, TokenRate, requests, seconds};
use bound::{Bound, Lifted};
use bytemuck::{Pod, Zeroable};
use ceiling::Ceiling;
use estimate::{Estimates, Lateness, Series, Sums, Timing};
use experiment::Backoff;
use level::{Level, Tally};
use std::collections::VecDeque;
use suspicion::{Late, Suspicion};
use tuning::*;

/// The latest requests, from which an experiment takes the level to compare with.
const HISTORY: usize = 512;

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
    history: VecDeque<Timing>,
    suspicion: Suspicion,
    bounds: [Option<(Bound, Trouble)>; MAX_BOUNDS],
    /// For each kind of [`Trouble`].
    backoffs: [Backoff; 3],
    /// Since when `latency_p95` has been exceeded.
    slow_since: Option<Seconds>,
    /// Requests given up while the upstream has yet to serve any.
    unanswered: Option<f64>,
    ceiling: Ceiling,
    shadow: bool,
}

impl Auto {
    pub fn resume(learned: &[Learned], published: Option<&Published>, now: Seconds) -> Self {
        let mut auto = Self { unanswered: learned.is_empty().then_some(0.0), ..Self::default() };
        for Learned { endpoint, is_stream, usual } in learned {
            let span = if *is_stream == 0 { Span::Answer } else { Span::Stream };
            let series = auto.estimates.entry((*endpoint, span), now);
            let profile =
                published.map(|published| published.profile(*endpoint)).unwrap_or_default();
            series.usual = *usual;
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
        self.estimates.series.values_mut().for_each(|series| series.in_flight = Requests::ZERO);
        for census in &seen.seen.census {
            self.estimates.entry((census.endpoint, Span::Answer), seen.now).in_flight +=
                requests(census.working.into());
            if let Some(series) = self.estimates.series.get_mut(&(census.endpoint, Span::Stream)) {
                series.in_flight +=
                    requests(f64::from(census.working) + f64::from(census.streaming));
            }
        }
        self.estimates.series.values_mut().for_each(|series| series.age(seen.elapsed));
        for sample in &seen.seen.samples {
            self.unanswered = self
                .unanswered
                .filter(|_| sample.ending() != Ending::Served)
                .map(|count| count + 1.0);
            // Some clients always cancel early. In a stall, all do in the end.
            let stalled =
                self.unanswered.is_some_and(|count| count * 4.0 > seen.seen.unanswered().into());
            let Some(timing) =
                self.estimates.observe(*sample, stalled && sample.latency > UNNOTICED * 2.0)
            else {
                continue;
            };
            let bound = self.estimates.measured_by(timing.series());
            match (bound.and_then(|index| self.bounds.get_mut(index)?.as_mut()), timing.usual) {
                (Some((bound, _)), _) => bound.observe(&timing),
                (None, Some((usual, deviation))) if !timing.expired => {
                    let (end, latency) = (sample.end(), sample.latency);
                    if latency - usual > deviation * LIKELY + JITTER {
                        self.suspicion.add(Late { end, delay: latency - usual, latency });
                    }
                }
                (None, _) => {}
            }
            self.history.push_front(timing);
            self.history.truncate(HISTORY);
        }
    }

    /// The recent requests to the endpoints that `select` picks, and the time that they ended in.
    fn recent(&self, since: Seconds, select: &dyn Fn(&Timing) -> bool) -> (Tally, Tally, Seconds) {
        let since =
            self.history.get(HISTORY - 1).map_or(since, |oldest| oldest.sample.end().max(since));
        let (mut sampled, mut all) = (Tally::default(), Tally::default());
        for timing in
            self.history.iter().take_while(|it| it.sample.end() > since).filter(|it| select(it))
        {
            sampled.add(timing, 1.0);
            all.add(timing, timing.sample.weight.into());
        }
        (sampled, all, (self.now - since).max(JITTER))
    }

    fn free_series(&mut self) -> impl Iterator<Item = &mut Series> {
        self.estimates.series.values_mut().filter(|series| series.bound.is_none())
    }

    /// Sets a bound if anything calls for one.
    fn suspect(&mut self, config: &Config, seen: &Observation) -> Option<()> {
        let now = seen.now;
        let index = self.bounds.iter().position(Option::is_none)?;
        let [queue, failures, target] = self.backoffs.map(|backoff| now >= backoff.until);
        let slow_after = config.adapt.latency_p95.map(|target| target.seconds());
        let is_slow = slow_after.is_some_and(|target| seen.latency_p95 > Some(target));
        self.slow_since = is_slow.then(|| self.slow_since.unwrap_or(now));

        let (trouble, since, first_delay) = if let Some(growth) =
            self.suspicion.growth(now).filter(|_| queue)
        {
            let is_late = |it: &Timing| {
                self.estimates
                    .series
                    .get(&it.series())
                    .is_some_and(|it| it.bound.is_none() && it.is_late())
            };
            let middle = growth.since + (now - growth.since) / 2.0;
            let lateness = self.recent(middle, &is_late).0.level(Requests::ZERO).lateness;
            let lateness =
                Lateness { delay: lateness.delay.max(JITTER).min(growth.delay), ..lateness };
            self.suspicion = Suspicion::default();
            // An endpoint that is as late as those under a bound waits on the same thing.
            let mut bounds = self.bounds.iter().enumerate();
            let same = bounds.find(|(_, it)| {
                it.as_ref().is_some_and(|(it, _)| it.level.lateness.delay > growth.delay / 2.0)
            });
            let joined = same.map(|(index, _)| index);
            self.free_series()
                .filter(|it| it.is_late() && it.seen > growth.since)
                .for_each(|it| it.cover(joined.unwrap_or(index)));
            if joined.is_some() {
                return None;
            }
            self.estimates.enlist(index, lateness, growth.since);
            (Trouble::Queue, growth.since, growth.first_delay)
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
                    && Some(seconds(it.recent.mean) + it.deviation() * LIKELY) > slow_after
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

        let is_member =
            |timing: &Timing| self.estimates.measured_by(timing.series()) == Some(index);
        let (_, all, span) = self.recent(since, &is_member);
        let lately = if trouble == Trouble::Queue { self.now - span / 2.0 } else { since };
        let tally = self.recent(lately, &is_member).0;
        let members = || {
            self.estimates
                .series
                .iter()
                .filter(|(id, _)| self.estimates.measured_by(**id) == Some(index))
        };
        members().next()?;
        let in_flight: Requests = members().map(|(_, series)| series.in_flight).sum();
        let usual_load: Requests = members().map(|(_, series)| series.load()).sum();
        let (level, busy) = (tally.level(in_flight), requests(all.work / span));
        let turn = level.latency.max(level.usual);
        let (load, wanted) = match trouble {
            Trouble::Queue => {
                (in_flight, level.full(busy * (1.0 + first_delay / level.usual.max(JITTER))))
            }
            _ if tally.expired > tally.served => (in_flight, level.full(busy.max(usual_load))),
            _ => (requests(all.outcomes * (turn / span)).max(LEAST_LIMIT), busy * (CUT + 0.2)),
        };
        let before = Level { load: load.max(LEAST_LIMIT), busy, ..level };
        trace!(
            "{:.2} SUSPECT {} {before} wanted {:.1} members {}",
            now.0 - 1000.0,
            trouble as u8,
            wanted.0,
            members().count()
        );
        let mut bound = Bound::holding(index, load, before, now);
        bound.test(
            before,
            if trouble == Trouble::Queue || tally.expired > tally.served {
                wanted
            } else {
                wanted.max(load / 4.0)
            },
            now,
        );
        *self.bounds.get_mut(index)? = Some((bound, trouble));
        Some(())
    }

    /// Since when endpoints under no bound have been failing, if that is worth an experiment.
    fn failing_since(&self, config: &Config) -> Option<Seconds> {
        let series = |timing: &Timing| {
            self.estimates.series.get(&timing.series()).filter(|it| it.bound.is_none())
        };
        let is_failing = |timing: &Timing| {
            series(timing).is_some_and(|it| {
                let share = it.failure_share();
                it.recent_failures.mean
                    > share + (share * (1.0 - share) * it.recent_failures.variance).sqrt() * LIKELY
            })
        };
        self.history.iter().take(RECENT.0 as usize).find(|timing| timing.failure > 0.0)?;
        let failures =
            self.history.iter().filter(|timing| timing.failure > 0.0 && is_failing(timing));
        let since = failures.map(|timing| timing.sample.end()).nth(3 * FAILURES as usize).or_else(
            || {
                self.history
                    .iter()
                    .rfind(|timing| timing.failure > 0.0 && is_failing(timing))
                    .map(|it| it.sample.end())
            },
        )?;
        let (tally, _, span) = self.recent(since, &is_failing);
        let level = tally.level(Requests::ZERO);
        // It lasts until as many failures again would have come, and holds back a part of the requests.
        let setback = (span + level.latency * 2.0) * (1.0 - CUT).max(level.failing);
        let looks_like_overload =
            tally.expired * 2.0 > tally.failures || level.is_slower_than_usual();
        let worth_it =
            setback < UNNOTICED || looks_like_overload || config.adapt.error_rate.is_some();
        (tally.is_failing(config.adapt.error_rate()) && worth_it).then_some(since)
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
            if let (Lifted::NoEffect(length), Some(backoff)) =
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
            true => Signal::ErrorRate.at(bound.worst.failing),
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
            usual: series.usual,
        };
        known.map(learned).collect()
    }
}
