//! The `auto` policy.
//!
//! It learns each endpoint's usual time ([`series`]). When one strays from that, a [`bound`] watches
//! it and its kin ([`members`]), and fits a [`curve`] of time against load to their requests. If that
//! has a knee under the load, it sets a [`limit`]. Those over it only wait, until that has helped.

mod backlog;
mod bound;
mod bypass;
mod ceiling;
mod choice;
mod client;
mod curve;
mod estimate;
mod history;
mod limit;
mod members;
mod model;
mod pause;
mod reading;
mod series;
#[cfg(test)]
mod tests;
mod timeline;
mod trial;
mod tuning;
mod vitals;

use super::journal::{Cause, Signal};
use super::{Condition, Observation, Policy, Report, Unrelieved};
use crate::admit::gate::limits::{Limits, Published};
use crate::config::Config;
use crate::measure::endpoints::EndpointId;
use crate::measure::flights::{MAX_BOUNDS, Profile};
use crate::measure::samples::{Sample, Span};
use crate::units::{Seconds, TokenRate};
use bound::Bound;
use bypass::Backoff;
use bytemuck::{Pod, Zeroable};
use ceiling::Ceiling;
use estimate::Prior;
use history::History;
use series::{Series, Sums};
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
    shadow: bool,
    history: History,
    bounds: [Option<Bound>; MAX_BOUNDS],
    ceiling: Ceiling,
    /// Since when `latency_p95` has been exceeded, and when that may next be looked into.
    slow_since: Option<Seconds>,
    slow_backoff: Backoff,
    /// Whether load has been found not to be why a target is exceeded.
    is_cleared: bool,
}

impl Auto {
    pub fn resume(learned: &[Learned], published: Option<&Published>, now: Seconds) -> Self {
        let mut auto = Self::default();
        auto.history.has_served = !learned.is_empty();
        for Learned { endpoint, is_stream, usual } in learned {
            let span = if *is_stream == 0 { Span::Answer } else { Span::Stream };
            let series = auto.history.entry((*endpoint, span), now);
            (series.sums, series.is_mature) = (*usual, true);
        }
        for profile in published.iter().flat_map(|published| &published.profiles) {
            let span = if profile.streams_count == 0 { Span::Answer } else { Span::Stream };
            auto.history.entry((profile.endpoint, span), now).bound = profile.bound();
        }
        let bounds = published.iter().flat_map(|published| published.limits.bounds).enumerate();
        for ((index, old), new) in bounds.zip(&mut auto.bounds) {
            *new = old.is_in_use().then(|| Bound::resume(index, &old, now));
        }
        auto
    }

    fn bound(&self, index: Option<usize>) -> Option<&Bound> {
        self.bounds.get(index?)?.as_ref()
    }

    /// Those that hold requests back, or in shadow mode would.
    fn binding(&self) -> impl Iterator<Item = &Bound> {
        self.bounds.iter().flatten().filter(|bound| match self.shadow {
            true => bound.limit.is_some() && self.now - bound.suspected < BURST,
            false => bound.backlog.is_binding(self.now),
        })
    }

    /// Starts to watch the endpoint that is furthest from its usual, if no bound will have it.
    fn watch_the_strayed(&mut self, index: usize) -> Option<Prior> {
        let in_use =
            self.bounds.iter().rev().fold(0, |bits, it| bits << 1 | u8::from(it.is_some()));
        let free = self.history.series.values_mut().filter(|it| it.bound.is_none());
        let strayed = free.filter(|it| it.alarm() > 1.0 && it.declined & in_use == in_use);
        let series = strayed.max_by(|a, b| a.alarm().total_cmp(&b.alarm()))?;
        let usual = series.usual().filter(|_| series.is_mature);
        let doubt = usual.map_or(DOUBT.1, |usual| DOUBT.0 + usual.error());
        let (since, failing) = (series.calm_until(self.now), series.failing);
        series.cover(Some(index));
        series.failing = failing;
        Some(Prior { since, doubt, workers: None })
    }

    /// A queue that was always there seems usual. If `latency_p95` stays exceeded, that is doubted.
    fn watch_the_slow(&mut self, index: usize, target: Seconds) -> Option<Prior> {
        let (now, since) = (self.now, self.slow_since?);
        if now - since < IDLE || now < self.slow_backoff.until || self.binding().next().is_some() {
            return None;
        }
        self.slow_backoff.lengthen(now - since, now);
        self.slow_since = None;
        for (id, series) in self.history.series.iter_mut().filter(|(_, it)| it.bound.is_none()) {
            let is_slow = series.usual().is_some_and(|usual| usual.at(LIKELY) > target);
            if id.1 == Span::Answer && series.seen > since && is_slow {
                series.cover(Some(index));
            }
        }
        let workers = self.history.load(index, |it| it.in_flight.max(it.load())) * CUT * CUT;
        let prior = Prior {
            since: now - BURST,
            doubt: 2.0 * DOUBT.1,
            workers: Some((workers + 1.0, DOUBT.1)),
        };
        self.history.members(index).next().map(|_| prior)
    }

    fn step_bounds(&mut self, config: &Config, seen: &Observation) -> Option<()> {
        let target = config.adapt.latency_p95.map(|target| target.seconds());
        let is_slow = target.is_some() && seen.latency_p95 > target;
        self.slow_since = is_slow.then(|| self.slow_since.unwrap_or(seen.now));
        for slot in &mut self.bounds {
            let lifted = slot.take_if(|bound| !bound.step(&mut self.history, seen));
            self.is_cleared = lifted.map_or(self.is_cleared, |bound| !bound.was_needed);
        }
        self.is_cleared &= is_slow || seen.error_rate > Some(config.adapt.error_rate() / 2.0);
        self.history.default_bound =
            self.bounds.iter().position(|it| it.as_ref().is_some_and(|it| it.limit.is_some()));

        let index = self.bounds.iter().position(Option::is_none)?;
        let prior =
            self.watch_the_strayed(index).or_else(|| self.watch_the_slow(index, target?))?;
        *self.bounds.get_mut(index)? = Some(Bound::new(index, prior, seen.now));
        Some(())
    }

