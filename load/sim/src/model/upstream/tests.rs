use super::*;
use crate::model::{Body, Order, Phase, RateLimit};

const ONE: Phase = Phase::healthy(1);
const SECOND: Job = Job { pool: Some(0), time: 1.0, fails: false, body: Body::Whole };

/// When each job reaches `stage` and with what status, when all are sent at time zero.
fn reach(stage: Stage, pools: &[Pool], jobs: &[Job]) -> Vec<(f64, u16)> {
    let mut upstream = Upstream::new(pools, 1);
    for (token, &job) in jobs.iter().enumerate() {
        upstream.arrive(0.0, token, job);
    }
    let mut replies = Vec::new();
    while let Some(now) = upstream.next_event() {
        replies.extend(upstream.poll(now).filter(|reply| reply.stage == stage));
    }
    replies.sort_by_key(|reply| reply.token);
    replies.iter().map(|reply| (reply.at, reply.status)).collect()
}

fn ends(pool: Pool, jobs: &[Job]) -> Vec<f64> {
    reach(Stage::End, &[pool], jobs).iter().map(|answer| answer.0).collect()
}

#[test]
fn a_job_waits_only_for_its_own_pool() {
    let pools = [Pool::steady(Phase { delay: 10.0, ..ONE }), Pool::of(1)];
    let jobs = [
        Job { time: 3.0, ..SECOND },
        SECOND,
        Job { pool: Some(1), ..SECOND },
        Job { pool: None, time: 0.5, fails: true, ..SECOND },
    ];
    assert_eq!(
        reach(Stage::End, &pools, &jobs),
        [(13.0, 200), (14.0, 200), (1.0, 200), (0.5, 500)]
    );
}

#[test]
fn a_generated_body_keeps_its_worker_and_a_trailing_one_does_not() {
    let jobs =
        [Body::Trailing(5.0), Body::Generated, Body::Whole].map(|body| Job { body, ..SECOND });
    assert_eq!(reach(Stage::Headers, &[Pool::of(1)], &jobs), [(1.0, 200), (1.02, 200), (3.0, 200)]);
    assert_eq!(ends(Pool::of(1), &jobs), [6.0, 2.0, 3.0]);
}

#[test]
fn a_shared_cpu_slows_every_job_and_a_random_queue_reorders_them() {
    let jobs = [SECOND, SECOND, SECOND, Job { time: 3.0, ..SECOND }];
    assert_eq!(ends(Pool { order: Order::SharedCpu, ..Pool::of(2) }, &jobs), [2.0, 2.0, 2.0, 4.0]);
    let mut times = ends(Pool { order: Order::Random, ..Pool::of(1) }, &[SECOND; 9]);
    assert!(!times.is_sorted());
    times.sort_by(f64::total_cmp);
    assert_eq!(times, ends(Pool::of(1), &[SECOND; 9]));
}

#[test]
fn a_change_of_capacity_applies_to_requests_already_queued() {
    let during = |phase| ends(Pool::pulse(ONE, phase, &(1.0..5.0)), &[SECOND; 4]);
    assert_eq!(during(Phase { slowdown: 2.0, ..ONE }), [1.0, 3.0, 5.0, 6.0]);
    assert_eq!(during(Phase::healthy(0)), [1.0, 6.0, 7.0, 8.0]);
    assert_eq!(during(Phase::healthy(3)), [1.0, 2.0, 2.0, 2.0]);
}

#[test]
fn pauses_and_thrashing_slow_the_work() {
    let pauses = vec![0.5..1.0, 1.25..2.0];
    assert_eq!(ends(Pool { pauses, ..Pool::of(1) }, &[SECOND; 2]), [2.25, 3.25]);
    let thrashing = Pool::steady(Phase { thrash: 0.5, ..ONE });
    assert_eq!(ends(thrashing, &[SECOND; 4]), [1.0, 3.0, 4.5, 5.5]);
}

#[test]
fn a_full_queue_or_an_empty_bucket_answers_503_at_once() {
    let rate_limit = Some(RateLimit { rate: 1.0, burst: 2.0 });
    for phase in [Phase { queue_bound: Some(1), ..ONE }, Phase { rate_limit, ..ONE }] {
        assert_eq!(
            reach(Stage::End, &[Pool::steady(phase)], &[SECOND; 3]),
            [(1.0, 200), (2.0, 200), (0.0, 503)]
        );
    }
}

#[test]
fn throughput_is_the_stated_capacity_however_late_it_is_polled() {
    let mut upstream = Upstream::new(&[Pool::of(12)], 1);
    (0..10_000).for_each(|token| upstream.arrive(0.0, token, Job::usual(token as u64)));
    let replies = std::iter::from_fn(|| upstream.poll(10.0));
    let answered = replies.filter(|reply| reply.stage == Stage::End).count();
    assert!((5920..6080).contains(&answered), "{answered}");
}
