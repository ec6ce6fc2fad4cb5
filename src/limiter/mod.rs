//! One worker's limiter: it follows each request from its headers to its end.

mod admission;
mod decision;
pub mod heavy;
mod lanes;
mod outcome;
mod policy;
mod quota_headers;
mod reply;

pub use decision::{Decision, Reason, Ruling};
pub use quota_headers::HeaderList;
pub use reply::Reply;

use crate::config::Config;
use crate::digest::Secret;
use crate::fleet::Reporter;
use crate::gate::Verdict;
use crate::gate::fair::Claim;
use crate::gate::lane::Arrival;
use crate::gate::traffic::{Flight, Outcome, StreamId};
use crate::host::Seconds;
use crate::request::{Headers, Request, path};
use crate::shared::Shared;
use crate::table::{Table, quota};
use crate::telemetry::Fault;
use admission::Admission;
use hashbrown::HashMap;
use lanes::Lanes;
use policy::Policy;
use reply::{Refusal, Refused};
use std::rc::Rc;

/// This many bearer tokens in a row with no verified claim is a mistake in the set-up.
const UNRESOLVED_CLAIMS: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Continue(Ruling),
    /// The request is queued; a later tick says what became of it.
    Pause,
    Reject(Reply),
}

struct Stream {
    admission: Admission,
    lane: usize,
    /// `None` while queued, and once the outcome is known.
    flight: Option<Flight>,
    rule: Option<usize>,
    quota_rule: Option<usize>,
    grpc: bool,
    /// A quota that is not enforced is not advertised.
    shadow: bool,
    responding: bool,
}

pub struct Limiter {
    shared: Shared,
    policy: Policy,
    table: Table,
    lanes: Lanes,
    fleet: Option<Reporter>,
    streams: HashMap<StreamId, Stream>,
    queued: Vec<StreamId>,
    counters: decision::Counters,
    sketch: heavy::Sketch,
    /// `None` once a claim has resolved.
    unresolved_claims: Option<u32>,
    jitter: f64,
    epoch: u32,
    flushed: Seconds,
}

impl Limiter {
    pub fn new(shared: &Shared, config: Rc<Config>, secret: Secret, now: Seconds) -> Self {
        Self {
            shared: shared.clone(),
            table: Table::new(shared, config.table.clients()),
            lanes: Lanes::new(shared, &config),
            fleet: config
                .fleet
                .as_ref()
                .map(|fleet| Reporter::new(shared, fleet)),
            policy: Policy::new(config, secret, now),
            streams: HashMap::new(),
            queued: Vec::new(),
            counters: Default::default(),
            sketch: Default::default(),
            unresolved_claims: Some(0),
            jitter: shared.host.random() as f64 / u64::MAX as f64,
            epoch: quota::epoch(now),
            flushed: now,
        }
    }

