//! The upstream: workers behind one FIFO queue, with time as an argument.
//!
//! It is never told that a client left, so an abandoned request still costs its work. Work is
//! timed from when a worker came free, not from when the caller next looked, so a driver with
//! a late timer takes nothing from the capacity.

use crate::{Kind, Service};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

/// Thrashing slows work by at most this factor, so that a queue left alone does drain.
const WORST_THRASH: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reply {
    pub at: f64,
    /// As given to [`Upstream::arrive`].
    pub token: usize,
    pub status: u16,
}

/// The heaps hold times as bits, which sort like the non-negative floats they stand for.
pub struct Upstream {
    service: Service,
    rng: SmallRng,
    now: f64,
    waiting: VecDeque<(usize, f64)>,
    busy_until: BinaryHeap<Reverse<u64>>,
    replies: BinaryHeap<Reverse<(u64, usize, u16)>>,
    /// What has been taken from the rate limit's bucket, and when that was last worked out.
    owed: (f64, f64),
}

impl Upstream {
    pub fn new(service: Service, seed: u64) -> Self {
        Self {
            service,
            // Inverted so that one seed can serve the schedule too without the two moving together.
            rng: SmallRng::seed_from_u64(!seed),
            now: 0.0,
            waiting: VecDeque::new(),
            busy_until: BinaryHeap::new(),
            replies: BinaryHeap::new(),
            owed: (0.0, 0.0),
        }
    }

    /// Takes a request. Its reply, even an immediate one, comes from [`Self::poll`].
    pub fn arrive(&mut self, now: f64, token: usize, kind: Kind) {
        self.advance(now);
        let phase = self.service.at(self.now);
        match kind {
            Kind::Held(time) => self.reply(self.now + time, token, 200),
            Kind::Fails => self.reply(self.now, token, 500),
            Kind::Fast => {
                self.reply(self.now + self.service.phases[0].service_time / 20.0, token, 200)
            }
            Kind::Normal | Kind::Costly(_) => {
                let full = self.busy() >= phase.workers
                    && phase.queue_bound.is_some_and(|bound| self.queue() >= bound);
                if full || !self.take_token() {
                    self.reply(self.now, token, 503);
                } else {
                    self.waiting.push_back((token, kind.cost()));
                    self.start_work();
                }
            }
        }
    }

    /// The next reply due by `now`. Call it until it gives none.
    pub fn poll(&mut self, now: f64) -> Option<Reply> {
        self.advance(now);
        let &Reverse((at, token, status)) = self.replies.peek()?;
        let at = f64::from_bits(at);
        (at <= now).then(|| {
            self.replies.pop();
            Reply { at, token, status }
        })
    }

    /// When to poll next, unless a request arrives first.
    pub fn next_event(&self) -> Option<f64> {
        let reply = self.replies.peek().map(|reply| f64::from_bits(reply.0.0));
        reply.into_iter().chain(self.next_change()).reduce(f64::min)
    }

    /// Requests waiting for a worker.
    pub fn queue(&self) -> usize {
        self.waiting.len()
    }

    /// Requests on a worker.
    pub fn busy(&self) -> usize {
        self.busy_until.len()
    }

    /// How far the rate limit's bucket is from full.
    pub fn tokens_owed(&self) -> f64 {
        let (owed, since) = self.owed;
        let limit = self.service.at(self.now).rate_limit;
        limit.map_or(0.0, |limit| (owed - (self.now - since) * limit.rate).max(0.0))
    }

    /// When a worker next comes free, or a new phase may add some.
    fn next_change(&self) -> Option<f64> {
        let free = self.busy_until.peek().map(|until| f64::from_bits(until.0));
        let phase =
            self.service.phases.iter().map(|phase| phase.start).find(|&start| start > self.now);
        free.into_iter().chain(phase).reduce(f64::min)
    }

    fn advance(&mut self, now: f64) {
        while let Some(time) = self.next_change().filter(|&time| time <= now) {
            self.now = time;
            if self.busy_until.peek() == Some(&Reverse(time.to_bits())) {
                self.busy_until.pop();
            }
            self.start_work();
        }
        self.now = self.now.max(now);
    }

