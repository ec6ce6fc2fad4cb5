//! The score of runs small enough to work out by hand.

use tidegate_sim::model::Outcome::{Answered, Rejected, TimedOut};
use tidegate_sim::model::{
    Attempt, Call, Job, Outcome, Pool, Record, Request, Role, Scenario, Score, Time, catalog,
};

const HEAVY: usize = 0;
const QUIET: usize = 1;

/// One client in each group, and 4 s windows from 8 s to 36 s.
struct Run {
    scenario: Scenario,
    requests: Vec<Request>,
    attempts: Vec<Attempt>,
}

impl Run {
    fn with_capacity(per_second: usize) -> Self {
        let mut scenario = catalog::named("steady").unwrap();
        scenario.pools = vec![Pool::of(per_second)];
        for group in &mut scenario.groups {
            group.calls = vec![taking(1.0)];
        }
        Self { scenario, requests: Vec::new(), attempts: Vec::new() }
    }

    fn send(
        &mut self,
        at: f64,
        group: usize,
        count: usize,
        outcome: Outcome,
        latency: f64,
    ) -> &mut Self {
        for _ in 0..count {
            self.requests.push(Request {
                at,
                group,
                client: group,
                id: 0,
                call: 0,
                path_seed: 0,
                upload: 0.0,
                job: Job::usual(0),
                unloaded: 1.0,
                patience: 1.0,
                cancelled: false,
                proxy: Some(0),
            });
            self.attempt(at, outcome, latency);
        }
        self
    }

    /// Another attempt at the latest request.
    fn attempt(&mut self, sent: f64, outcome: Outcome, latency: f64) -> &mut Self {
        let request = self.requests.len() - 1;
        self.attempts.push(Attempt { request, sent, ended: sent + latency, outcome });
        self
    }

    fn score(&self) -> Score {
        Record::new(&self.scenario, &self.requests, self.attempts.clone()).score()
    }
}

fn taking(time: f64) -> Call {
    Call::new("/", Time::exactly(time)).on(0)
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 1e-9, "{actual} is not {expected}");
}

#[test]
fn shedding_only_the_excess_loses_nothing() {
    let mut run = Run::with_capacity(10);
    run.send(9.0, HEAVY, 30, Answered(200), 0.1).send(9.0, HEAVY, 70, Rejected, 0.0);
    let score = run.send(9.0, QUIET, 10, Answered(200), 0.1).score();
    assert_near(score.lost, 0.0);
    assert_near(score.goodput, 40.0 / 28.0);
    assert_near(score.p95.unwrap(), 0.1);
}

#[test]
fn serving_one_client_more_does_not_make_up_for_another() {
    let mut run = Run::with_capacity(10);
    run.send(9.0, HEAVY, 36, Answered(200), 0.1).send(9.0, QUIET, 4, Answered(200), 0.1);
    let score = run.send(9.0, QUIET, 6, Rejected, 0.0).score();
    assert_near(score.lost, 6.0 / 40.0);
    assert_near(score.quiet_failed, 0.6);
    assert_near(score.quiet_failed_when_covered, 0.6);
}

#[test]
fn late_answers_timeouts_and_overload_are_lost_but_faults_at_any_load_are_not() {
    for (outcome, latency, lost) in [
        (Answered(200), 0.31, 1.0),
        (TimedOut, 1.0, 1.0),
        (Answered(503), 0.0, 1.0),
        (Answered(500), 0.1, 0.0),
    ] {
        let score = Run::with_capacity(10).send(9.0, HEAVY, 1, outcome, latency).score();
        assert_eq!((score.lost, score.goodput), (lost, 0.0), "{outcome:?}");
    }
}

#[test]
fn the_quota_caps_a_share_only_when_one_is_configured() {
    let mut run = Run::with_capacity(100);
    run.send(9.0, HEAVY, 200, Answered(200), 0.1).send(9.0, HEAVY, 800, Rejected, 0.0);
    assert_near(run.score().lost, 0.0);
    run.scenario = run.scenario.without_numbers();
    assert_near(run.score().lost, 0.5);
}

#[test]
fn a_request_belongs_to_the_window_it_was_sent_in() {
    let mut run = Run::with_capacity(1);
    run.send(7.9, QUIET, 50, TimedOut, 1.0).send(11.9, QUIET, 8, Answered(200), 0.2);
    let score = run.send(12.0, QUIET, 8, Rejected, 0.0).score();
    assert_near(score.lost, 0.5);
    assert_near(score.quiet_failed, 0.5);
    assert_near(score.quiet_failed_when_covered, 0.0);
}

