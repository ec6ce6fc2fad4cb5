//! What the simulator promises a proxy.

use std::cell::RefCell;
use std::collections::BTreeMap;
use tidegate_sim::model::{Outcome, catalog};
use tidegate_sim::{Arrival, Contender, Decision, Proxy, Run, Stream, Trial};

#[derive(Default)]
struct Seen {
    now: f64,
    first_request: Option<f64>,
    requests: [usize; 2],
    /// By stream, each event and its time.
    streams: BTreeMap<Stream, Vec<(&'static str, f64)>>,
}

/// Holds every request until the next tick, and then gives them all one answer.
struct Spy<'a> {
    seen: &'a RefCell<Seen>,
    answer: Decision,
    period: f64,
    due: f64,
    held: Vec<Stream>,
    resolved: Vec<(Stream, Decision)>,
}

impl Spy<'_> {
    fn note(&self, now: f64, stream: Stream, event: &'static str) {
        let mut seen = self.seen.borrow_mut();
        assert!(now >= seen.now, "time went back");
        seen.now = now;
        seen.first_request.get_or_insert(now);
        seen.streams.entry(stream).or_default().push((event, now));
    }
}

impl Proxy for Spy<'_> {
    fn request_headers(&mut self, now: f64, stream: Stream, arrival: Arrival) -> Decision {
        self.note(now, stream, "request");
        self.seen.borrow_mut().requests[arrival.worker] += 1;
        self.held.push(stream);
        self.due = self.due.min(now + self.period);
        Decision::Hold
    }

    fn request_complete(&mut self, now: f64, stream: Stream) -> Decision {
        self.note(now, stream, "complete");
        Decision::Forward
    }

    fn response_headers(&mut self, now: f64, stream: Stream, _: u16) {
        self.note(now, stream, "headers");
    }

    fn response_end(&mut self, now: f64, stream: Stream, _: u16) {
        self.note(now, stream, "end");
    }

    fn hang_up(&mut self, now: f64, stream: Stream) {
        self.note(now, stream, "hang-up");
    }

    fn resolved(&mut self) -> Vec<(Stream, Decision)> {
        std::mem::take(&mut self.resolved)
    }

    fn next_tick(&self) -> f64 {
        self.due
    }

    fn tick(&mut self, _: f64) {
        self.due = f64::INFINITY;
        self.resolved = self.held.drain(..).map(|stream| (stream, self.answer)).collect();
    }

    fn describe(&self) -> String {
        "spy".into()
    }
}

fn spy_holding(name: &str, period: f64, answer: Decision) -> (Trial, Run, Vec<Seen>) {
    let mut trial = Trial::new(catalog::named(name).unwrap(), 1);
    trial.probe_times = vec![9.0];
    let seen: Vec<RefCell<Seen>> =
        (0..trial.scenario.proxies).map(|_| RefCell::default()).collect();
    let due = f64::INFINITY;
    let spy = |seen| Spy { seen, answer, period, due, held: vec![], resolved: vec![] };
    let mut spies = seen.iter().map(spy);
    let run = trial.run(|_| spies.next().unwrap());
    (trial, run, seen.into_iter().map(RefCell::into_inner).collect())
}

fn spy_on(name: &str) -> (Trial, Run, Vec<Seen>) {
    spy_holding(name, 0.0, Decision::Forward)
}

#[test]
fn load_is_spread_over_proxies_and_workers_and_every_stream_ends_once() {
    let (trial, run, proxies) = spy_on("three-proxies");
    for seen in &proxies {
        assert!(seen.requests.iter().all(|count| count.abs_diff(trial.requests.len() / 6) < 200));
        for (&stream, events) in &seen.streams {
            let expected: &[_] = match run.attempts[stream].outcome {
                Outcome::TimedOut => &["request", "hang-up"],
                _ => &["request", "headers", "end"],
            };
            assert_eq!(events.iter().map(|event| event.0).collect::<Vec<_>>(), expected);
        }
    }
    assert!(run.attempts.iter().any(|attempt| attempt.outcome == Outcome::TimedOut));
    assert_eq!(run.probes[0].description, "spy | spy | spy");
}

#[test]
fn a_late_proxy_meets_a_standing_queue() {
    let (_, run, proxies) = spy_on("cold-start");
    assert!(run.probes[0].pools[0].1 > 100);
    assert!(proxies[0].first_request.unwrap() >= 9.0);
}

#[test]
fn a_held_request_is_refused_later_unless_its_client_has_gone() {
    let (_, run, _) = spy_holding("steady", 1.6, Decision::Refuse);
    assert!(run.probes[0].held > 100 && run.probes[0].pools == [(0, 0)]);
    for outcome in [Outcome::Rejected, Outcome::TimedOut] {
        let ended = run.attempts.iter().filter(|attempt| attempt.outcome == outcome);
        let longest = ended.map(|attempt| attempt.ended - attempt.sent).fold(0.0, f64::max);
        assert!((0.99..1.001).contains(&longest), "{outcome:?}: {longest}");
    }
}

#[test]
fn uploads_and_streams_take_their_time_in_order() {
    for name in ["uploads", "grpc-streams"] {
        let (trial, _, proxies) = spy_on(name);
        let with_body = proxies[0].streams.iter().filter(|(_, events)| events.len() == 4);
        assert!(with_body.clone().count() > 300);
        for (&stream, events) in with_body {
            let request = &trial.requests[stream];
            let times = [request.upload, request.job.time, request.job.trailing()];
            for (pair, expected) in events.windows(2).zip(times) {
                assert!(
                    (0.0..0.05).contains(&(pair[1].1 - pair[0].1 - expected + 1e-9)),
                    "{events:?}"
                );
            }
        }
    }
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
