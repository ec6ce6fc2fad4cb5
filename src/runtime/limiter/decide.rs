//! Deciding on a request that has just arrived.

use super::admission::Admission;
use super::{Action, Decision, Limiter, Reason, Ruling, Stream};
use crate::admit::gate::Verdict;
use crate::admit::gate::fair::Claim;
use crate::admit::gate::lane::{Arrival, Lane};
use crate::admit::gate::traffic::StreamId;
use crate::admit::quota::Table;
use crate::admit::reply::{Refusal, Refused};
use crate::admit::terms::Treatment;
use crate::fleet::Reporter;
use crate::host::Seconds;
use crate::request::{Headers, Request, path};

/// Charges the request to its client's quota.
fn charge(
    id: StreamId,
    request: &Request,
    treatment: &mut Treatment,
    table: &mut Table,
    lane: &mut Lane,
    fleet: Option<&Reporter>,
    now: Seconds,
) -> (Admission, Result<(), Refusal>) {
    let claim = Claim {
        client: treatment.caller.id,
        cost: treatment.cost,
        weight: treatment.weight,
        priority: treatment.priority,
        retry: request.is_retry(),
        ..Claim::default()
    };
    let endpoint = path::endpoint(request.method(), request.path);
    let mut admission = Admission {
        arrival: Arrival { stream: id, endpoint, claim },
        quota: std::mem::take(&mut treatment.quota),
        aliases: std::mem::take(&mut treatment.caller.aliases),
        charged: false,
    };
    admission.quota.split = fleet.and_then(Reporter::split);
    let charged = match treatment.barred {
        Some(reason) => Err(Refusal::for_good(reason)),
        None => admission.charge(table, lane, now),
    };
    (admission, charged)
}

impl Limiter {
    pub fn request(&mut self, id: StreamId, headers: Headers, now: Seconds) -> Action {
        let request = Request::new(headers, &*self.store.host);
        let class = self.classifier.classify(&request);
        if class.exempt {
            return self.proceed(class.rule, Ruling(Decision::Exempt, Reason::Ok));
        }
        let mut treatment = self.classifier.treat(&request, class.rule, now);
        match (treatment.claim_resolved, &mut self.unresolved_claims) {
            (Some(true), unresolved) => *unresolved = None,
            (Some(false), Some(count)) if request.bearer_tokens().next().is_some() => {
                *count = count.saturating_add(1)
            }
            _ => {}
        }
        let lane_index = self.lanes.choose();
        let Some(lane) = self.lanes.get(lane_index) else {
            return Action::Continue(Ruling::PLAIN);
        };
        let (config, table) = (&self.classifier.config, &mut self.table);
        let (mut admission, charged) =
            charge(id, &request, &mut treatment, table, lane, self.fleet.as_ref(), now);
        let queue = config.queue.as_ref().filter(|_| !config.shadow);
        let verdict = charged.and_then(|()| admission.enter(table, lane, queue, now));
        if !matches!(verdict, Ok(Verdict::Wait)) {
            admission.report(self.fleet.as_mut(), verdict.err(), now);
        }

        // A rule in shadow mode is tried on top of what is enforced, so it changes nothing.
        let trial = class.trial.filter(|_| verdict.is_ok()).map(|rule| {
            let mut treatment = self.classifier.try_out(&request, rule, now);
            let (trial, charged) =
                charge(id, &request, &mut treatment, table, lane, self.fleet.as_ref(), now);
            trial.report(self.fleet.as_mut(), charged.err(), now);
            (Box::new(trial), charged.err())
        });
        let (trial, tried) = trial.map_or((None, None), |(trial, refusal)| (Some(trial), refusal));
        let refusal = verdict.err().or(tried);
        self.sketch.record(&treatment.caller, refusal.is_some());

        let mut stream = Stream {
            admission,
            rule: if trial.is_some() { class.trial } else { class.rule },
            trial,
            ruling: refusal
                .map_or(Ruling::PLAIN, |refusal| Ruling(Decision::Shadowed, refusal.reason)),
            lane: lane_index,
            flight: None,
            quota_rule: treatment.quota_rule,
            grpc: request.is_grpc(),
            responding: false,
        };
        match verdict {
            Err(refusal) if !config.shadow => self.reject(&stream, refusal),
            Ok(Verdict::Wait) => {
                self.streams.insert(id, stream);
                self.queued.push(id);
                Action::Pause
            }
            _ => {
                stream.flight = Some(lane.start(&stream.admission.arrival, now));
                let action = self.proceed(stream.rule, stream.ruling);
                self.streams.insert(id, stream);
                action
            }
        }
    }

    fn count(&mut self, rule: Option<usize>, ruling: Ruling) {
        let name = self.classifier.rule_name(rule);
        self.counters.count(&self.store, rule, name, ruling);
    }

    pub(super) fn proceed(&mut self, rule: Option<usize>, ruling: Ruling) -> Action {
        self.count(rule, ruling);
        Action::Continue(ruling)
    }

    pub(super) fn reject(&mut self, stream: &Stream, refusal: Refusal) -> Action {
        self.count(stream.rule, Ruling(Decision::Rejected, refusal.reason));
        // Steps of the golden ratio spread evenly, and cost no call into the host.
        self.jitter = (self.jitter + 0.618_033_988_749_895).fract();
        let admission = &stream.admission;
        let refused = Refused {
            refusal,
            policy: self.classifier.rule_name(stream.quota_rule),
            // Without a wait the buckets were never read, so there is nothing true to say of them.
            windows: refusal.wait.map_or(&[], |_| &admission.quota.windows),
            cost: admission.arrival.claim.cost,
            grpc: stream.grpc,
        };
        Action::Reject(refused.reply(&self.classifier.config.response, self.jitter))
    }
}
