//! Deciding on a request: when it comes, and again if it had to wait.

use super::charge::{Charge, share_holder};
use super::orders::with_grants;
use super::{Action, Decision, Limiter, Reason, Ruling, Stage, Stream, StreamId, shares};
use crate::admit::decision::Owner;
use crate::admit::gate::CEILING;
use crate::admit::gate::fair::Applicant;
use crate::admit::gate::queue::{Ticket, Verdict};
use crate::admit::gate::worker::Tags;
use crate::admit::reply::{Refusal, Refused};
use crate::measure::endpoints::Target;
use crate::measure::last_frame::Tail;
use crate::request::{Headers, Protocol, Request};
use crate::units::{Seconds, Tokens};

/// Envoy's default buffer for one request, which bounds what it holds of a body that must wait.
const BUFFER_BYTES: u32 = 1 << 20;

fn refusal(verdict: Verdict) -> Option<Refusal> {
    match verdict {
        Verdict::Admit | Verdict::Wait => None,
        Verdict::OverCeiling { wait } => {
            Some(Refusal { reason: Reason::Ceiling, wait: Some(wait) })
        }
        Verdict::OverBound => Some(Refusal::briefly(Reason::UpstreamInFlight)),
        Verdict::QueueFull => Some(Refusal::briefly(Reason::QueueFull)),
    }
}

impl Limiter {
    /// `complete` is false if a body follows the headers.
    pub fn request(
        &mut self,
        id: StreamId,
        headers: Headers,
        complete: bool,
        now: Seconds,
    ) -> Action {
        // Who sent it, and on what terms?
        let request = Request::new(headers, complete, &*self.store.host);
        let class = self.classifier.classify(&request);
        if class.exempt {
            return self.proceed(Owner::of_rule(class.rule), Ruling(Decision::Exempt, Reason::Ok));
        }
        let mut treatment = self.classifier.treat(&request, &class, now);
        self.saw_rounded_key |= treatment.key_rounded;
        match (treatment.claim_resolved, &mut self.unresolved_claims) {
            (Some(true), unresolved) => *unresolved = None,
            (Some(false), Some(count)) if request.bearer_tokens().next().is_some() => {
                *count = count.saturating_add(1)
            }
            _ => {}
        }

        if let Some(leg) = self.last_leg.take_if(|_| treatment.redirected) {
            leg.pass_on(id, &mut treatment, &mut self.bills);
        }

        // Where is it going?
        let gate_index = self.gates.choose(now);
        let Some((gate, cluster)) = self.gates.named(gate_index) else {
            return Action::Continue(Ruling::PLAIN);
        };
        let target = Target { cluster: gate.scope, method: request.method(), path: request.path };
        let endpoint = self.endpoints.learn(target, treatment.caller.id);
        let holder = share_holder(&treatment.caller, &mut self.table, now);
        let mut charge = Charge::new(&mut treatment, self.fleet.as_ref());
        let body_bytes =
            || headers.number("content-length").unwrap_or(BUFFER_BYTES).min(BUFFER_BYTES);
        let mut ticket = Ticket {
            stream: id,
            applicant: Applicant {
                client: holder,
                weight: treatment.weight,
                priority: treatment.priority,
                retry: request.is_retry(),
                ..Applicant::default()
            },
            cost: if treatment.redirected { Tokens::ZERO } else { charge.cost },
            profile: gate.profile(endpoint),
            body_bytes: (!complete).then(body_bytes),
            since: now,
            ..Ticket::default()
        };

        // Its client's quota, and then the upstream's gate.
        let (table, mut tags) = (&mut self.table, Tags::default());
        let charged = with_grants(&self.orders, &mut charge, now, &mut |charge| {
            let visit = &mut |client: &mut _| tags = shares::visit(client, gate, &mut ticket, now);
            charge.make(table, now, Some((holder, visit)))
        });
        let entry = charged.and_then(|()| {
            gate.enter(ticket, tags, now).ok_or(Refusal::briefly(Reason::Contention))
        });
        if let Ok(entry) = entry {
            ticket = entry.ticket;
            if let Some(moved) = entry.ceiling_tag {
                shares::advance(table, gate, CEILING, &ticket, moved, now);
            }
        }
        let refused = entry.map_or_else(Some, |entry| refusal(entry.verdict));
        let shadow = self.classifier.config.shadow;
        if refused.is_some() && shadow {
            gate.start(&ticket, now);
        }

        // What is in shadow mode is tried on top of what is enforced, so it changes nothing.
        let mut owner = charge.refusing_limit().unwrap_or(Owner::of_rule(class.rule));
        let (mut trials, mut tried) = (Vec::new(), None);
        if refused.is_none() {
            if let Some(rule) = class.trial {
                owner = Owner::Rule(rule);
                treatment.trials.insert(0, self.classifier.try_out(&request, rule, now));
            }
            for treatment in &mut treatment.trials {
                let mut trial = Charge::new(treatment, self.fleet.as_ref());
                let refusal = trial.make(table, now, None).err();
                trial.report(self.fleet.as_mut(), refusal, now);
                if tried.is_none() {
                    (tried, owner) = (refusal, trial.refusing_limit().unwrap_or(owner));
                }
                trials.push(trial);
            }
        }
        let counted = refused.or(tried);
        self.heavy_clients.count_client(&treatment.caller, counted.is_some());
        self.heavy_endpoints.count(endpoint.into(), counted.is_some(), &mut |hitter| {
            hitter.label(cluster.as_bytes(), &self.endpoints.template(target))
        });

        let mut stream = Stream {
            charge,
            owner,
            redirected: treatment.redirected,
            trials,
            ticket,
            gate: gate_index,
            billed: Seconds::ZERO,
            ruling: counted
                .map_or(Ruling::PLAIN, |refusal| Ruling(Decision::Shadowed, refusal.reason)),
            protocol: Protocol::of(&request),
            tail: Tail::default(),
            stage: Stage::Waiting,
        };
        if let Some(refusal) = refused {
            self.undo(&mut stream, refusal, now);
        }
        self.open_bill(&mut stream, headers);
        match (refused, entry) {
            (Some(refusal), _) if !shadow => self.reject(&stream, refusal),
            (_, Ok(entry)) if entry.verdict == Verdict::Wait => {
                self.streams.insert(id, stream);
                Action::Pause
            }
            _ => self.send(stream, entry.ok().and_then(|entry| entry.queue), now),
        }
    }

