//! One worker's waiting requests, and the order in which they leave.

use super::fair::{Applicant, Clocks, Rank};
use super::limits::{Bound, Limits};
use super::newcomers::{Familiarity, persistence};
use super::{Gate, Part};
use crate::config::Queue as Smoothing;
use crate::measure::flights::{Profile, StreamId};
use crate::units::{Requests, Seconds, Tokens, requests};

/// The request bodies that one worker holds for one queue, in bytes.
const MAX_HELD_BYTES: u64 = 32 << 20;

/// A client is light or heavy by the part of the allowance that it owes.
const LIGHT: f64 = 0.2;
const HEAVY: f64 = 0.5;
/// A light client may go over the bound by this share, so that it is not kept waiting while others'
/// long requests drain. That is so only once overload is shown: until then, everyone seems light.
const HEADROOM: f64 = 0.4;
/// Once overload is shown, a client over its share waits only this part of the time. It will soon
/// send another request, and those that are let in keep their latency.
const HURRIED: f64 = 0.35;

/// A request at the gate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket {
    pub stream: StreamId,
    pub applicant: Applicant,
    pub cost: Tokens,
    pub profile: Profile,
    /// What Envoy would buffer of its body while it waits; `None` if it has none.
    pub body_bytes: Option<u32>,
    pub since: Seconds,
    pub familiarity: Familiarity,
    /// Its client's tag in its queue, and what letting it in adds to that.
    pub tag: f64,
    pub step: f64,
    /// The steps of its client's requests that were already waiting here.
    pub backlog: f64,
    /// See [`Bound::in_time`].
    pub late: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Admit,
    Wait,
    OverCeiling { wait: Seconds },
    OverBound,
    QueueFull,
}

/// What one queue goes by.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub index: usize,
    pub limits: &'a Limits,
    pub smoothing: Option<&'a Smoothing>,
}

impl Rules<'_> {
    pub fn bound(&self) -> Option<&Bound> {
        self.limits.bounds.get(self.index).filter(|bound| bound.is_in_use())
    }

    /// The longest wait, the most requests that wait, and what becomes of those beyond either.
    fn patience(&self, cost: Tokens, tokens: Tokens) -> (Seconds, u32, Option<Verdict>) {
        match (self.bound(), self.smoothing) {
            (Some(bound), _) if bound.refuses == 0 => (bound.max_wait, bound.max_waiting, None),
            (_, Some(smoothing)) => {
                let wait = smoothing.max_wait();
                let in_time = (tokens + self.limits.rate * wait) / cost;
                (wait, smoothing.max_length().min(in_time as u32), Some(Verdict::QueueFull))
            }
            (Some(bound), None) => (bound.max_wait, bound.max_waiting, Some(Verdict::OverBound)),
            (None, None) => (Seconds::ZERO, 0, None),
        }
    }
}

impl Ticket {
    fn shares_with(&self, other: &Self) -> bool {
        let stranger = |ticket: &Self| ticket.familiarity == Familiarity::Stranger;
        self.applicant.priority == other.applicant.priority
            && (self.applicant.client == other.applicant.client
                || stranger(self) && stranger(other))
    }

    fn rank(&self, clocks: &mut Clocks) -> Rank {
        let tag = clocks.of(self.applicant.priority).effective(self.familiarity, self.tag);
        let stranger = self.familiarity == Familiarity::Stranger;
        let earned = if stranger { persistence(&self.applicant) * self.step } else { 0.0 };
        Rank {
            class: u64::from(self.applicant.class()) * 2 + u64::from(self.late),
            tag: tag - earned,
        }
    }

    /// Whether its client owes more than this part of the allowance.
    fn owes(&self, part: f64, clocks: &mut Clocks) -> bool {
        let clock = clocks.of(self.applicant.priority);
        clock.effective(self.familiarity, self.tag) - clock.time > clock.allowance() * part
    }

    /// Its rank once its client's other requests have been served.
    fn last_rank(&self, clocks: &mut Clocks) -> Rank {
        let rank = self.rank(clocks);
        Rank { tag: rank.tag + self.backlog, ..rank }
    }
}

/// In the order that they came.
#[derive(Clone, Default)]
pub struct Queue {
    pub tickets: Vec<Ticket>,
}

impl Queue {
    pub fn push(&mut self, ticket: Ticket) {
        let own = self.tickets.iter().filter(|other| other.shares_with(&ticket));
        self.tickets.push(Ticket { backlog: own.map(|other| other.step).sum(), ..ticket });
    }

    pub fn mark_the_late(&mut self, rules: &Rules, now: Seconds) {
        let in_time = rules
            .bound()
            .filter(|_| rules.smoothing.is_none())
            .map_or(Seconds::INFINITY, |it| it.in_time);
        self.tickets.iter_mut().for_each(|ticket| ticket.late = now - ticket.since > in_time);
    }

    /// The next to go. Of one client's requests that is the newest, which can still be in time,
    /// unless the operator asked for a queue.
    fn best(&self, clocks: &mut Clocks, rules: &Rules) -> Option<(usize, Rank)> {
        let mut best: Option<(usize, Rank, &Ticket)> = None;
        for (index, ticket) in self.tickets.iter().enumerate() {
            let rank = ticket.rank(clocks);
            if best.is_none_or(|(_, least, other)| {
                rank < least
                    || rank == least && rules.smoothing.is_none() && ticket.shares_with(other)
            }) {
                best = Some((index, rank, ticket));
            }
        }
        best.map(|(index, rank, _)| (index, rank))
    }

    fn worst(&self, clocks: &mut Clocks) -> Option<(usize, Rank)> {
        let ranks = self.tickets.iter().map(|ticket| ticket.last_rank(clocks)).enumerate();
        ranks.reduce(|worst, next| if next.1 >= worst.1 { next } else { worst })
    }

