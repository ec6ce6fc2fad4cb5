//! Keeps each client's fair-share tags, which live in its slot, up to date.

use super::Limiter;
use crate::admit::gate::CEILING;
use crate::admit::gate::fair::Applicant;
use crate::admit::gate::newcomers::{Familiarity, REGULAR, count_attempt};
use crate::admit::gate::queue::Ticket;
use crate::admit::gate::worker::{Tags, WorkerGate};
use crate::admit::quota::{self, Client, Table};
use crate::units::{Seconds, seconds};

/// Long enough for the debts of thousands of slow clients to tell them apart.
const TAG_LASTS: Seconds = seconds(120.0);

/// Where a slot keeps its tag for one queue of one gate.
fn scope(gate: &WorkerGate, queue: usize, applicant: &Applicant) -> u32 {
    quota::scope(gate.scope, 2 << 48 | ((CEILING - queue) as u64) << 8 | applicant.priority as u64)
}

/// Counts the attempt in the client's slot, and reads what the gate needs from it.
pub fn visit(client: &mut Client, gate: &WorkerGate, ticket: &mut Ticket, now: Seconds) -> Tags {
    let applicant = &mut ticket.applicant;
    applicant.idle_for = client.idle_for;
    client.recent_use += 1.0;
    client.attempts = count_attempt(client.attempts, gate.is_contended(now), applicant.idle_for);
    (applicant.recent_use, applicant.attempts) = (client.recent_use, client.attempts);
    let tag = |queue| client.value(scope(gate, queue, applicant));
    Tags { ceiling: tag(CEILING), bound: ticket.profile.bound().and_then(tag) }
}

/// Moves the client's tag in a queue by `step`, from no less than `least`. Returns where it is then.
pub fn advance(
    table: &mut Table,
    gate: &WorkerGate,
    queue: usize,
    ticket: &Ticket,
    (least, step): (f64, f64),
    now: Seconds,
) -> f64 {
    let (scope, mut tag) = (scope(gate, queue, &ticket.applicant), least);
    table.edit(now, ticket.applicant.client, |client| {
        tag = client.value(scope).unwrap_or(least).max(least) + step;
        client.set_value(scope, tag, TAG_LASTS);
        if ticket.familiarity == Familiarity::Promoted {
            client.attempts = REGULAR;
        }
    });
    tag
}

/// Charges the client for `work` more than its request was expected to take; less, if negative.
pub fn bill(
    table: &mut Table,
    gate: &mut WorkerGate,
    queue: usize,
    ticket: &Ticket,
    work: Seconds,
    now: Seconds,
) {
    let step = work.0 / ticket.applicant.weight;
    let time = gate.time(queue, &ticket.applicant);
    let tag = advance(table, gate, queue, ticket, (time, step), now);
    gate.retag(queue, ticket, tag, step, now);
}

impl Limiter {
    /// A request that is still in flight counts now, not when it ends. Each bill is for twice the
    /// time so far, so that even a long one needs few.
    pub(super) fn bill_overdue(&mut self, now: Seconds) {
        if !self.gates.holds_places() {
            return;
        }
        for (id, stream) in &mut self.streams {
            let Some(gate) = self.gates.get(stream.gate) else {
                continue;
            };
            let seated =
                gate.flights.seated(*id).and_then(|it| Some((it.profile.bound()?, it.work(now))));
            if let Some((queue, work)) = seated.filter(|(_, work)| *work > stream.billed * 1.5) {
                let due = work * 2.0 - std::mem::replace(&mut stream.billed, work * 2.0);
                bill(&mut self.table, gate, queue, &stream.ticket, due, now);
            }
        }
    }
}