    /// The waiting requests whose wait is over.
    pub fn serve_queues(&mut self, now: Seconds) -> Vec<(StreamId, Action)> {
        let mut actions = Vec::new();
        for (ticket, verdict, queue) in self.gates.serve(now) {
            let Some(mut stream) = self.streams.remove(&ticket.stream) else {
                continue;
            };
            stream.ticket = ticket;
            let action = if let Some(refusal) = refusal(verdict) {
                self.undo(&mut stream, refusal, now);
                self.bills.remove(&ticket.stream);
                self.heavy_clients.count_rejection(ticket.applicant.client);
                self.heavy_endpoints.count_rejection(ticket.profile.endpoint.into());
                self.reject(&stream, refusal)
            } else {
                if stream.ruling == Ruling::PLAIN {
                    stream.ruling = Ruling(Decision::Admitted, Reason::Queued);
                }
                self.send(stream, Some(queue), now)
            };
            actions.push((ticket.stream, action));
        }
        actions
    }

    /// Lets the request go upstream, at the expense of its client's share of the `queue` it came through.
    fn send(&mut self, mut stream: Stream, queue: Option<usize>, now: Seconds) -> Action {
        let ticket = &stream.ticket;
        if let Some((queue, gate)) = queue.zip(self.gates.get(stream.gate)) {
            shares::advance(&mut self.table, gate, queue, ticket, (ticket.tag, ticket.step), now);
            stream.billed = if queue == CEILING { Seconds::ZERO } else { ticket.profile.usual };
        }
        stream.charge.report(self.fleet.as_mut(), None, now);
        self.start_bill(&mut stream);
        stream.charge.uncover(true);
        stream.stage = Stage::Sent;
        let action = match stream.redirected {
            true => Action::Continue(stream.ruling),
            false => self.proceed(stream.owner, stream.ruling),
        };
        self.streams.insert(stream.ticket.stream, stream);
        action
    }

    /// A refused request spends no quota.
    fn undo(&mut self, stream: &mut Stream, refusal: Refusal, now: Seconds) {
        stream.charges().for_each(|charge| charge.refund(&mut self.table, now));
        stream.charge.report(self.fleet.as_mut(), Some(refusal), now);
        stream.charge.uncover(true);
    }

    fn count(&mut self, owner: Owner, ruling: Ruling) {
        self.counters.count(&self.store, owner, self.classifier.name(owner), ruling);
    }

    fn proceed(&mut self, owner: Owner, ruling: Ruling) -> Action {
        self.count(owner, ruling);
        Action::Continue(ruling)
    }

    fn reject(&mut self, stream: &Stream, refusal: Refusal) -> Action {
        self.count(stream.owner, Ruling(Decision::Rejected, refusal.reason));
        // Steps of the golden ratio spread evenly, and cost no call into the host.
        self.jitter = (self.jitter + 0.618_033_988_749_895).fract();
        Action::Reject(stream.charge.with_policies(&self.classifier, |policies| {
            let refused = Refused { refusal, policies, protocol: stream.protocol };
            refused.reply(&self.classifier.config.response, self.jitter)
        }))
    }
}