#[test]
fn a_retried_request_is_one_request_timed_from_its_first_attempt() {
    let mut run = Run::with_capacity(10);
    run.send(9.0, HEAVY, 1, Rejected, 0.0).attempt(9.1, Rejected, 0.0).attempt(
        9.2,
        Answered(200),
        0.05,
    );
    run.send(10.0, HEAVY, 1, Rejected, 0.0).attempt(10.3, Answered(200), 0.05);
    assert_near(run.score().lost, 0.5);
}

#[test]
fn unscored_calls_take_capacity_and_leave_p95_alone() {
    let mut run = Run::with_capacity(10);
    run.send(9.0, QUIET, 1, Answered(200), 0.9).send(9.0, QUIET, 1, Rejected, 0.0);
    for request in &mut run.requests {
        request.call = 1;
    }
    run.scenario.groups[QUIET].calls.push(taking(10.0).unscored());
    run.send(9.0, HEAVY, 10, Answered(200), 0.1).send(9.0, HEAVY, 90, Rejected, 0.0);
    let score = run.score();
    assert_near(score.lost, 0.5);
    assert_near(score.unscored_rejected, 0.5);
    assert_near(score.p95.unwrap(), 0.1);
}

/// 40 s of work fit in a window. A heavy request is 4 s of it, and a quiet one 1 s.
fn mixed() -> Run {
    let mut run = Run::with_capacity(10);
    run.scenario.scoring.mixed = true;
    run.scenario.groups[HEAVY].calls = vec![taking(4.0), Call::new("/", Time::exactly(1.0))];
    run
}

#[test]
fn worker_time_is_shared_and_the_worse_of_requests_and_work_is_lost() {
    for (heavy, quiet, lost) in [(5, 20, 0.0), (4, 20, 4.0 / 40.0), (9, 15, 5.0 / 25.0)] {
        let mut run = mixed();
        run.send(9.0, HEAVY, heavy, Answered(200), 1.2).send(9.0, HEAVY, 10 - heavy, Rejected, 0.0);
        run.send(9.0, QUIET, quiet, Answered(200), 1.2);
        let score = run.send(9.0, QUIET, 20 - quiet, Answered(200), 1.4).score();
        assert_near(score.lost, lost);
        assert_near(score.refused, (10 - heavy) as f64 / 30.0);
    }
}

#[test]
fn a_client_over_its_share_of_a_pool_is_still_owed_what_uses_none() {
    let mut run = mixed();
    run.send(9.0, HEAVY, 10, Rejected, 0.0);
    for request in &mut run.requests {
        (request.call, request.job.pool) = (1, None);
    }
    run.send(9.0, HEAVY, 10, Answered(200), 1.0).send(9.0, HEAVY, 90, Rejected, 0.0);
    assert_near(run.score().lost, 0.5);
}

#[test]
fn a_client_that_cancels_takes_no_more_than_its_share_and_is_owed_nothing() {
    let mut run = mixed();
    run.send(9.0, HEAVY, 100, TimedOut, 0.1);
    run.requests.iter_mut().for_each(|request| request.cancelled = true);
    run.send(9.0, QUIET, 15, Answered(200), 1.0).send(9.0, QUIET, 85, Rejected, 0.0);
    assert_near(run.score().lost, 0.25);
}

#[test]
fn newcomers_are_measured_in_attempts() {
    let mut run = Run::with_capacity(10);
    run.scenario.groups[QUIET].role = Role::Newcomer;
    run.send(9.0, QUIET, 1, Rejected, 0.0).attempt(10.0, Rejected, 0.0);
    assert_eq!(run.score().newcomer_attempts, Some(f64::INFINITY));
    let score = run.attempt(11.0, Answered(200), 0.1).score();
    assert_eq!((score.newcomer_attempts, score.lost), (Some(3.0), 0.0));
}

#[test]
fn timing_finds_the_last_bad_step_and_the_largest_swing() {
    let mut run = Run::with_capacity(10);
    for second in 8..36 {
        let admitted = match second {
            8 => 20,
            15 => 8,
            ..27 => 10,
            _ => 20,
        };
        let (at, latency) = (f64::from(second), if second < 10 { 0.5 } else { 0.1 });
        run.send(at, HEAVY, admitted, Answered(200), latency).send(
            at,
            HEAVY,
            20 - admitted,
            Rejected,
            0.0,
        );
    }
    let timing = run.score().timing;
    assert_near(timing.p95_recovery, 1.25);
    assert_near(timing.service_recovery, 3.0);
    assert_near(timing.swing.unwrap(), 0.2);
    assert_eq!(
        run.send(35.5, HEAVY, 9, Rejected, 0.0).score().timing.service_recovery,
        f64::INFINITY
    );
}
