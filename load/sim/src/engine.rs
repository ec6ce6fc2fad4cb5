//! The event loop: clients, proxies and the upstream on one simulated clock.

use crate::model::{Attempt, Outcome, Reply, Request, Stage, Upstream};
use crate::{Arrival, Decision, Proxy, Stream, Trial};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

/// The mean round trip between proxy and upstream. It is all spent on the way back, which
/// looks the same to a proxy.
const ROUND_TRIP: f64 = 0.0005;

pub struct Run {
    /// By stream.
    pub attempts: Vec<Attempt>,
    /// One for each of [`Trial::probe_times`].
    pub probes: Vec<Probe>,
}

/// What clients cannot see, at one instant.
pub struct Probe {
    /// For each pool, the requests on a worker and those beyond that.
    pub pools: Vec<(usize, usize)>,
    /// Requests waiting in the proxies.
    pub held: usize,
    pub description: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    BodySent(Stream),
    Headers(Stream, u16),
    End(Stream, u16),
    GiveUp(Stream),
    Retry { request: usize },
    Probe,
}

struct Flight {
    /// None if it went round the proxies.
    proxy: Option<usize>,
    /// The proxy has yet to see the end of the request's body.
    body_due: bool,
    held: bool,
    over: bool,
    round_trip: f64,
}

struct Engine<'a, P> {
    trial: &'a Trial,
    proxies: Vec<P>,
    /// When each proxy next ticks.
    ticks: Vec<f64>,
    resolved: VecDeque<(Stream, Decision)>,
    upstream: Upstream,
    rng: SmallRng,
    now: f64,
    /// Times are held as bits, which sort like the non-negative floats they stand for.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    /// By stream.
    flights: Vec<Flight>,
    /// By request.
    tries: Vec<u32>,
    /// Requests that have not had their last attempt end.
    open: usize,
    run: Run,
}

/// With fewer `proxies` than the scenario has, each stands in for several.
pub(crate) fn simulate<P: Proxy>(trial: &Trial, proxies: Vec<P>) -> Run {
    let count = trial.requests.len();
    let mut engine = Engine {
        trial,
        ticks: proxies.iter().map(P::next_tick).collect(),
        proxies,
        resolved: VecDeque::new(),
        upstream: Upstream::new(&trial.scenario.pools, trial.seed),
        rng: SmallRng::seed_from_u64(trial.seed.rotate_left(16) ^ 1),
        now: 0.0,
        events: BinaryHeap::new(),
        flights: Vec::with_capacity(count),
        tries: vec![0; count],
        open: count,
        run: Run { attempts: Vec::with_capacity(count), probes: Vec::new() },
    };
    for &at in &trial.probe_times {
        engine.plan(at, Event::Probe);
    }
    engine.run_to_end();
    engine.run
}

impl<'a, P: Proxy> Engine<'a, P> {
    fn run_to_end(&mut self) {
        let trial = self.trial;
        let mut next = 0;
        while self.open > 0 || self.run.probes.len() < trial.probe_times.len() {
            let arrival = trial.requests.get(next).map_or(f64::INFINITY, |request| request.at);
            let event = self.events.peek().map_or(f64::INFINITY, |event| f64::from_bits(event.0.0));
            let reply = self.upstream.next_event().unwrap_or(f64::INFINITY);
            let due = self.ticks.iter().copied().fold(arrival.min(event).min(reply), f64::min);
            self.now = self.now.max(due);
            if let Some(proxy) = self.ticks.iter().position(|&tick| tick == due) {
                self.tell(Some(proxy), P::tick);
            } else if due == reply {
                if let Some(reply) = self.upstream.poll(due) {
                    self.reply(reply);
                }
            } else if due == arrival {
                self.send(next);
                next += 1;
            } else if let Some(Reverse((_, event))) = self.events.pop() {
                self.handle(event);
            }
            while let Some((stream, decision)) = self.resolved.pop_front() {
                if self.flights[stream].held {
                    self.obey(stream, decision);
                }
            }
        }
    }

    fn plan(&mut self, at: f64, event: Event) {
        self.events.push(Reverse((at.to_bits(), event)));
    }

    /// Any call into a proxy may end a wait or move a tick.
    fn tell<R>(&mut self, proxy: Option<usize>, call: impl FnOnce(&mut P, f64) -> R) -> Option<R> {
        let (index, proxy) = (proxy?, &mut self.proxies[proxy?]);
        let result = call(proxy, self.now);
        self.resolved.extend(proxy.resolved());
        self.ticks[index] = proxy.next_tick();
        Some(result)
    }

