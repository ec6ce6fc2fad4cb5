//! One worker's requests in flight to one upstream, and the samples that they make.
//!
//! Only the upstream's time counts: the clock starts when the request is complete, and stops at the
//! response's headers unless the response is a stream.

use super::endpoints::EndpointId;
use super::outcome::Outcome;
use super::samples::{Census, Ending, Sample, Samples, Span};
use crate::units::{Seconds, Tokens, requests, seconds};
use bytemuck::{Pod, Zeroable};

/// With a fixed hash, so that a simulation repeats exactly. No client chooses its keys.
pub type Map<K, V> = hashbrown::HashMap<K, V, foldhash::fast::FixedState>;

/// Envoy's id for a request, unique within a worker.
pub type StreamId = u32;

/// How many bounds one upstream can have: one for each congested resource behind it.
pub const MAX_BOUNDS: usize = 4;

/// A client that gives up sooner than this after an answer was due is merely impatient.
const IMPATIENT: Seconds = seconds(0.15);
/// A request stops counting once it has taken this many times its endpoint's long time, and at
/// least this long. It is then a long poll or it hangs, and must not keep others out for ever.
const OVERDUE: (f64, Seconds) = (8.0, seconds(1.0));
const MAX_ORPHANS: usize = 4096;
/// Beyond this many entries in a census, ages are no longer told apart.
const MAX_CENSUS: usize = 192;

/// What the controller has learned of an endpoint.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Profile {
    /// The mean time of a request, a time that few pass, and what the upstream's queue adds to either.
    pub usual: Seconds,
    pub long: Seconds,
    pub queue: Seconds,
    pub endpoint: EndpointId,
    /// One more than the index of the bound that covers it; zero if none does.
    pub bound: u16,
    /// Not zero if a request keeps its place until its streamed response ends.
    pub streams_count: u16,
}

impl Profile {
    fn overdue(&self) -> Seconds {
        ((self.long + self.queue) * OVERDUE.0).max(OVERDUE.1)
    }

