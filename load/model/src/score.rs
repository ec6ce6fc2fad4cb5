//! The score: how much of what an oracle would have served was not served in time.

use crate::oracle::{Demand, fair_shares};
use crate::record::split;
use crate::{Record, Role, Timing, percentile};
use std::collections::BTreeMap;
use std::ops::Range;

/// Shares run from 0 to 1, and times are seconds.
#[derive(Clone, Debug)]
pub struct Score {
    /// The part of the clients' max-min fair shares that was not served in time.
    pub lost: f64,
    /// The part of the quiet clients' requests that was not served in time.
    pub quiet_failed: f64,
    /// The same, counting a client only in windows where its fair share covers all it asked for.
    pub quiet_failed_when_covered: f64,
    /// The part of the unscored calls, such as long polls, that the proxy never admitted.
    pub unscored_rejected: f64,
    /// Scored requests a second that were answered 200 in time.
    pub goodput: f64,
    /// Of admitted attempts.
    pub p95: Option<f64>,
    /// With no queue, when the upstream is at its slowest.
    pub unloaded_p95: f64,
    /// The unloaded p95 plus 100 ms, or plus one service time if that is more.
    pub p95_target: f64,
    /// The attempts within which 95% of the newcomers who came during the disturbance got in.
    /// Infinite if more than 5% gave up.
    pub newcomer_attempts: Option<f64>,
    pub timing: Timing,
}

#[derive(Default)]
struct Ratio {
    part: f64,
    whole: f64,
}

impl Ratio {
    fn add(&mut self, part: f64, whole: f64) {
        self.part += part;
        self.whole += whole;
    }

    fn value(&self) -> f64 {
        if self.whole > 0.0 { self.part / self.whole } else { 0.0 }
    }
}

/// One client in one window.
#[derive(Default)]
struct Tally {
    quiet: bool,
    asked: f64,
    cost: f64,
    served: f64,
}

impl Record<'_> {
    pub fn score(&self) -> Score {
        let scenario = self.scenario;
        let span = scenario.scoring.from..scenario.duration;
        let [mut lost, mut quiet, mut covered, mut unscored] = <[Ratio; 4]>::default();
        for window in split(&span, scenario.scoring.window) {
            for (tally, share) in self.shares(&window) {
                lost.add((share - tally.served).max(0.0), share);
                if tally.quiet {
                    quiet.add(tally.asked - tally.served, tally.asked);
                    if share >= tally.asked {
                        covered.add(tally.asked - tally.served, tally.asked);
                    }
                }
            }
        }
        for (_, fate) in self.sent_in(&span).filter(|(request, _)| !request.call.scored) {
            unscored.add(f64::from(!fate.admitted), 1.0);
        }
        let unloaded_p95 = scenario.service.unloaded_p95(&span);
        let whole = self.step(span.clone());
        Score {
            lost: lost.value(),
            quiet_failed: quiet.value(),
            quiet_failed_when_covered: covered.value(),
            unscored_rejected: unscored.value(),
            goodput: whole.good,
            p95: whole.p95,
            unloaded_p95,
            p95_target: unloaded_p95 + scenario.service.slowest(&span).max(0.1),
            newcomer_attempts: self.newcomer_attempts(),
            timing: self.timing(),
        }
    }

    /// The fair share, as a rate, of the clients who ask for more than theirs in `window`.
    /// It depends on the schedule alone.
    pub fn fair_level(&self, window: &Range<f64>) -> Option<f64> {
        let (_, share) = self.shares(window).find(|(tally, share)| tally.asked > *share)?;
        Some(share / (window.end - window.start))
    }

    /// Each client's tally and fair share. Unscored work is taken off the capacity first.
    fn shares(&self, window: &Range<f64>) -> impl Iterator<Item = (Tally, f64)> {
        let length = window.end - window.start;
        let mut capacity = self.scenario.service.capacity(window) * length;
        let mut tallies = BTreeMap::<usize, Tally>::new();
        for (request, fate) in self.sent_in(window) {
            if self.is_scored(request) {
                let tally = tallies.entry(request.client).or_default();
                tally.quiet = self.role(request) == Role::Quiet;
                tally.asked += 1.0;
                tally.cost += request.call.kind.cost();
                tally.served += f64::from(fate.served);
            } else {
                capacity -= request.call.kind.cost();
            }
        }
        let quota = self.scenario.numbers.map_or(f64::INFINITY, |numbers| numbers.quota * length);
        let demand = |tally: &Tally| Demand {
            requests: tally.asked.min(quota),
            cost: tally.cost / tally.asked,
        };
        let shares = fair_shares(&tallies.values().map(demand).collect::<Vec<_>>(), capacity);
        tallies.into_values().zip(shares)
    }

    fn newcomer_attempts(&self) -> Option<f64> {
        let mut attempts: Vec<_> = self
            .sent_in(&self.scenario.disturbed)
            .filter(|(request, _)| self.role(request) == Role::Newcomer)
            .map(
                |(_, fate)| {
                    if fate.admitted { f64::from(fate.rejections + 1) } else { f64::INFINITY }
                },
            )
            .collect();
        percentile(&mut attempts, 0.95)
    }
}
