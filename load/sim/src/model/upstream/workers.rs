//! One pool at work: its queue, and the jobs on its workers.

use super::{Replies, Stage};
use crate::model::{Body, Job, Order, Pool};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

/// Thrashing slows work by at most this factor, so that a queue left alone does drain.
const WORST_THRASH: f64 = 5.0;
/// The part of a generated answer's work that comes before its headers.
const BEFORE_FIRST_TOKEN: f64 = 0.02;

/// Every running job advances at one speed, so a single count of progress times them all.
pub(super) struct Workers {
    pool: Pool,
    rng: SmallRng,
    now: f64,
    /// The work that a job running since time zero would have done.
    progress: f64,
    waiting: VecDeque<(usize, Job)>,
    running: BinaryHeap<Reverse<Running>>,
    /// What has been taken from the rate limit's bucket, and when that was last worked out.
    owed: (f64, f64),
    /// When a job next ends or the speed changes.
    pub due: f64,
}

/// Lengths of time are held as bits, which sort like the non-negative floats they stand for.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Running {
    done_at_progress: u64,
    token: usize,
    status: u16,
    delay: u64,
    trailing: u64,
    headers_sent: bool,
}

impl Workers {
    pub fn new(pool: Pool, seed: u64) -> Self {
        Self {
            pool,
            rng: SmallRng::seed_from_u64(seed),
            now: 0.0,
            progress: 0.0,
            waiting: VecDeque::new(),
            running: BinaryHeap::new(),
            owed: (0.0, 0.0),
            due: f64::INFINITY,
        }
    }

    /// Jobs on a worker, and jobs beyond those.
    pub fn load(&self) -> (usize, usize) {
        let busy = match self.pool.order {
            Order::SharedCpu => self.running.len().min(self.pool.at(self.now).workers),
            _ => self.running.len(),
        };
        (busy, self.running.len() + self.waiting.len() - busy)
    }

    pub fn arrive(&mut self, now: f64, token: usize, job: Job, replies: &mut Replies) {
        self.run_until(now, replies);
        self.move_to(now.max(self.now));
        let phase = self.pool.at(self.now);
        let (busy, queue) = self.load();
        let full = busy >= phase.workers && phase.queue_bound.is_some_and(|bound| queue >= bound);
        if full || !self.take_token() {
            replies.push(self.now, token, Stage::WorkDone, 503);
            replies.answer(self.now, token, 503, 0.0);
        } else {
            self.waiting.push_back((token, job));
        }
        self.start_work(replies);
    }

    pub fn run_until(&mut self, now: f64, replies: &mut Replies) {
        while self.due <= now {
            let a_job_ends = self.next_end() <= self.due;
            self.move_to(self.due);
            if a_job_ends && let Some(Reverse(job)) = self.running.pop() {
                self.finish(&job, replies);
            }
            self.start_work(replies);
        }
    }

    fn finish(&self, job: &Running, replies: &mut Replies) {
        let at = self.now + f64::from_bits(job.delay);
        replies.push(self.now, job.token, Stage::WorkDone, job.status);
        if job.headers_sent {
            replies.push(at, job.token, Stage::End, job.status);
        } else {
            replies.answer(at, job.token, job.status, f64::from_bits(job.trailing));
        }
    }

    fn speed(&self) -> f64 {
        if self.pool.is_paused(self.now) {
            0.0
        } else if self.pool.order == Order::SharedCpu {
            self.load().0 as f64 / self.running.len().max(1) as f64
        } else {
            1.0
        }
    }

    fn move_to(&mut self, time: f64) {
        self.progress += self.speed() * (time - self.now);
        self.now = time;
    }

    fn next_end(&self) -> f64 {
        self.running.peek().map_or(f64::INFINITY, |Reverse(job)| {
            let left = f64::from_bits(job.done_at_progress) - self.progress;
            if left > 0.0 { self.now + left / self.speed() } else { self.now }
        })
    }

    fn start_work(&mut self, replies: &mut Replies) {
        let phase = self.pool.at(self.now);
        while (self.running.len() < phase.workers || self.pool.order == Order::SharedCpu)
            && let Some((token, job)) = self.next_waiting()
        {
            let thrash = 1.0 + phase.thrash * self.load().1 as f64 / phase.workers as f64;
            let work = job.time * phase.slowdown * thrash.min(WORST_THRASH);
            let fails = job.fails || self.rng.random_bool(phase.error_share);
            let status = if fails { 500 } else { 200 };
            let headers_sent = job.body == Body::Generated && !fails;
            if headers_sent {
                replies.push(self.now + work * BEFORE_FIRST_TOKEN, token, Stage::Headers, status);
            }
            self.running.push(Reverse(Running {
                done_at_progress: (self.progress + work).to_bits(),
                token,
                status,
                delay: phase.delay.to_bits(),
                trailing: job.trailing().to_bits(),
                headers_sent,
            }));
        }
        self.due = self.next_end().min(self.pool.next_change(self.now));
    }

    fn next_waiting(&mut self) -> Option<(usize, Job)> {
        if self.pool.order == Order::Random && !self.waiting.is_empty() {
            return self.waiting.swap_remove_back(self.rng.random_range(0..self.waiting.len()));
        }
        self.waiting.pop_front()
    }

    fn take_token(&mut self) -> bool {
        let Some(limit) = self.pool.at(self.now).rate_limit else {
            return true;
        };
        let (owed, since) = self.owed;
        let owed = (owed - (self.now - since) * limit.rate).max(0.0);
        let allowed = owed + 1.0 <= limit.burst;
        self.owed = (owed + f64::from(allowed), self.now);
        allowed
    }
}