    pub fn request(&mut self, id: StreamId, headers: Headers, now: Seconds) -> Action {
        let request = Request::new(headers, &*self.shared.host);
        let (rule, exempt) = self.policy.classify(&request);
        if exempt {
            return self.proceed(rule, Ruling(Decision::Exempt, Reason::Ok));
        }
        let mut treatment = self.policy.treat(&request, rule, now);
        match (treatment.claim_resolved, &mut self.unresolved_claims) {
            (Some(true), unresolved) => *unresolved = None,
            (Some(false), Some(count)) if request.bearer_tokens().next().is_some() => {
                *count = count.saturating_add(1)
            }
            _ => {}
        }
        let claim = Claim {
            client: treatment.caller.id,
            cost: treatment.cost,
            weight: treatment.weight,
            priority: treatment.priority,
            retry: request.is_retry(),
            ..Claim::default()
        };
        let arrival = Arrival {
            stream: id,
            endpoint: path::endpoint(request.method(), request.path),
            claim,
        };
        let aliases = std::mem::take(&mut treatment.caller.aliases);
        let mut admission = Admission {
            arrival,
            quota: treatment.quota,
            aliases,
            charged: false,
        };
        if let Some(fleet) = &self.fleet {
            admission.quota.split = fleet.split();
        }
        let lane_index = self.lanes.choose();
        let Some(lane) = self.lanes.get(lane_index) else {
            return Action::Continue(Ruling::PLAIN);
        };

        let config = &self.policy.config;
        let shadow = config.shadow || self.policy.rule(rule).is_some_and(|rule| rule.shadow);
        let by_quota = match treatment.barred {
            Some(reason) => Err(Refusal::for_good(reason)),
            None => admission.charge(&mut self.table, lane, now),
        };
        // A rule in shadow mode waives its quota, but the ceiling still guards the upstream.
        let waived = by_quota.err().filter(|_| shadow && !config.shadow);
        let queue = config.queue.as_ref().filter(|_| !config.shadow);
        let verdict = match by_quota {
            Err(refusal) if waived.is_none() => Err(refusal),
            _ => admission.enter(&mut self.table, lane, queue, now),
        };
        self.sketch
            .record(&treatment.caller, verdict.is_err() || waived.is_some());
        if let Some(fleet) = &mut self.fleet {
            let over_quota = by_quota.is_err_and(|refusal| refusal.reason == Reason::Quota);
            if over_quota || admission.charged && !matches!(verdict, Ok(Verdict::Wait)) {
                admission.report(fleet, now);
            }
        }

        let (grpc, quota_rule) = (request.is_grpc(), treatment.quota_rule);
        let mut stream = Stream {
            admission,
            lane: lane_index,
            flight: None,
            rule,
            quota_rule,
            grpc,
            shadow,
            responding: false,
        };
        let ruling = match (verdict, waived) {
            (Err(refusal), _) if !config.shadow => return self.reject(&stream, refusal),
            (Ok(Verdict::Wait), _) => {
                self.streams.insert(id, stream);
                self.queued.push(id);
                return Action::Pause;
            }
            (Err(refusal), _) | (_, Some(refusal)) => Ruling(Decision::Shadowed, refusal.reason),
            (Ok(_), None) => Ruling::PLAIN,
        };
        stream.flight = Some(lane.start(&stream.admission.arrival, now));
        self.streams.insert(id, stream);
        self.proceed(rule, ruling)
    }

    fn proceed(&mut self, rule: Option<usize>, ruling: Ruling) -> Action {
        self.counters
            .count(&self.shared, rule, self.policy.rule_name(rule), ruling);
        Action::Continue(ruling)
    }

    fn reject(&mut self, stream: &Stream, refusal: Refusal) -> Action {
        let ruling = Ruling(Decision::Rejected, refusal.reason);
        self.counters.count(
            &self.shared,
            stream.rule,
            self.policy.rule_name(stream.rule),
            ruling,
        );
        // Steps of the golden ratio spread evenly, and cost no call into the host.
        self.jitter = (self.jitter + 0.618_033_988_749_895).fract();
        let admission = &stream.admission;
        // Without a wait the buckets were never read, so there is nothing true to say of them.
        let known = refusal.wait.is_some() && !stream.shadow;
        let refused = Refused {
            refusal,
            policy: self.policy.rule_name(stream.quota_rule),
            windows: if known { &admission.quota.windows } else { &[] },
            cost: admission.arrival.claim.cost,
            grpc: stream.grpc,
        };
        Action::Reject(refused.reply(&self.policy.config.response, self.jitter))
    }

    /// Whether the request's response is of any interest.
    pub fn follows(&self, id: StreamId) -> bool {
        self.streams.contains_key(&id)
    }

    /// Takes note of the response, and returns the headers to put on it.
    pub fn response(&mut self, id: StreamId, headers: Headers, now: Seconds) -> HeaderList {
        let Some(stream) = self.streams.get_mut(&id) else {
            return Vec::new();
        };
        stream.responding = true;
        let (admission, dialect) = (&stream.admission, self.policy.config.response.dialect);
        let windows = &admission.quota.windows;
        let told = match windows.is_empty()
            || stream.shadow
            || quota_headers::shared_cache_may_store(headers)
        {
            true => Vec::new(),
            false => quota_headers::describe(
                dialect,
                self.policy.rule_name(stream.quota_rule),
                windows,
                admission.arrival.claim.cost,
            ),
        };
        if let Some(outcome) = outcome::of_headers(headers, stream.grpc, &*self.shared.host) {
            self.finish(id, outcome, now);
        }
        told
    }

    pub fn trailers(&mut self, id: StreamId, trailers: Headers, now: Seconds) {
        self.finish(
            id,
            outcome::of_grpc_status(trailers).unwrap_or(Outcome::Served),
            now,
        );
    }

