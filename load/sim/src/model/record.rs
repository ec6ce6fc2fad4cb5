//! What the clients saw in one run, and its timeline.

use crate::model::{Request, Role, Scenario};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The proxy refused it, so the upstream never saw it.
    Rejected,
    /// The upstream's status.
    Answered(u16),
    TimedOut,
}

/// One try at one request.
#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    /// An index into the schedule.
    pub request: usize,
    pub sent: f64,
    pub ended: f64,
    pub outcome: Outcome,
}

/// One step of a timeline. Everything is a rate, placed by when it was sent.
#[derive(Clone, Debug)]
pub struct Step {
    pub span: Range<f64>,
    /// Attempts, retries included.
    pub offered: f64,
    /// Attempts that the proxy let through.
    pub admitted: f64,
    /// Scored requests.
    pub demand: f64,
    /// Scored requests answered 200 in time.
    pub good: f64,
    /// As `good`, with those that failed through no fault of the limiter.
    pub served: f64,
    pub capacity: f64,
    /// Of the admitted attempts at scored requests, in seconds. A timeout counts as its length.
    pub p95: Option<f64>,
}

/// What became of one request over all its attempts.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fate {
    pub good: bool,
    /// Good, or answered 500 in time: the modelled upstream gives that at any load.
    pub served: bool,
    pub admitted: bool,
    pub rejections: u32,
}

pub struct Record<'a> {
    pub(super) scenario: &'a Scenario,
    requests: &'a [Request],
    /// In order of sending.
    pub(super) attempts: Vec<Attempt>,
    fates: Vec<Fate>,
}

impl<'a> Record<'a> {
    /// `requests` is the schedule. `attempts` may come in any order, and a request with none has failed.
    pub fn new(
        scenario: &'a Scenario,
        requests: &'a [Request],
        mut attempts: Vec<Attempt>,
    ) -> Self {
        attempts.sort_by(|a, b| a.sent.total_cmp(&b.sent));
        let mut fates = vec![Fate::default(); requests.len()];
        let mut first_sent = vec![None; requests.len()];
        for attempt in &attempts {
            let fate = &mut fates[attempt.request];
            let waited = attempt.ended - *first_sent[attempt.request].get_or_insert(attempt.sent);
            let allowance = scenario.scoring.allowance(requests[attempt.request].unloaded);
            let in_time = waited <= allowance + scenario.scoring.in_time;
            fate.good |= in_time && attempt.outcome == Outcome::Answered(200);
            fate.served |= in_time && matches!(attempt.outcome, Outcome::Answered(200 | 500));
            fate.admitted |= attempt.outcome != Outcome::Rejected;
            fate.rejections += u32::from(!fate.admitted);
        }
        Self { scenario, requests, attempts, fates }
    }

    /// The whole run in steps of `step` seconds.
    pub fn timeline(&self, step: f64) -> Vec<Step> {
        self.steps(&(0.0..self.scenario.duration), step)
    }

    pub fn steps(&self, span: &Range<f64>, step: f64) -> Vec<Step> {
        split(span, step).map(|span| self.step(span)).collect()
    }

    pub(super) fn step(&self, span: Range<f64>) -> Step {
        let rate = |count: usize| count as f64 / (span.end - span.start);
        let attempts = &self.attempts[within(&self.attempts, &span, |attempt| attempt.sent)];
        let admitted = attempts.iter().filter(|attempt| attempt.outcome != Outcome::Rejected);
        let mut latencies: Vec<_> = admitted
            .clone()
            .filter(|attempt| self.is_scored(&self.requests[attempt.request]))
            .map(|attempt| attempt.ended - attempt.sent)
            .collect();
        let scored = || self.sent_in(&span).filter(|(request, _)| self.is_scored(request));
        Step {
            offered: rate(attempts.len()),
            admitted: rate(admitted.count()),
            demand: rate(scored().count()),
            good: rate(scored().filter(|(_, fate)| fate.good).count()),
            served: rate(scored().filter(|(_, fate)| fate.served).count()),
            capacity: self.scenario.capacity(&span),
            p95: percentile(&mut latencies, 0.95),
            span: span.clone(),
        }
    }

    pub(super) fn sent_in(&self, span: &Range<f64>) -> impl Iterator<Item = (&Request, &Fate)> {
        let indices = within(self.requests, span, |request| request.at);
        self.requests[indices.clone()].iter().zip(&self.fates[indices])
    }

    pub(super) fn role(&self, request: &Request) -> Role {
        self.scenario.groups[request.group].role
    }

    pub(super) fn is_scored(&self, request: &Request) -> bool {
        !request.cancelled && self.takes_a_share(request)
    }

    pub(super) fn takes_a_share(&self, request: &Request) -> bool {
        self.scenario.call(request).scored && self.role(request) != Role::Newcomer
    }
}

/// The smallest value that `share` of the values do not exceed. Reorders them.
pub fn percentile(values: &mut [f64], share: f64) -> Option<f64> {
    let last = values.len().checked_sub(1)?;
    let rank = (share * values.len() as f64).ceil() as usize;
    Some(*values.select_nth_unstable_by(rank.saturating_sub(1).min(last), f64::total_cmp).1)
}

/// `span` in pieces of `step`, the last perhaps shorter.
pub(super) fn split(span: &Range<f64>, step: f64) -> impl Iterator<Item = Range<f64>> {
    let Range { start, end } = *span;
    // The margin keeps rounding from adding a sliver at the end.
    let count = ((end - start) / step - 1e-6).ceil() as u32;
    let edge = move |index| end.min(start + f64::from(index) * step);
    (0..count).map(move |index| edge(index)..edge(index + 1))
}

fn within<T>(sorted: &[T], span: &Range<f64>, time: impl Fn(&T) -> f64) -> Range<usize> {
    let before = |edge| sorted.partition_point(|item| time(item) < edge);
    before(span.start)..before(span.end)
}
