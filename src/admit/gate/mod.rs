//! A gate admits requests to one upstream: under its ceiling, and under its bounds on requests in flight.
//!
//! Its record in shared data holds only what the workers must agree on. Waiting requests stay with
//! their worker, which reports the best and the worst of each queue; that is enough to keep one order.

mod ceiling;
pub mod fair;
pub mod limits;
pub mod newcomers;
pub mod queue;
pub mod worker;

use crate::measure::flights::MAX_BOUNDS;
use crate::measure::samples::WORKER_SILENT;
use crate::store::{Key, Kind, Record, Store, take};
use crate::units::{Requests, Seconds, Tokens, requests, seconds};
use bytemuck::{Pod, Zeroable};
use ceiling::Bucket;
use fair::{Clocks, Rank};
use limits::{Bound, Limits};
use newcomers::Newcomers;

const GATE: Kind = Kind { name: "gate", upgrades: &[keep_the_bucket] };

/// There is a queue for each bound, and a last one for the ceiling alone.
pub const QUEUES: usize = MAX_BOUNDS + 1;
pub const CEILING: usize = MAX_BOUNDS;

/// A worker with waiting requests reports every few milliseconds. Nobody waits behind one this late.
const WORKER_STALLED: Seconds = seconds(0.05);

/// One worker's part of one queue.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Part {
    in_flight: u32,
    waiting: u32,
    best: Rank,
    worst: Rank,
}

/// A worker reports totals, never steps, so nothing can leak.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Report {
    worker: u64,
    stamp: Seconds,
    /// Tokens it holds, to spend without asking.
    prepaid: Tokens,
    doorbell: u32,
    /// Not zero if that has been rung since this report.
    rung: u32,
    parts: [Part; QUEUES],
}

/// What the workers share of one queue.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Shared {
    clocks: Clocks,
    /// The time that places have stood empty, less the time spent over a fractional limit.
    credit: Seconds,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    bucket: Bucket,
    newcomers: Newcomers,
    queues: [Shared; QUEUES],
}

pub struct Gate {
    head: Head,
    reports: Vec<Report>,
}

/// Version 1 began with nine numbers of limits, which the controller publishes anew, then the
/// bucket. The rest was about requests in flight, which their own workers follow to the end.
fn keep_the_bucket(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let mut record = Record::<Head, Report>::empty();
    take::<[f64; 9]>(&mut bytes)?;
    (record.head.bucket.tokens, record.head.bucket.refilled) =
        (take(&mut bytes)?, take(&mut bytes)?);
    Some(record.encode())
}

impl Gate {
    pub fn key(store: &Store, cluster: &str) -> Key {
        store.key(&GATE, cluster.as_bytes())
    }

    pub fn read(store: &Store, key: &Key, limits: &Limits, now: Seconds) -> Self {
        let Record::<_, _> { head, first, .. } = store.read(key);
        let mut gate = Self { head, reports: first };
        gate.advance(limits, now);
        gate
    }

    /// Brings the gate up to `now` and applies `change`. False means that it lost too many races.
    fn update(
        store: &Store,
        key: &Key,
        limits: &Limits,
        now: Seconds,
        change: &mut dyn FnMut(&mut Self),
    ) -> bool {
        let updated = store.update(key, |record: &mut Record<Head, Report>| {
            let mut gate = Self { head: record.head, reports: std::mem::take(&mut record.first) };
            gate.advance(limits, now);
            change(&mut gate);
            (record.head, record.first) = (gate.head, gate.reports);
        });
        updated.is_some()
    }

    fn advance(&mut self, limits: &Limits, now: Seconds) {
        self.reports.retain(|report| now - report.stamp < WORKER_SILENT);
        for report in self.reports.iter_mut().filter(|report| now - report.stamp > WORKER_STALLED) {
            report.parts.iter_mut().for_each(|part| part.waiting = 0);
        }
        let elapsed = (now - self.head.bucket.refilled).max(Seconds::ZERO);
        for (queue, bound) in limits.bounds.iter().enumerate().filter(|(_, it)| it.is_in_use()) {
            let empty = bound.limit - self.in_flight(queue);
            if let Some(shared) = self.head.queues.get_mut(queue) {
                // Up to one request's worth, so that neither a lull nor a drain is made up for.
                shared.credit = (shared.credit + elapsed * empty.0).within(-bound.turn, bound.turn);
                shared.clocks.advance(now);
            }
        }
        self.head.newcomers.start(now);
        self.head.bucket.refill(limits, self.prepaid(), now);
    }

    fn parts(&self, queue: usize) -> impl Iterator<Item = &Part> {
        self.reports.iter().filter_map(move |report| report.parts.get(queue))
    }

    pub fn in_flight(&self, queue: usize) -> Requests {
        requests(self.parts(queue).map(|part| f64::from(part.in_flight)).sum())
    }

    pub fn waiting(&self, queue: usize) -> u32 {
        self.parts(queue).map(|part| part.waiting).fold(0, u32::saturating_add)
    }

    fn all_waiting(&self) -> u32 {
        (0..QUEUES).map(|queue| self.waiting(queue)).fold(0, u32::saturating_add)
    }

    /// The requests that wait for this cluster, in all queues.
    pub fn queued(store: &Store, cluster: &str, now: Seconds) -> u32 {
        Self::read(store, &Self::key(store, cluster), &Limits::zeroed(), now).all_waiting()
    }

    fn prepaid(&self) -> Tokens {
        self.reports.iter().map(|report| report.prepaid).sum()
    }

    /// The share of the ceiling's burst that is spent.
    pub fn burst_used(&self, limits: &Limits) -> f64 {
        let left = (self.head.bucket.tokens + self.prepaid()) / limits.burst;
        if left.is_nan() { 0.0 } else { 1.0 - left }
    }

    /// How many more requests the bound lets in now.
    fn room(&self, queue: usize, bound: Option<&Bound>) -> Requests {
        let (Some(bound), Some(shared)) = (bound, self.head.queues.get(queue)) else {
            return Requests::INFINITY;
        };
        let limit = bound.limit.0;
        requests(if shared.credit >= Seconds::ZERO { limit.ceil() } else { limit.floor() })
            - self.in_flight(queue)
    }
}