    fn start_work(&mut self) {
        let phase = self.service.at(self.now);
        while self.busy() < phase.workers
            && let Some((token, cost)) = self.waiting.pop_front()
        {
            let thrash = 1.0 + phase.thrash * self.queue() as f64 / phase.workers as f64;
            let mean = phase.service_time * cost * thrash.min(WORST_THRASH);
            let work = mean * phase.spread(self.rng.sample(StandardNormal));
            let done = self.service.finish(self.now, work);
            let status = if self.rng.random_bool(phase.error_share) { 500 } else { 200 };
            self.busy_until.push(Reverse(done.to_bits()));
            self.reply(done + phase.delay, token, status);
        }
    }

    fn take_token(&mut self) -> bool {
        let Some(limit) = self.service.at(self.now).rate_limit else {
            return true;
        };
        let owed = self.tokens_owed();
        let allowed = owed + 1.0 <= limit.burst;
        self.owed = (owed + f64::from(allowed), self.now);
        allowed
    }

    fn reply(&mut self, at: f64, token: usize, status: u16) {
        self.replies.push(Reverse((at.to_bits(), token, status)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Phase, RateLimit};

    const EXACT: Phase = Phase { sigma: 0.0, ..Phase::healthy(1, 1.0) };

    /// The time and status of each reply, in the order sent, when all are sent at time zero.
    fn answers(service: Service, kinds: &[Kind]) -> Vec<(f64, u16)> {
        let mut upstream = Upstream::new(service, 1);
        for (token, &kind) in kinds.iter().enumerate() {
            upstream.arrive(0.0, token, kind);
        }
        let mut replies = Vec::new();
        while let Some(now) = upstream.next_event() {
            replies.extend(upstream.poll(now));
        }
        replies.sort_by_key(|reply| reply.token);
        replies.iter().map(|reply| (reply.at, reply.status)).collect()
    }

    fn times(service: Service, count: usize) -> Vec<f64> {
        answers(service, &vec![Kind::Normal; count]).iter().map(|answer| answer.0).collect()
    }

    #[test]
    fn only_work_waits_for_a_worker() {
        let kinds = [Kind::Costly(3.0), Kind::Normal, Kind::Held(0.5), Kind::Fails, Kind::Fast];
        assert_eq!(
            answers(Service::steady(Phase { delay: 10.0, ..EXACT }), &kinds),
            [(13.0, 200), (14.0, 200), (0.5, 200), (0.0, 500), (0.05, 200)]
        );
    }

    #[test]
    fn a_change_of_capacity_applies_to_requests_already_queued() {
        let during = |phase| times(Service::pulse(EXACT, phase, &(1.0..5.0)), 4);
        assert_eq!(during(Phase { service_time: 2.0, ..EXACT }), [1.0, 3.0, 5.0, 6.0]);
        assert_eq!(during(Phase { workers: 0, ..EXACT }), [1.0, 6.0, 7.0, 8.0]);
        assert_eq!(during(Phase { workers: 3, ..EXACT }), [1.0, 2.0, 2.0, 2.0]);
    }

    #[test]
    fn pauses_and_thrashing_slow_the_work() {
        let pauses = vec![0.5..1.0, 1.25..2.0];
        assert_eq!(times(Service { pauses, ..Service::steady(EXACT) }, 2), [2.25, 3.25]);
        assert_eq!(times(Service::steady(Phase { thrash: 0.5, ..EXACT }), 4), [1.0, 3.0, 4.5, 5.5]);
    }

    #[test]
    fn a_full_queue_or_an_empty_bucket_answers_503_at_once() {
        let rate_limit = Some(RateLimit { rate: 1.0, burst: 2.0 });
        for phase in [Phase { queue_bound: Some(1), ..EXACT }, Phase { rate_limit, ..EXACT }] {
            assert_eq!(
                answers(Service::steady(phase), &[Kind::Normal; 3]),
                [(1.0, 200), (2.0, 200), (0.0, 503)]
            );
        }
    }

    #[test]
    fn throughput_is_the_stated_capacity_however_late_it_is_polled() {
        let service = Service::steady(Phase::healthy(12, 0.02));
        assert!((service.capacity(&(0.0..10.0)) - 600.0).abs() < 1e-6);
        let mut upstream = Upstream::new(service, 1);
        (0..10_000).for_each(|token| upstream.arrive(0.0, token, Kind::Normal));
        let answered = std::iter::from_fn(|| upstream.poll(10.0)).count();
        assert!((5920..6080).contains(&answered), "{answered}");
    }
}
