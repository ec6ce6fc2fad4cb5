//! The smoothing queue. It lives in the gate's record, so its order holds across workers.

use super::fair::Claim;
use super::{Gate, Verdict};
use crate::config::Queue;
use crate::host::Seconds;
use crate::request::digest::ClientId;
use bytemuck::{Pod, Zeroable};

const WAITING: u16 = 0;
const GRANTED: u16 = 1;

/// A granted place that no worker collects in this time belonged to a trapped VM.
const UNCOLLECTED: Seconds = 1.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Waiter {
    pub ticket: u64,
    client: ClientId,
    /// Clients take turns: each of a client's requests goes one round after its last.
    round: f64,
    deadline: Seconds,
    cost: f32,
    priority: u16,
    state: u16,
}

impl Gate {
    pub fn queued(&self) -> usize {
        self.waiters.iter().filter(|waiter| waiter.state == WAITING).count()
    }

    /// Gives the claim its fair place, and drops whoever can then not be served in time.
    pub(super) fn enqueue(
        &mut self,
        claim: &Claim,
        ticket: u64,
        queue: &Queue,
        now: Seconds,
    ) -> Verdict {
        let priority = claim.priority as u16 * 2 + u16::from(!claim.retry);
        // New ids share their turns, so that a flood of them waits as one client.
        let client = if claim.attempts >= 3 { claim.client } else { 0 };
        let own = self.waiters.iter().filter(|waiter| waiter.client == client);
        let round =
            own.map(|waiter| waiter.round).fold(self.head.queue_round, f64::max) + claim.step();
        let behind = |other: &Waiter| {
            other.state == WAITING && (priority, other.round) > (other.priority, round)
        };
        let place = self.waiters.iter().position(behind).unwrap_or(self.waiters.len());
        let deadline = now + queue.max_wait();
        let waiter = Waiter {
            ticket,
            client,
            round,
            deadline,
            cost: claim.cost as f32,
            priority,
            state: WAITING,
        };
        self.waiters.insert(place, waiter);
        self.serve_queue(now);

        let (rate, mut tokens, mut length) = (self.head.limits.rate, self.head.tokens, 0);
        self.waiters.retain(|waiter| {
            let wait = (f64::from(waiter.cost) - tokens) / rate;
            let fits =
                length < queue.max_length() && (wait.is_nan() || now + wait <= waiter.deadline);
            if fits && waiter.state == WAITING {
                tokens -= f64::from(waiter.cost);
                length += 1;
            }
            fits || waiter.state == GRANTED
        });
        self.collect(ticket)
    }

    /// Grants places at the head while there are tokens and room.
    pub(super) fn serve_queue(&mut self, now: Seconds) {
        self.waiters.retain(|waiter| now <= waiter.deadline + UNCOLLECTED);
        // Granting comes first, so that a late tick does not cost a waiter the turn it was promised.
        self.grant(now);
        self.waiters.retain(|waiter| now <= waiter.deadline || waiter.state == GRANTED);
    }

    fn grant(&mut self, now: Seconds) {
        let mut load = self.load();
        for waiter in &mut self.waiters {
            if waiter.state == WAITING {
                let cost = f64::from(waiter.cost);
                if self.head.tokens < cost.min(self.head.limits.burst)
                    || !self.head.has_room(load, 0.0, now)
                {
                    return;
                }
                self.head.take(cost, now);
                self.head.queue_round = self.head.queue_round.max(waiter.round);
                waiter.state = GRANTED;
            }
            load += 1.0;
        }
    }

    /// What has become of a ticket. A granted place is given up by this call.
    pub(super) fn collect(&mut self, ticket: u64) -> Verdict {
        match self.waiters.iter().find(|waiter| waiter.ticket == ticket).map(|waiter| waiter.state)
        {
            Some(WAITING) => Verdict::Wait,
            Some(_) => {
                self.leave_queue(ticket);
                Verdict::Admit
            }
            None => Verdict::QueueFull,
        }
    }

    pub(super) fn leave_queue(&mut self, ticket: u64) {
        self.waiters.retain(|waiter| waiter.ticket != ticket);
    }
}
