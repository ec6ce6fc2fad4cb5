//! The upstream: pools of workers, with time as an argument.
//!
//! It is never told that a client left, so an abandoned request still costs its work. Work is
//! timed from when a worker came free, not from when the caller next looked, so a driver with
//! a late timer takes nothing from the capacity.

#[cfg(test)]
mod tests;
mod workers;

use crate::model::{Job, Pool};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use workers::Workers;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reply {
    pub at: f64,
    /// As given to [`Upstream::arrive`].
    pub token: usize,
    pub stage: Stage,
    pub status: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The job has left its pool. No proxy can see this.
    WorkDone,
    Headers,
    End,
}

/// Times are held as bits, which sort like the non-negative floats they stand for.
#[derive(Default)]
struct Replies(BinaryHeap<Reverse<(u64, usize, Stage, u16)>>);

impl Replies {
    fn push(&mut self, at: f64, token: usize, stage: Stage, status: u16) {
        self.0.push(Reverse((at.to_bits(), token, stage, status)));
    }

    /// Only a successful answer has a body that lasts.
    fn answer(&mut self, at: f64, token: usize, status: u16, trailing: f64) {
        self.push(at, token, Stage::Headers, status);
        self.push(if status == 200 { at + trailing } else { at }, token, Stage::End, status);
    }

    fn next(&self) -> f64 {
        self.0.peek().map_or(f64::INFINITY, |reply| f64::from_bits(reply.0.0))
    }
}

pub struct Upstream {
    pools: Vec<Workers>,
    replies: Replies,
}

impl Upstream {
    pub fn new(pools: &[Pool], seed: u64) -> Self {
        // Inverted so that one seed can serve the schedule too without the two moving together.
        let workers = |(pool, nth): (&Pool, u64)| Workers::new(pool.clone(), !seed ^ (nth << 32));
        Self { pools: pools.iter().zip(0..).map(workers).collect(), replies: Replies::default() }
    }

    /// Takes a complete request. Its reply, even an immediate one, comes from [`Self::poll`].
    pub fn arrive(&mut self, now: f64, token: usize, job: Job) {
        if let Some(pool) = job.pool.and_then(|pool| self.pools.get_mut(pool)) {
            pool.arrive(now, token, job, &mut self.replies);
        } else {
            let status = if job.fails { 500 } else { 200 };
            self.replies.answer(now + job.time, token, status, job.trailing());
        }
    }

    /// The next reply due by `now`. Call it until it gives none.
    pub fn poll(&mut self, now: f64) -> Option<Reply> {
        for pool in &mut self.pools {
            pool.run_until(now, &mut self.replies);
        }
        if self.replies.next() > now {
            return None;
        }
        let Reverse((at, token, stage, status)) = self.replies.0.pop()?;
        Some(Reply { at: f64::from_bits(at), token, stage, status })
    }

    /// When to poll next, unless a request arrives first.
    pub fn next_event(&self) -> Option<f64> {
        let next = self.pools.iter().map(|pool| pool.due).fold(self.replies.next(), f64::min);
        next.is_finite().then_some(next)
    }

    /// For each pool, the requests on a worker and those beyond that.
    pub fn loads(&self) -> Vec<(usize, usize)> {
        self.pools.iter().map(Workers::load).collect()
    }
}