    pub fn bound(&self) -> Option<usize> {
        usize::from(self.bound).checked_sub(1).filter(|index| *index < MAX_BOUNDS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Uploading,
    Waiting,
    /// The headers have come, and whether they make a sample is not yet known.
    Answered(Seconds),
    Streaming(Seconds),
    /// It ended early. The upstream may not have noticed, so it counts until this time.
    Orphaned(Seconds),
}

/// An admitted request.
#[derive(Clone, Copy, Debug)]
pub struct Flight {
    pub profile: Profile,
    /// See [`Sample`].
    pub client: u32,
    pub cost: Tokens,
    pub start: Seconds,
    /// For how long it held a place while its body was being sent.
    uploading: Seconds,
    stage: Stage,
    /// Whether its outcome is known, and has been counted.
    judged: bool,
    /// The bound under which it holds a place.
    place: Option<usize>,
}

impl Flight {
    pub fn new(profile: Profile, uploading: bool, now: Seconds) -> Self {
        Self {
            profile,
            client: 0,
            cost: Tokens::ZERO,
            start: now,
            uploading: Seconds::ZERO,
            stage: if uploading { Stage::Uploading } else { Stage::Waiting },
            judged: false,
            place: None,
        }
    }

    /// Whether the upstream is taken to be working on it.
    fn is_working(&self, now: Seconds) -> bool {
        let (age, long) = (now - self.start, self.profile.long);
        let current = age < self.profile.overdue();
        match self.stage {
            // Work can begin before the body ends, so never ending it must hide none.
            Stage::Uploading => age <= long,
            Stage::Waiting => current,
            Stage::Answered(_) | Stage::Streaming(_) => current && self.profile.streams_count != 0,
            Stage::Orphaned(until) => now < until,
        }
    }

    /// The time for which it has kept the upstream busy.
    pub fn work(&self, now: Seconds) -> Seconds {
        match self.stage {
            Stage::Uploading => Seconds::ZERO,
            Stage::Orphaned(until) => until - self.start,
            _ => now - self.start,
        }
    }

    /// The span that it is in, as far as `now`.
    fn sample(&self, ending: Ending, now: Seconds) -> Sample {
        let (span, start, end, before) = match self.stage {
            Stage::Streaming(answered) => (Span::Stream, answered, now, Seconds::ZERO),
            Stage::Answered(answered) => (Span::Answer, self.start, answered, self.uploading),
            _ => (Span::Answer, self.start, now, self.uploading),
        };
        let mut sample = Sample::new(span, ending);
        (sample.start, sample.latency) = (start, (end - start).max(Seconds::ZERO));
        sample.held = before
            + sample.latency.min(if span == Span::Answer {
                self.profile.overdue()
            } else {
                Seconds::INFINITY
            });
        (sample.endpoint, sample.client) = (self.profile.endpoint, self.client);
        sample
    }
}

pub struct Flights {
    open: Map<StreamId, Flight>,
    orphans: Vec<Flight>,
    /// The places held under each bound.
    pub places: [u32; MAX_BOUNDS],
    pub seen: Samples,
    slow_after: Seconds,
}

/// Takes or gives up the flight's place, as it now stands.
fn seat(places: &mut [u32; MAX_BOUNDS], flight: &mut Flight, now: Seconds) {
    let place = flight.profile.bound().filter(|_| flight.is_working(now));
    if let Some(count) = flight.place.and_then(|index| places.get_mut(index)) {
        *count = count.saturating_sub(1);
    }
    if let Some(count) = place.and_then(|index| places.get_mut(index)) {
        *count += 1;
    }
    flight.place = place;
}

fn ending(outcome: Outcome) -> Option<Ending> {
    Some(match outcome {
        Outcome::Served => Ending::Served,
        Outcome::Declined => Ending::Declined,
        Outcome::Failed => Ending::Failed,
        Outcome::TimedOut => Ending::TimedOut,
        Outcome::Abandoned => Ending::Abandoned,
        Outcome::Unsent => return None,
    })
}

impl Flights {
    pub fn new(slow_after: Seconds) -> Self {
        let (open, orphans) = Default::default();
        Self { open, orphans, places: [0; MAX_BOUNDS], seen: Samples::default(), slow_after }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.orphans.is_empty()
    }

    /// The flight, while it holds a place under a bound.
    pub fn seated(&self, stream: StreamId) -> Option<&Flight> {
        self.open.get(&stream).filter(|flight| flight.place.is_some())
    }

    pub fn start(&mut self, stream: StreamId, mut flight: Flight) {
        let now = flight.start;
        seat(&mut self.places, &mut flight, now);
        self.seen.totals.counts.admitted += flight.cost;
        self.open.insert(stream, flight);
    }

    /// The request's body has ended.
    pub fn uploaded(&mut self, stream: StreamId, now: Seconds) {
        if let Some(flight) = self.open.get_mut(&stream).filter(|it| it.stage == Stage::Uploading) {
            flight.uploading = (now - flight.start).min(flight.profile.long);
            (flight.stage, flight.start) = (Stage::Waiting, now);
            seat(&mut self.places, flight, now);
        }
    }

    /// The headers of a streamed response have come. For gRPC they do not tell the outcome.
    pub fn streaming(&mut self, stream: StreamId, outcome: Option<Outcome>, now: Seconds) {
        let Some(mut flight) = self.open.remove(&stream) else {
            return;
        };
        if flight.stage == Stage::Uploading {
            flight.start = now;
        }
        flight.stage = Stage::Answered(now);
        if let Some(ending) = outcome.and_then(ending) {
            self.judge(&mut flight, ending, now);
        }
        seat(&mut self.places, &mut flight, now);
        self.open.insert(stream, flight);
    }

    /// Ends the flight, and returns it as it stands then.
    pub fn finish(&mut self, stream: StreamId, outcome: Outcome, now: Seconds) -> Option<Flight> {
        let mut flight = self.open.remove(&stream)?;
        let mut until = now;
        if let Some(ending) = ending(outcome) {
            let has_served = flight.judged && matches!(flight.stage, Stage::Answered(_));
            let mut sample = flight.sample(if has_served { Ending::Served } else { ending }, now);
            if !flight.judged && (flight.stage != Stage::Uploading || ending != Ending::Abandoned) {
                self.judge(&mut flight, ending, now);
            }
            let Profile { usual, long, queue, .. } = flight.profile;
            let due = flight.start + long + queue;
            let has_answered = matches!(flight.stage, Stage::Answered(_) | Stage::Streaming(_));
            until = match ending {
                Ending::Served | Ending::Open => now,
                _ if has_answered
                    && flight.profile.streams_count == 0
                    && ending != Ending::Failed =>
                {
                    now
                }
                Ending::Declined if !has_answered => now,
                Ending::Declined => due,
                // It was given up for being late, so it is probably well under way.
                Ending::TimedOut | Ending::Abandoned if now - flight.start > usual + IMPATIENT => {
                    (flight.start + usual + queue).max(now + usual / 4.0)
                }
                Ending::TimedOut | Ending::Abandoned => due,
                // Or one place would let through any number of requests that fail at once.
                Ending::Failed => now.max(flight.start + usual),
            };
            sample.held += until.max(now) - now;
            // How long a client took to send, or to give up sending, is not the upstream's time.
            if flight.stage != Stage::Uploading || ending == Ending::Failed {
                self.seen.record(sample);
            }
        }
        let lingers = until > now && self.orphans.len() < MAX_ORPHANS;
        flight.stage = Stage::Orphaned(if lingers { until } else { now });
        seat(&mut self.places, &mut flight, now);
        self.orphans.extend(lingers.then_some(flight));
        Some(flight)
    }

    /// Adds the outcome to the totals.
    fn judge(&mut self, flight: &mut Flight, ending: Ending, now: Seconds) {
        let latency = now - flight.start;
        let failed = match ending {
            Ending::Served | Ending::Declined | Ending::Open => false,
            Ending::Failed | Ending::TimedOut => true,
            Ending::Abandoned => latency > flight.profile.long * 2.0 + IMPATIENT,
        };
        let totals = &mut self.seen.totals;
        totals.counts.outcomes += requests(1.0);
        totals.counts.failures += requests(failed.into());
        totals.counts.served += flight.cost * f64::from(ending == Ending::Served);
        // A stream's length is not its latency.
        let latency = match flight.stage {
            Stage::Waiting => Some(latency),
            Stage::Answered(at) => Some(at - flight.start),
            _ => None,
        };
        if let Some(latency) = latency {
            totals.latencies.record(latency);
            totals.counts.slow += requests((latency > self.slow_after).into());
        }
        flight.judged = true;
    }

    /// Brings every flight up to `now` and to its endpoint's latest profile, and counts them.
    pub fn review(&mut self, worker: u64, profile: impl Fn(EndpointId) -> Profile, now: Seconds) {
        let mut profiles = Map::default();
        let mut census = Map::default();
        for flight in self.open.values_mut().chain(&mut self.orphans) {
            let endpoint = flight.profile.endpoint;
            let profile = *profiles.entry(endpoint).or_insert_with(|| profile(endpoint));
            // The queue that it joined is still before it, however short that is for newcomers.
            let is_new = now - flight.start < profile.usual + OVERDUE.1;
            let queue = flight.profile.queue.max(profile.queue * f64::from(is_new));
            flight.profile = Profile { queue, ..profile };
            // A unary gRPC call ends within moments of its headers. This one is a stream.
            if let Stage::Answered(at) = flight.stage
                && now - at > seconds(0.005)
            {
                self.seen.record(flight.sample(Ending::Served, now));
                flight.stage = Stage::Streaming(at);
            }
            seat(&mut self.places, flight, now);
            if matches!(flight.stage, Stage::Orphaned(_)) {
                continue;
            }
            let mut open = flight.sample(Ending::Open, now);
            // A float's exponent and top two bits of mantissa make four ages for each doubling.
            let age = if census.len() < MAX_CENSUS { open.latency.0.to_bits() >> 50 } else { 0 };
            open.weight = 0;
            let entry = census.entry((endpoint, open.span(), age)).or_insert(Census {
                worker,
                stamp: now,
                open,
                unanswered: 0,
            });
            entry.open.weight += u32::from(flight.stage != Stage::Uploading);
            entry.unanswered += u64::from(!flight.judged);
        }
        self.orphans.retain(|orphan| orphan.is_working(now));
        self.seen.census = census.into_values().collect();
    }
}
