//! What the simulator promises a proxy.

use std::cell::RefCell;
use tidegate_model::{Outcome, catalog};
use tidegate_sim::{Contender, End, Proxy, Run, Trial};

#[derive(Default)]
struct Seen {
    now: f64,
    first_request: Option<f64>,
    in_flight: usize,
    abandoned: usize,
    requests: [usize; 2],
    ticks: [Vec<f64>; 2],
}

/// Admits everything.
struct Spy<'a>(&'a RefCell<Seen>);

impl Spy<'_> {
    fn at(&self, now: f64) -> std::cell::RefMut<'_, Seen> {
        let mut seen = self.0.borrow_mut();
        assert!(now >= seen.now, "time went back");
        seen.now = now;
        seen
    }
}

impl Proxy for Spy<'_> {
    type Ticket = (usize, f64);

    fn request(&mut self, now: f64, worker: usize, _: u64, _: &str) -> Option<Self::Ticket> {
        let mut seen = self.at(now);
        seen.first_request.get_or_insert(now);
        seen.requests[worker] += 1;
        seen.in_flight += 1;
        Some((worker, now))
    }

    fn finish(&mut self, now: f64, worker: usize, (issuer, sent): Self::Ticket, end: End) {
        assert_eq!(worker, issuer);
        assert_eq!(end == End::Abandoned, now == sent + 1.0);
        let mut seen = self.at(now);
        seen.in_flight -= 1;
        seen.abandoned += usize::from(end == End::Abandoned);
    }

    fn tick_period(&self) -> Option<f64> {
        Some(0.5)
    }

    fn tick(&mut self, now: f64, worker: usize) {
        self.at(now).ticks[worker].push(now);
    }

    fn ceiling(&self) -> Option<f64> {
        Some(100.0)
    }

    fn describe(&self) -> String {
        "spy".into()
    }
}

fn spy_on(name: &str) -> (Trial, Run, Vec<Seen>) {
    let mut trial = Trial::new(catalog::named(name).unwrap(), 1);
    trial.probe_times = vec![9.0];
    let seen: Vec<RefCell<Seen>> =
        (0..trial.scenario.proxies).map(|_| RefCell::default()).collect();
    let mut spies = seen.iter().map(Spy);
    let run = trial.run(|_| spies.next().unwrap());
    (trial, run, seen.into_iter().map(RefCell::into_inner).collect())
}

#[test]
fn load_is_spread_over_proxies_and_workers_and_every_ticket_comes_back() {
    let (trial, run, proxies) = spy_on("three-proxies");
    for seen in &proxies {
        assert_eq!(seen.in_flight, 0);
        assert!(seen.requests.iter().all(|count| count.abs_diff(trial.requests.len() / 6) < 200));
    }
    let timed_out =
        run.attempts.iter().filter(|attempt| attempt.outcome == Outcome::TimedOut).count();
    assert!(timed_out > 0);
    assert_eq!(proxies.iter().map(|seen| seen.abandoned).sum::<usize>(), timed_out);
    assert_eq!(run.probes[0].ceiling, Some(300.0));
    assert_eq!(run.probes[0].description, "spy | spy | spy");
}

#[test]
fn a_late_proxy_meets_a_standing_queue_and_its_workers_tick_in_turn() {
    let (_, run, proxies) = spy_on("cold-start");
    assert!(run.probes[0].queue > 100);
    assert!(proxies[0].first_request.unwrap() >= 9.0);
    assert_eq!(proxies[0].ticks[0][..2], [9.25, 9.75]);
    assert_eq!(proxies[0].ticks[1][..2], [9.5, 10.0]);
}

#[test]
fn failures_are_retried_as_often_as_the_scenario_says() {
    let (trial, run, _) = spy_on("retry-storm");
    let tries = |request| run.attempts.iter().filter(|attempt| attempt.request == request).count();
    assert_eq!((tries(0), tries(trial.requests.len() - 1)), (1, 4));
}

#[test]
fn a_seed_decides_the_whole_run() {
    let p95 = |seed| {
        let trial = Trial::new(catalog::named("slowdown").unwrap(), seed);
        trial.score(&Contender::Breaker.run(&trial)).p95
    };
    assert_eq!(p95(1), p95(1));
    assert_ne!(p95(1), p95(2));
}