    /// The cause, while a bound holds the upstream at what it can deliver.
    fn overload(&self) -> Option<Cause> {
        let bound = self.binding().find(|bound| self.shadow || bound.backlog.refuses)?;
        let (estimate, vitals) = (&bound.estimate, &bound.estimate.vitals);
        Some(match bound.is_failing {
            true => Signal::ErrorRate.at(vitals.failed + vitals.expired),
            false => Signal::QueueDelay.at(estimate.forecast().queue(estimate.mix).0),
        })
    }

    /// `number` is how a profile names a bound.
    fn profile(
        &self,
        endpoint: EndpointId,
        answers: &Series,
        number: &dyn Fn(Option<usize>) -> u16,
    ) -> Profile {
        let streams = self.history.series.get(&(endpoint, Span::Stream));
        let streams = streams.filter(|streams| number(streams.bound) != 0);
        let index = streams.unwrap_or(answers).bound;
        let total =
            |time: fn(&Series) -> Seconds| time(answers) + streams.map_or(Seconds::ZERO, time);
        let (mut usual, mut long) = (total(Series::time), total(Series::long_time));
        let mut queue = Seconds::ZERO;
        // A request whose client hangs up still has the upstream's queue to get through. That is
        // only a guess, and must not keep a stalled upstream from its next probe.
        if let Some(Bound { estimate, limit, .. }) = self.bound(index) {
            let most =
                estimate.vitals.latency * limit.as_ref().map_or(2.0, |it| it.in_force.0.min(2.0));
            let forecast = estimate.forecast();
            queue = forecast.queue(usual).min(most);
            [usual, long] =
                [usual, long].map(|it| (it * forecast.slowdown.exp()).min(it + most / 2.0));
        }
        Profile {
            usual,
            long,
            queue,
            endpoint,
            bound: number(index),
            streams_count: streams.is_some().into(),
        }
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
        let unqueued = |index: usize, sample: &Sample| match self.bounds.get(index) {
            Some(Some(bound)) => {
                let forecast = bound.estimate.forecast();
                let least =
                    sample.latency / forecast.slowdown.exp() / (1.0 + forecast.stretch) / 8.0;
                forecast.usual(sample.latency).max(least)
            }
            _ => sample.latency,
        };
        self.history.observe(&seen.seen, seen.now, config.adapt.error_rate(), &unqueued);
        self.history.series.values_mut().for_each(|series| series.age(seen.elapsed));
        self.history.thin(seen.now);
        self.step_bounds(config, seen);
        let is_calm = self.bounds.iter().all(Option::is_none);
        self.ceiling.follow_demand(is_calm, seen);
        self.ceiling.step(config, rate, self.overload(), seen)
    }

    fn restrict(&self, config: &Config, published: &mut Published) {
        let Published { limits, profiles } = published;
        limits.burst = limits.burst.min(Limits::initial(config).burst);
        let publish = |bound: &Bound| bound.publish(self.ceiling.has_demand_fallen());
        let bounds = self.bounds.each_ref().map(|slot| {
            slot.as_ref().filter(|_| !config.shadow).and_then(publish).unwrap_or_default()
        });
        let number = |bound: Option<usize>| {
            let in_use = bound.filter(|index| bounds.get(*index).is_some_and(|it| it.is_in_use()));
            in_use.map_or(0, |index| index as u16 + 1)
        };
        let (usual, bound) = (UNKNOWN_TIME, number(self.history.default_bound));
        limits.bounds = bounds;
        limits.unknown = Profile { usual, long: usual, bound, ..Profile::default() };
        let answers = self.history.series.iter().filter(|(id, _)| id.1 == Span::Answer);
        profiles.extend(answers.map(|(id, series)| self.profile(id.0, series, &number)));
    }

    fn report(&self) -> Report {
        let bypass = &self.ceiling.bypass;
        let condition = if self.binding().any(|bound| bound.is_failing) {
            Condition::Failing
        } else if self.binding().next().is_some() || bypass.is_troubled(self.now) {
            Condition::Overloaded
        } else {
            Condition::Open
        };
        let mut all = Sums::default();
        let answers = self.history.series.iter().filter(|(id, _)| id.1 == Span::Answer);
        answers.for_each(|(_, series)| all.blend(1.0, series.sums));
        Report {
            condition,
            capacity: self.ceiling.capacity,
            normal_latency: all.usual().map(|usual| usual.mean),
            excuse: Some(match self.is_cleared || self.now < bypass.backoff.until {
                _ if self.shadow => Unrelieved::Disabled,
                true => Unrelieved::NoEffect,
                false => Unrelieved::NoEvidence,
            }),
            pending: self.bounds.iter().any(Option::is_some) || self.ceiling.capacity.is_some(),
        }
    }

    fn learned(&self) -> Vec<Learned> {
        let known = self.history.series.iter().filter(|(_, series)| series.is_mature);
        let learned = |(&(endpoint, span), series): (&_, &Series)| Learned {
            endpoint,
            is_stream: (span == Span::Stream).into(),
            usual: series.sums,
        };
        known.map(learned).collect()
    }
}
