//! One worker's requests in flight to one upstream, and the samples that their outcomes make.
//!
//! Long polls, streams and slow endpoints say nothing about a queue, and what gives them away is
//! that later requests overtake them. Those are *held*: they count towards neither the load nor
//! the latency. Endpoints and clients whose requests are usually held are treated so from the start.

use super::Limits;
use super::fair::ESTABLISHED;
use super::lane::Arrival;
use crate::host::Seconds;
use crate::measure::outcome::Outcome;
use crate::measure::samples::{Samples, Spread};
use crate::request::digest::ClientId;
use bytemuck::Zeroable;
use hashbrown::HashMap;

/// However slow the upstream, a client that waited this long was not merely impatient.
const IMPATIENT: Seconds = 0.15;

/// Envoy's id for a request, unique within a worker.
pub type StreamId = u32;

/// An admitted request.
#[derive(Clone, Copy, Debug)]
pub struct Flight {
    start: Seconds,
    load: f64,

    endpoint: u8,
    client: u8,
    established: bool,
    /// Whether it was expected to be prompt, and so counted in the load.
    counted: bool,
}

/// For each of 256 hashes, whether its requests are usually held. Zero is unknown.
struct Habits([i8; 256]);

impl Habits {
    fn get(&self, hash: u8) -> i8 {
        self.0.get(usize::from(hash)).copied().unwrap_or(0)
    }

    /// It takes three held requests to outweigh one prompt one.
    fn learn(&mut self, hash: u8, held: bool) {
        if let Some(score) = self.0.get_mut(usize::from(hash)) {
            *score = if held { (*score + 1).min(6) } else { (*score - 3).clamp(-6, -1) };
        }
    }
}

pub struct Traffic {
    /// The requests that count towards the load.
    counted: HashMap<StreamId, Flight>,
    starts: Seconds,
    pub in_flight: u32,
    pub samples: Samples,
    pub frontier: Seconds,
    endpoints: Habits,
    clients: Habits,
    has_served: bool,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            counted: HashMap::new(),
            starts: 0.0,
            in_flight: 0,
            samples: Samples::zeroed(),
            frontier: 0.0,
            endpoints: Habits([0; 256]),
            clients: Habits([0; 256]),
            has_served: false,
        }
    }
}

impl Traffic {
    pub fn load(&self) -> u32 {
        self.counted.len() as u32
    }

    pub fn ages(&self, now: Seconds) -> Seconds {
        (now * f64::from(self.load()) - self.starts).max(0.0)
    }

    pub fn will_count(&self, client: ClientId, endpoint: u8, limits: &Limits) -> bool {
        let learning = !self.has_served || limits.horizon.is_infinite();
        learning || self.endpoints.get(endpoint) < 0 && self.clients.get(client as u8) <= 0
    }

    pub fn start(
        &mut self,
        arrival: &Arrival,
        elsewhere: f64,
        limits: &Limits,
        now: Seconds,
    ) -> Flight {
        let (stream, client, endpoint) = (arrival.stream, arrival.claim.client, arrival.endpoint);
        let load = elsewhere + f64::from(self.load()) + 1.0;
        let flight = Flight {
            start: now,
            load,

            endpoint,
            client: client as u8,
            established: arrival.claim.attempts >= ESTABLISHED,
            counted: self.will_count(client, endpoint, limits),
        };
        self.in_flight += 1;
        if flight.counted {
            self.counted.insert(stream, flight);
            self.starts += now;
        }
        flight
    }

    /// Stops counting the requests that have been overtaken.
    pub fn set_aside_held(&mut self, horizon: Seconds, now: Seconds) {
        let before = self.frontier.min(now - horizon);
        self.counted.retain(|_, flight| {
            let held = flight.start < before;
            if held {
                self.samples.counts.set_aside += 1.0;
                self.endpoints.learn(flight.endpoint, true);
                self.clients.learn(flight.client, true);
            }
            !held
        });
        self.starts = self.counted.values().map(|flight| flight.start).sum();
    }

    pub fn finish(
        &mut self,
        stream: StreamId,
        flight: &Flight,
        outcome: Outcome,
        limits: &Limits,
        slow_after: Seconds,
        now: Seconds,
    ) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.starts -= self.counted.remove(&stream).map_or(0.0, |flight| flight.start);
        if outcome == Outcome::Unsent {
            return;
        }
        let latency = (now - flight.start).max(0.0);
        // A client that gives up before the upstream could have answered shows nothing of it.
        let waited = latency > (limits.horizon / 3.0).min(IMPATIENT);
        let expired = outcome == Outcome::TimedOut || outcome == Outcome::Abandoned && waited;
        let failed = expired || outcome == Outcome::Failed;
        let samples = &mut self.samples;
        samples.latencies.record(latency);
        samples.counts.outcomes += 1.0;
        samples.counts.failures += f64::from(failed);
        samples.counts.slow += f64::from(latency > slow_after);
        if latency > limits.horizon && (flight.start < self.frontier || !flight.counted) {
            samples.counts.held += 1.0;
            return;
        }
        let spread = Spread {
            clients: if flight.established { 1 << (flight.client % 63) } else { Spread::NEWCOMERS },
            endpoints: 1 << (flight.endpoint % 64),
        };
        samples.seen.add(spread);
        samples.counts.declined += f64::from(outcome == Outcome::Declined);
        if failed {
            samples.failed.record(flight.load, latency);
            samples.failing.add(spread);
            samples.counts.expired += f64::from(expired);
        } else if outcome == Outcome::Served {
            samples.served.record(flight.load, latency);

            self.frontier = self.frontier.max(flight.start);
            self.endpoints.learn(flight.endpoint, false);
            self.clients.learn(flight.client, false);
            self.has_served = true;
        }
    }
}
