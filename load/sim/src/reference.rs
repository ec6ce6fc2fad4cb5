//! The reference: a limiter that is told each pool's size and users, but no costs.
//!
//! The oracle serves fractions of requests and never queues, so no limiter matches it when
//! requests are few, slow or clumped. This one decides a request at a time, so its loss shows
//! about how much of a loss cannot be helped. It is a yardstick, not a bound.
//!
//! It keeps as many requests in a pool as the pool has workers, and holds the rest for as long as
//! they could still be in time. A free place goes to the client with the least recent time in
//! flight. It knows who really sent a request, and when an abandoned one stops working.

use crate::model::{Call, Scenario};
use crate::{Arrival, Decision, Proxy, Stream};
use std::collections::{HashMap, VecDeque};

/// Time in flight fades over this part of a scoring window.
const MEMORY: f64 = 0.5;
/// A request may wait for this part of the delay that the score allows.
const PATIENCE: f64 = 0.95;
/// Where the deadline is fixed, room is left for all but 0.1% of service times.
const Z_999: f64 = 3.1;

pub struct Reference<'a> {
    scenario: &'a Scenario,
    pools: Vec<Gate>,
    /// The pool and client of each request whose body is still being sent.
    uploading: HashMap<Stream, (usize, usize)>,
    /// The same for each request in a pool.
    working: HashMap<Stream, (usize, usize)>,
    resolved: Vec<(Stream, Decision)>,
}

#[derive(Clone)]
struct Gate {
    in_flight: usize,
    waiting: VecDeque<Waiter>,
    /// By client.
    usage: Vec<Usage>,
}

#[derive(Clone, Copy)]
struct Waiter {
    stream: Stream,
    client: usize,
    until: f64,
}

/// A moving average of one client's requests in flight.
#[derive(Clone, Copy, Default)]
struct Usage {
    in_flight: f64,
    average: f64,
    since: f64,
}

impl Usage {
    fn at(&self, now: f64, memory: f64) -> f64 {
        self.in_flight + (self.average - self.in_flight) * ((self.since - now) / memory).exp()
    }

    fn change(&mut self, now: f64, memory: f64, by: f64) {
        *self = Self { in_flight: self.in_flight + by, average: self.at(now, memory), since: now };
    }
}

impl<'a> Reference<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let clients = scenario.groups.iter().map(|group| group.clients).sum();
        let usage = vec![Usage::default(); clients];
        let gate = Gate { in_flight: 0, waiting: VecDeque::new(), usage };
        Self {
            scenario,
            pools: vec![gate; scenario.pools.len()],
            uploading: HashMap::new(),
            working: HashMap::new(),
            resolved: Vec::new(),
        }
    }

    fn memory(&self) -> f64 {
        MEMORY * self.scenario.scoring.window
    }

    /// The pool's workers, or as many as its rate limit keeps busy.
    fn size(&self, now: f64, pool: usize) -> usize {
        let phase = self.scenario.pools[pool].at(now);
        (phase.capacity(Call::USUAL_TIME.mean) * phase.slowdown).round() as usize
    }

    fn longest_wait(&self, now: f64, pool: usize) -> f64 {
        let (scoring, phase) = (self.scenario.scoring, self.scenario.pools[pool].at(now));
        let own = Call::USUAL_TIME.at(Z_999) * phase.slowdown + phase.delay;
        PATIENCE * (scoring.in_time - if scoring.mixed { 0.0 } else { own }).max(0.0)
    }

    fn enqueue(&mut self, now: f64, stream: Stream, (pool, client): (usize, usize)) -> Decision {
        let until = now + self.longest_wait(now, pool);
        self.pools[pool].waiting.push_back(Waiter { stream, client, until });
        self.fill(now, pool);
        Decision::Hold
    }

    fn fill(&mut self, now: f64, pool: usize) {
        let (size, memory) = (self.size(now, pool), self.memory());
        let gate = &mut self.pools[pool];
        while gate.in_flight < size {
            let used = gate.waiting.iter().map(|waiter| gate.usage[waiter.client].at(now, memory));
            let least = used.enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
            let Some(waiter) = least.and_then(|(place, _)| gate.waiting.remove(place)) else {
                return;
            };
            gate.in_flight += 1;
            gate.usage[waiter.client].change(now, memory, 1.0);
            self.working.insert(waiter.stream, (pool, waiter.client));
            self.resolved.push((waiter.stream, Decision::Forward));
        }
    }
}

impl Proxy for Reference<'_> {
    fn request_headers(&mut self, now: f64, stream: Stream, arrival: Arrival) -> Decision {
        let Some(pool) = arrival.call.pool else {
            return Decision::Forward;
        };
        if arrival.body_follows {
            self.uploading.insert(stream, (pool, arrival.request.client));
            return Decision::Forward;
        }
        self.enqueue(now, stream, (pool, arrival.request.client))
    }

    fn request_complete(&mut self, now: f64, stream: Stream) -> Decision {
        let user = self.uploading.remove(&stream);
        user.map_or(Decision::Forward, |user| self.enqueue(now, stream, user))
    }

    fn response_end(&mut self, _now: f64, _stream: Stream, _status: u16) {}

    fn hang_up(&mut self, _now: f64, stream: Stream) {
        for gate in &mut self.pools {
            gate.waiting.retain(|waiter| waiter.stream != stream);
        }
    }

    fn work_done(&mut self, now: f64, stream: Stream) {
        if let Some((pool, client)) = self.working.remove(&stream) {
            let memory = self.memory();
            self.pools[pool].in_flight -= 1;
            self.pools[pool].usage[client].change(now, memory, -1.0);
            self.fill(now, pool);
        }
    }

    fn resolved(&mut self) -> Vec<(Stream, Decision)> {
        std::mem::take(&mut self.resolved)
    }

    fn next_tick(&self) -> f64 {
        let oldest = self.pools.iter().filter_map(|gate| gate.waiting.front());
        oldest.map(|waiter| waiter.until).fold(f64::INFINITY, f64::min)
    }

    fn tick(&mut self, now: f64) {
        for gate in &mut self.pools {
            while let Some(waiter) = gate.waiting.pop_front_if(|waiter| waiter.until <= now) {
                self.resolved.push((waiter.stream, Decision::Refuse));
            }
        }
    }

    fn describe(&self) -> String {
        format!("{} in flight", self.working.len())
    }
}
