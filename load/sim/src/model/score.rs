//! The score: how much of what an oracle would have served was not served in time.

use crate::model::oracle::fair_level;
use crate::model::record::split;
use crate::model::{Call, Outcome, Record, Role, Timing, percentile};
use std::collections::BTreeMap;
use std::ops::Range;

/// Shares run from 0 to 1, and times are seconds.
#[derive(Clone, Debug)]
pub struct Score {
    /// The part of the clients' max-min fair shares that was not served in time, by requests or by
    /// work, whichever is worse.
    pub lost: f64,
    /// The part of all attempts in the whole run that the proxy refused.
    pub refused: f64,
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
    /// With no queue. Where requests are alike, when the upstream is at its slowest.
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

#[derive(Clone, Copy, Default)]
struct Amount {
    requests: f64,
    work: f64,
}

impl Amount {
    fn add(&mut self, work: f64) {
        self.requests += 1.0;
        self.work += work;
    }
}

/// One client's use of one pool, or of none, in one window.
#[derive(Default)]
struct Tally {
    quiet: bool,
    sent: Amount,
    /// What was sent, less what the client cancelled.
    wanted: Amount,
    served: Amount,
    /// The part of what was sent that the oracle serves.
    due: f64,
}

impl Record<'_> {
    pub fn score(&self) -> Score {
        let scenario = self.scenario;
        let span = scenario.scoring.from..scenario.duration;
        let [mut requests, mut work, mut quiet, mut covered, mut unscored, mut refused] =
            <[Ratio; 6]>::default();
        for window in split(&span, scenario.scoring.window) {
            for Tally { quiet: is_quiet, wanted, served, due, .. } in self.tallies(&window) {
                let (due_requests, due_work) = (due * wanted.requests, due * wanted.work);
                requests.add((due_requests - served.requests).max(0.0), due_requests);
                work.add((due_work - served.work).max(0.0), due_work);
                if is_quiet {
                    quiet.add(wanted.requests - served.requests, wanted.requests);
                    if due >= 1.0 {
                        covered.add(wanted.requests - served.requests, wanted.requests);
                    }
                }
            }
        }
        for (_, fate) in self.sent_in(&span).filter(|(request, _)| !scenario.call(request).scored) {
            unscored.add(f64::from(!fate.admitted), 1.0);
        }
        for attempt in &self.attempts {
            refused.add(f64::from(attempt.outcome == Outcome::Rejected), 1.0);
        }
        let (unloaded_p95, margin) = self.unloaded_p95(&span);
        let whole = self.step(span.clone());
        Score {
            lost: requests.value().max(if scenario.scoring.mixed { work.value() } else { 0.0 }),
            refused: refused.value(),
            quiet_failed: quiet.value(),
            quiet_failed_when_covered: covered.value(),
            unscored_rejected: unscored.value(),
            goodput: whole.good,
            p95: whole.p95,
            unloaded_p95,
            p95_target: unloaded_p95 + margin,
            newcomer_attempts: self.newcomer_attempts(),
            timing: self.timing(),
        }
    }

    /// The p95 with no queue, and how much more a limiter may add.
    fn unloaded_p95(&self, span: &Range<f64>) -> (f64, f64) {
        const Z_95: f64 = 1.645;
        const MARGIN: f64 = 0.1;
        if self.scenario.scoring.mixed {
            let admitted =
                self.sent_in(span).filter(|(it, fate)| fate.admitted && self.is_scored(it));
            let mut times: Vec<_> = admitted.map(|(request, _)| request.unloaded).collect();
            return (percentile(&mut times, 0.95).unwrap_or(0.0), MARGIN);
        }
        let time = Call::USUAL_TIME;
        self.scenario.pools[0].sample(span).fold((0.0, MARGIN), |(p95, margin), phase| {
            let unloaded = time.at(Z_95) * phase.slowdown + phase.delay;
            (unloaded.max(p95), margin.max(time.mean * phase.slowdown))
        })
    }

    /// Shares out each pool's worker time. Unscored work is taken off the capacity first.
    fn tallies(&self, window: &Range<f64>) -> impl Iterator<Item = Tally> {
        let scenario = self.scenario;
        let length = window.end - window.start;
        let mut unscored = vec![0.0; scenario.pools.len()];
        let mut tallies = BTreeMap::<(Option<usize>, usize), Tally>::new();
        for (request, fate) in self.sent_in(window) {
            let work = scenario.call(request).work(request.at);
            let pool = if scenario.scoring.mixed { request.job.pool } else { Some(0) };
            if self.takes_a_share(request) {
                let tally = tallies.entry((pool, request.client)).or_default();
                tally.quiet = self.role(request) == Role::Quiet;
                tally.sent.add(work);
                if !request.cancelled {
                    tally.wanted.add(work);
                    if fate.served {
                        tally.served.add(work);
                    }
                }
            } else if let Some(pool) = pool {
                unscored[pool] += work;
            }
        }
        let quota = scenario.numbers.map_or(f64::INFINITY, |numbers| numbers.quota * length);
        for tally in tallies.values_mut() {
            tally.due = (quota / tally.sent.requests).min(1.0);
        }
        for (index, pool) in scenario.pools.iter().enumerate() {
            let users = (Some(index), 0)..(Some(index + 1), 0);
            let demands = tallies.range(users.clone()).map(|(_, it)| it.due * it.sent.work);
            let mean_work = scenario.mean_work(index, window.start).unwrap_or(0.0);
            let capacity = pool.capacity(window, mean_work) * length - unscored[index];
            let level = fair_level(demands.collect(), capacity);
            for (_, tally) in tallies.range_mut(users).filter(|(_, it)| it.sent.work > level) {
                tally.due = tally.due.min(level / tally.sent.work);
            }
        }
        tallies.into_values()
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
