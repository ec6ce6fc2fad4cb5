//! The `auto` policy.
//!
//! It learns each endpoint's usual time ([`series`]). When a queue grows, failures rise or a target
//! is exceeded ([`trigger`]), it bounds the requests in flight to the endpoints concerned
//! ([`bound`]). Those over the bound only wait, until an [`experiment`] has shown that it helps.

mod bound;
mod bypass;
mod ceiling;
mod estimate;
mod experiment;
mod level;
mod log;
mod series;
mod suspicion;
#[cfg(test)]
mod tests;
mod trigger;
mod tuning;

use self::log::Log;
use super::journal::{Cause, Signal};
use super::{Condition, Observation, Policy, Report, Unrelieved};
use crate::admit::gate::limits::{Limits, Published};
use crate::config::Config;
use crate::measure::flights::{MAX_BOUNDS, Profile};
use crate::measure::samples::Span;
use crate::units::{Seconds, TokenRate, requests};
use bound::{Bound, Lifted};
use bytemuck::{Pod, Zeroable};
use ceiling::Ceiling;
use estimate::Estimates;
use experiment::Backoff;
use series::{Series, Sums};
use trigger::Trouble;

use suspicion::{Late, Suspicion};
use tuning::*;

/// What is usual for one endpoint, as a checkpoint keeps it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Learned {
    endpoint: u32,
    is_stream: u32,
    usual: Sums,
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
            // A request whose client hangs up still has the upstream's queue to get through.
            let bound = series.bound.and_then(|index| self.bounds.get(index)?.as_ref());
            let queue = bound.map_or(Seconds::ZERO, |(it, _)| {
                it.level.delay.0.within(Seconds::ZERO, LONG_WAIT.1)
            });
            profiles.push(Profile {
                usual: series.time().unwrap_or(UNKNOWN_TIME),
                long: series.long_time().unwrap_or(UNKNOWN_TIME) + queue,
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
            capacity: self.ceiling.capacity,
            normal_latency: self.estimates.normal_latency(),
            excuse: Some(match (self.shadow, tried) {
                (true, _) => Unrelieved::Disabled,
                (false, true) => Unrelieved::NoEffect,
                (false, false) => Unrelieved::NoEvidence,
            }),
            pending: self.bounds().next().is_some() || self.ceiling.capacity.is_some(),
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
