//! The event loop: clients, a gate and the upstream on one simulated clock.

use crate::{End, Trial};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use tidegate_model::{Attempt, Outcome, Request, Upstream};

/// The mean round trip between proxy and upstream. It is all spent on the way back, which
/// looks the same to a proxy and keeps the queue that the reference sees exact.
const ROUND_TRIP: f64 = 0.0005;

/// Whatever stands between clients and upstream: a fleet of proxies, or the reference.
pub(crate) trait Gate {
    type Ticket;

    fn admit(&mut self, now: f64, request: &Request, upstream: &Upstream) -> Option<Self::Ticket>;

    fn finish(&mut self, _now: f64, _ticket: Self::Ticket, _end: End) {}

    /// When each of its timers first fires.
    fn timers(&self) -> Vec<f64> {
        Vec::new()
    }

    /// Fires a timer, and says when it fires next.
    fn tick(&mut self, _now: f64, _timer: usize) -> Option<f64> {
        None
    }

    fn probe(&self) -> Probe {
        Probe::default()
    }
}

pub struct Run {
    pub attempts: Vec<Attempt>,
    /// One for each of [`Trial::probe_times`].
    pub probes: Vec<Probe>,
}

/// What clients cannot see, at one instant.
#[derive(Default)]
pub struct Probe {
    pub queue: usize,
    /// Summed over the proxies.
    pub ceiling: Option<f64>,
    pub description: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Reply { attempt: usize, status: u16 },
    Timeout { attempt: usize },
    Retry { request: usize },
    Tick { timer: usize },
    Probe,
}

/// An admitted attempt that has not ended. It has no ticket if it went round the gate.
struct Flight<T>(Option<T>);

struct Engine<'a, G: Gate> {
    trial: &'a Trial,
    gate: G,
    upstream: Upstream,
    rng: SmallRng,
    /// Times are held as bits, which sort like the non-negative floats they stand for.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    /// By attempt.
    flights: Vec<Option<Flight<G::Ticket>>>,
    /// By request.
    tries: Vec<u32>,
    /// Requests that have not had their last attempt end.
    open: usize,
    run: Run,
}

pub(crate) fn simulate(trial: &Trial, gate: impl Gate) -> Run {
    let count = trial.requests.len();
    let mut engine = Engine {
        trial,
        gate,
        upstream: Upstream::new(trial.scenario.service.clone(), trial.seed),
        rng: SmallRng::seed_from_u64(trial.seed.rotate_left(16) ^ 1),
        events: BinaryHeap::new(),
        flights: Vec::with_capacity(count),
        tries: vec![0; count],
        open: count,
        run: Run { attempts: Vec::with_capacity(count), probes: Vec::new() },
    };
    for (timer, at) in engine.gate.timers().into_iter().enumerate() {
        engine.plan(at, Event::Tick { timer });
    }
    for &at in &trial.probe_times {
        engine.plan(at, Event::Probe);
    }
    engine.run_to_end();
    engine.run
}

impl<G: Gate> Engine<'_, G> {
    fn run_to_end(&mut self) {
        let trial = self.trial;
        let mut next = 0;
        while self.open > 0 || self.run.probes.len() < trial.probe_times.len() {
            let arrival = trial.requests.get(next).map_or(f64::INFINITY, |request| request.at);
            let event = self.events.peek().map_or(f64::INFINITY, |event| f64::from_bits(event.0.0));
            let now = arrival.min(event).min(self.upstream.next_event().unwrap_or(f64::INFINITY));
            if let Some(reply) = self.upstream.poll(now) {
                let at = now + ROUND_TRIP * self.rng.random_range(0.5..1.5);
                self.plan(at, Event::Reply { attempt: reply.token, status: reply.status });
            } else if now == arrival {
                self.send(now, next);
                next += 1;
            } else if now == event
                && let Some(Reverse((_, event))) = self.events.pop()
            {
                self.handle(now, event);
            }
        }
    }

    fn plan(&mut self, at: f64, event: Event) {
        self.events.push(Reverse((at.to_bits(), event)));
    }

    fn handle(&mut self, now: f64, event: Event) {
        match event {
            Event::Reply { attempt, status } => self.land(now, attempt, End::Status(status)),
            Event::Timeout { attempt } => self.land(now, attempt, End::Abandoned),
            Event::Retry { request } => self.send(now, request),
            Event::Tick { timer } => {
                if let Some(at) = self.gate.tick(now, timer) {
                    self.plan(at, event);
                }
            }
            Event::Probe => {
                self.run.probes.push(Probe { queue: self.upstream.queue(), ..self.gate.probe() })
            }
        }
    }

    fn send(&mut self, now: f64, index: usize) {
        let request = &self.trial.requests[index];
        let attempt = self.run.attempts.len();
        self.tries[index] += 1;
        self.run.attempts.push(Attempt {
            request: index,
            sent: now,
            ended: now,
            outcome: Outcome::Rejected,
        });
        let flight = match request.proxy {
            None => Some(Flight(None)),
            Some(_) => {
                self.gate.admit(now, request, &self.upstream).map(|ticket| Flight(Some(ticket)))
            }
        };
        if flight.is_some() {
            self.upstream.arrive(now, attempt, request.call.kind);
            let timeout = self.trial.scenario.groups[request.group].timeout;
            self.plan(now + timeout, Event::Timeout { attempt });
        } else {
            self.retry_or_close(attempt);
        }
        self.flights.push(flight);
    }

    /// Ends an admitted attempt on its reply or its timeout, whichever comes first.
    fn land(&mut self, now: f64, attempt: usize, end: End) {
        let Some(Flight(ticket)) = self.flights[attempt].take() else {
            return;
        };
        if let Some(ticket) = ticket {
            self.gate.finish(now, ticket, end);
        }
        self.run.attempts[attempt].ended = now;
        self.run.attempts[attempt].outcome = match end {
            End::Status(status) => Outcome::Answered(status),
            End::Abandoned => Outcome::TimedOut,
        };
        self.retry_or_close(attempt);
    }

    fn retry_or_close(&mut self, attempt: usize) {
        let Attempt { request, ended, outcome, .. } = self.run.attempts[attempt];
        let group = &self.trial.scenario.groups[self.trial.requests[request].group];
        match group.retry_after(self.tries[request], outcome) {
            Some(gap) => self.plan(ended + gap, Event::Retry { request }),
            None => self.open -= 1,
        }
    }
}