    fn finish(&mut self, id: StreamId, outcome: Outcome, now: Seconds) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let Some(flight) = stream.flight.take() else {
            return;
        };
        if let Some(lane) = self.lanes.get(stream.lane) {
            lane.finish(id, &flight, outcome, now);
        }
        if stream.admission.quota.in_flight.is_none() {
            self.streams.remove(&id);
        }
    }

    /// The request is over, however it ended.
    pub fn end(&mut self, id: StreamId, now: Seconds) {
        let Some(mut stream) = self.streams.remove(&id) else {
            return;
        };
        let Some(lane) = self.lanes.get(stream.lane) else {
            return;
        };
        if let Some(flight) = &stream.flight {
            lane.finish(
                id,
                flight,
                if stream.responding {
                    outcome::of_unfinished_response(&*self.shared.host)
                } else {
                    Outcome::Abandoned
                },
                now,
            );
        } else if let Some(place) = self.queued.iter().position(|queued| *queued == id) {
            self.queued.remove(place);
            lane.leave_queue(id, now);
            stream.admission.refund(&mut self.table, now);
        }
        stream.admission.release(&mut self.table, now);
    }

    pub fn is_queueing(&self) -> bool {
        !self.queued.is_empty()
    }

    /// Polls the queue. It needs a faster tick than the rest.
    pub fn poll_queue(&mut self, now: Seconds) -> Vec<(StreamId, Action)> {
        let mut resolved = Vec::new();
        let mut unpolled: Vec<_> = self
            .queued
            .iter()
            .filter_map(|id| self.streams.get(id))
            .map(|s| (s.lane, s.admission.arrival))
            .collect();
        while let Some(&(index, _)) = unpolled.first() {
            let waiting: Vec<Arrival> = unpolled
                .extract_if(.., |(lane, _)| *lane == index)
                .map(|(_, arrival)| arrival)
                .collect();
            let verdicts = self
                .lanes
                .get(index)
                .map(|lane| lane.poll_queue(&waiting, now))
                .unwrap_or_default();
            for (arrival, verdict) in waiting
                .iter()
                .zip(verdicts)
                .filter(|(_, verdict)| *verdict != Verdict::Wait)
            {
                resolved.extend(
                    self.dequeue(arrival.stream, verdict, now)
                        .map(|action| (arrival.stream, action)),
                );
            }
        }
        resolved
    }

    fn dequeue(&mut self, id: StreamId, verdict: Verdict, now: Seconds) -> Option<Action> {
        self.queued.retain(|queued| *queued != id);
        let mut stream = self.streams.remove(&id)?;
        if let Err(refusal) = admission::accept(verdict) {
            stream.admission.refund(&mut self.table, now);
            return Some(self.reject(&stream, refusal));
        }
        if let Some(fleet) = &mut self.fleet {
            stream.admission.report(fleet, now);
        }
        stream.flight = Some(
            self.lanes
                .get(stream.lane)?
                .start(&stream.admission.arrival, now),
        );
        let action = self.proceed(stream.rule, Ruling(Decision::Admitted, Reason::Queued));
        self.streams.insert(id, stream);
        Some(action)
    }

    /// Reports to the gates. Adds those that the controller should watch to `woken`, and says
    /// whether there is still something to report.
    pub fn tick(&mut self, woken: &mut Vec<u64>, now: Seconds) -> bool {
        if quota::epoch(now) != self.epoch {
            self.epoch = quota::epoch(now);
            self.streams
                .values_mut()
                .for_each(|stream| stream.admission.renew(&mut self.table, now));
        }
        if now - self.flushed >= 1.0 {
            self.flushed = now;
            self.sketch.flush(&self.shared, now);
        }
        if self.unresolved_claims >= Some(UNRESOLVED_CLAIMS) {
            self.unresolved_claims = Some(0);
            self.shared.telemetry.fault(Fault::ClaimMissing, "");
        }
        self.lanes.tick(woken, now) | self.fleet.as_mut().is_some_and(Reporter::tick)
    }

    /// Hands back leased tokens and the last samples.
    pub fn close(&mut self, now: Seconds) {
        // The first tick may take a new lease; the second, with nothing admitted since, returns it.
        self.lanes.tick(&mut Vec::new(), now);
        self.lanes.tick(&mut Vec::new(), now);
        self.fleet.as_mut().map(Reporter::tick);
    }
}