    /// Does nothing once the stream is over.
    fn tell_of<R>(&mut self, stream: Stream, call: impl FnOnce(&mut P, f64) -> R) -> Option<R> {
        let flight = &self.flights[stream];
        self.tell(flight.proxy.filter(|_| !flight.over), call)
    }

    fn request(&self, stream: Stream) -> &'a Request {
        &self.trial.requests[self.run.attempts[stream].request]
    }

    fn reply(&mut self, Reply { token: stream, stage, status, .. }: Reply) {
        let Flight { proxy, round_trip, .. } = self.flights[stream];
        match stage {
            Stage::WorkDone => _ = self.tell(proxy, |proxy, now| proxy.work_done(now, stream)),
            Stage::Headers => self.plan(self.now + round_trip, Event::Headers(stream, status)),
            Stage::End => self.plan(self.now + round_trip, Event::End(stream, status)),
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::BodySent(stream) => {
                self.flights[stream].body_due = false;
                let decision = self.tell_of(stream, |it, now| it.request_complete(now, stream));
                self.obey(stream, decision.unwrap_or(Decision::Forward));
            }
            Event::Headers(stream, status) => {
                self.tell_of(stream, |proxy, now| proxy.response_headers(now, stream, status));
            }
            Event::End(stream, status) => {
                self.tell_of(stream, |proxy, now| proxy.response_end(now, stream, status));
                self.end(stream, Outcome::Answered(status));
            }
            Event::GiveUp(stream) => {
                self.tell_of(stream, |proxy, now| proxy.hang_up(now, stream));
                self.end(stream, Outcome::TimedOut);
            }
            Event::Retry { request } => self.send(request),
            Event::Probe => self.run.probes.push(Probe {
                pools: self.upstream.loads(),
                held: self.flights.iter().filter(|flight| flight.held).count(),
                description: self.proxies.iter().map(P::describe).collect::<Vec<_>>().join(" | "),
            }),
        }
    }

    fn send(&mut self, index: usize) {
        let (scenario, request) = (&self.trial.scenario, &self.trial.requests[index]);
        let (call, now, stream) = (scenario.call(request), self.now, self.flights.len());
        self.tries[index] += 1;
        let outcome = Outcome::Rejected;
        self.run.attempts.push(Attempt { request: index, sent: now, ended: now, outcome });
        self.flights.push(Flight {
            proxy: request.proxy.map(|proxy| proxy % self.proxies.len()),
            body_due: call.has_body(),
            held: false,
            over: false,
            round_trip: ROUND_TRIP * self.rng.random_range(0.5..1.5),
        });
        let worker = self.rng.random_range(0..scenario.workers_per_proxy);
        let arrival = Arrival { worker, request, call, body_follows: call.has_body() };
        let decision = self.tell_of(stream, |it, now| it.request_headers(now, stream, arrival));
        self.obey(stream, decision.unwrap_or(Decision::Forward));
        if !self.flights[stream].over {
            self.plan(now + request.patience, Event::GiveUp(stream));
        }
    }

    fn obey(&mut self, stream: Stream, decision: Decision) {
        let request = self.request(stream);
        let flight = &mut self.flights[stream];
        if flight.over {
            return;
        }
        flight.held = decision == Decision::Hold;
        match decision {
            Decision::Hold => {}
            Decision::Refuse => self.end(stream, Outcome::Rejected),
            // Envoy buffers a body while its headers are held, so the client goes on sending.
            Decision::Forward if flight.body_due => {
                let sent = self.run.attempts[stream].sent + request.upload;
                self.plan(sent.max(self.now), Event::BodySent(stream));
            }
            Decision::Forward => self.upstream.arrive(self.now, stream, request.job),
        }
    }

    /// The first outcome stands.
    fn end(&mut self, stream: Stream, outcome: Outcome) {
        let group = &self.trial.scenario.groups[self.request(stream).group];
        let (flight, attempt) = (&mut self.flights[stream], &mut self.run.attempts[stream]);
        if flight.over {
            return;
        }
        (flight.over, flight.held) = (true, false);
        (attempt.ended, attempt.outcome) = (self.now, outcome);
        let request = attempt.request;
        match group.retry_after(self.tries[request], outcome) {
            Some(gap) => self.plan(self.now + gap, Event::Retry { request }),
            None => self.open -= 1,
        }
    }
}