    fn remove(&mut self, index: usize) -> Ticket {
        let gone = self.tickets.remove(index);
        for later in self.tickets.iter_mut().skip(index).filter(|later| later.shares_with(&gone)) {
            later.backlog -= gone.step;
        }
        gone
    }

    pub fn withdraw(&mut self, stream: StreamId) -> bool {
        let index = self.tickets.iter().position(|ticket| ticket.stream == stream);
        index.map(|index| self.remove(index)).is_some()
    }

    /// What this worker reports of the queue.
    pub(super) fn part(&self, in_flight: u32, gate: &mut Gate, rules: &Rules) -> Part {
        let clocks = &mut gate.clocks(rules.index);
        let rank = |found: Option<(usize, Rank)>| found.unwrap_or_default().1;
        let (best, worst) = (rank(self.best(clocks, rules)), rank(self.worst(clocks)));
        Part { in_flight, waiting: self.tickets.len() as u32, best, worst }
    }

    /// Decides on one waiting request, if it is any's turn to leave. `gate` has every other worker's
    /// report, and this worker has `in_flight`.
    pub(super) fn next(
        &self,
        gate: &mut Gate,
        rules: &Rules,
        in_flight: u32,
        now: Seconds,
    ) -> Option<(usize, Verdict)> {
        let clocks = &mut gate.clocks(rules.index);
        let (best, rank) = self.best(clocks, rules)?;
        let (worst, last_rank) = self.worst(clocks)?;
        let others = || gate.parts(rules.index).filter(|part| part.waiting > 0);
        let ahead = others().filter(|part| part.best < rank).map(|part| f64::from(part.waiting));
        let (ahead, own) = (requests(ahead.sum()), requests(in_flight.into()));
        let cost = self.tickets.get(best)?.cost;
        let is_light = !self.tickets.get(best)?.owes(LIGHT, clocks);
        let headroom = rules
            .bound()
            .filter(|it| is_light && it.refuses != 0)
            .map_or(Requests::ZERO, |it| requests((it.limit.0 * HEADROOM).floor()));
        if gate.room(rules.index, rules.bound()) + headroom - own > ahead
            && gate.head.bucket.holds(cost * (ahead.0 + 1.0), rules.limits)
        {
            return Some((best, Verdict::Admit));
        }

        let (max_wait, max_waiting, beyond) = rules.patience(cost, gate.head.bucket.tokens);
        let waiting = gate.waiting(rules.index) as usize + self.tickets.len();
        let held = self.tickets.iter().filter_map(|ticket| ticket.body_bytes).map(u64::from);
        let crowded = waiting > max_waiting as usize
            && others().all(|part| part.worst <= last_rank)
            || held.sum::<u64>() > MAX_HELD_BYTES;
        let expired = self.tickets.iter().position(|ticket| {
            let hurried = beyond == Some(Verdict::OverBound) && ticket.owes(HEAVY, clocks);
            now - ticket.since >= max_wait * if hurried { HURRIED } else { 1.0 }
        });
        let leaver = expired.or(crowded.then_some(worst))?;
        let paid = gate.head.bucket.holds(self.tickets.get(leaver)?.cost, rules.limits);
        let through = if paid { Verdict::Admit } else { Verdict::QueueFull };
        Some((leaver, beyond.unwrap_or(through)))
    }

    /// Takes a request out. If it is let in, it is charged.
    pub(super) fn leave(
        &mut self,
        index: usize,
        verdict: Verdict,
        gate: &mut Gate,
        queue: usize,
    ) -> Ticket {
        let mut ticket = self.remove(index);
        if let (Verdict::Admit, Some(shared)) = (verdict, gate.head.queues.get_mut(queue)) {
            gate.head.bucket.tokens -= ticket.cost;
            let clock = shared.clocks.of(ticket.applicant.priority);
            ticket.tag = ticket.tag.max(clock.time);
            clock.serve(ticket.familiarity, ticket.tag, ticket.step);
            self.retag(&ticket.applicant, ticket.tag + ticket.step);
        }
        ticket
    }

    /// The client's tag has moved.
    pub fn retag(&mut self, applicant: &Applicant, tag: f64) {
        let id = |applicant: &Applicant| (applicant.client, applicant.priority);
        let own = self.tickets.iter_mut().filter(|ticket| id(&ticket.applicant) == id(applicant));
        own.for_each(|ticket| ticket.tag = tag);
    }
}

impl Gate {
    pub(super) fn clocks(&self, queue: usize) -> Clocks {
        self.head.queues.get(queue).map(|shared| shared.clocks).unwrap_or_default()
    }

    /// The doorbell of the worker whose turn it is to let a request in, or to turn one away.
    pub(super) fn next_worker(&mut self, rules: &Rules) -> Option<u32> {
        let waiting = self.waiting(rules.index);
        let one = Tokens::new(1.0);
        let has_room = self.room(rules.index, rules.bound()) > Requests::ZERO
            && self.head.bucket.holds(one, rules.limits);
        let crowded = waiting > rules.patience(one, self.head.bucket.tokens).1;
        let parts = self.reports.iter_mut().filter_map(|report| {
            let part = report.parts.get(rules.index).copied().filter(|part| part.waiting > 0)?;
            Some((part, report))
        });
        let (_, report) = match (has_room, crowded) {
            (true, _) => parts.reduce(|a, b| if b.0.best < a.0.best { b } else { a }),
            (false, true) => parts.reduce(|a, b| if b.0.worst > a.0.worst { b } else { a }),
            (false, false) => None,
        }?;
        (std::mem::replace(&mut report.rung, 1) == 0).then_some(report.doorbell)
    }
}
