//! One worker's side of a gate.
//!
//! While the gate is calm the worker admits on leased tokens and reports on its tick, so a
//! request costs no call into the host. Otherwise it reports every admission and every outcome.

use super::fair::{Claim, ESTABLISHED, Standing};
use super::traffic::{Flight, StreamId, Traffic};
use super::{Gate, Limits, Report, Verdict};
use crate::config::Queue;
use crate::host::Seconds;
use crate::measure::outcome::Outcome;
use crate::measure::samples::Samples;
use crate::request::digest::fingerprint;
use crate::store::{Key, Store};
use bytemuck::Zeroable;

/// The longest that a worker admits without a look at the gate.
const LEASE: Seconds = 0.05;

pub struct Lane {
    store: Store,
    key: Key,
    /// Keeps this gate's tags apart from other gates' in a client's slot.
    scope: u32,
    worker: u64,
    initial: Limits,
    slow_after: Seconds,
    traffic: Traffic,
    view: View,
    /// Whether the gate has yet to hear of something, or holds a report to be renewed.
    unsettled: bool,
}

/// The gate as last seen.
struct View {
    limits: Limits,
    load_elsewhere: f64,
    contended: bool,
    lease: f64,
    seen: Seconds,
}

/// A request at the gate.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub stream: StreamId,
    pub endpoint: u8,
    pub claim: Claim,
}

impl Lane {
    pub fn new(
        store: &Store,
        cluster: &str,
        worker: u64,
        initial: Limits,
        slow_after: Seconds,
    ) -> Self {
        let view =
            View { limits: initial, load_elsewhere: 0.0, contended: false, lease: 0.0, seen: 0.0 };
        let key = Gate::key(store, cluster);
        Self {
            store: store.clone(),
            scope: fingerprint(&key.bytes) as u32,
            key,
            worker,
            initial,
            slow_after,
            traffic: Traffic::default(),
            view,
            unsettled: false,
        }
    }

    /// Whether requests were lately being refused. An old view is renewed first.
    pub fn contended(&mut self, now: Seconds) -> bool {
        if now - self.view.seen > LEASE {
            self.sync(now, true, &mut |_| {});
        }
        self.view.contended
    }

    /// Reports to the gate, and applies `change` in the same swap.
    fn sync(
        &mut self,
        now: Seconds,
        take_lease: bool,
        change: &mut dyn FnMut(&mut Gate),
    ) -> Option<()> {
        let traffic = &self.traffic;
        let (load, in_flight) = (traffic.load(), traffic.in_flight);
        let report = Report {
            worker: self.worker,
            stamp: now,
            leased: 0.0,
            ages: traffic.ages(now),
            load,
            in_flight,
        };
        let (view, frontier) = Gate::update(&self.store, &self.key, &self.initial, now, |gate| {
            let previous = gate.reports.iter().position(|old| old.worker == self.worker);
            if let Some(previous) = previous.map(|index| gate.reports.swap_remove(index)) {
                gate.head.tokens += self.view.lease.min(previous.leased);
            }
            let load_elsewhere = gate.load();
            gate.reports.push(report);
            gate.head.samples.add(&traffic.samples);
            gate.head.frontier = gate.head.frontier.max(traffic.frontier);
            if gate.head.shares.born == 0.0 {
                gate.head.shares.born = now;
            }
            change(gate);

            let limits = gate.head.limits;
            // Each worker takes a small part of what is spare, so leases never leave another short.
            let share = gate.head.spare_tokens() / (2 * gate.reports.len() + 2) as f64;
            let lease = if take_lease && gate.is_calm(now) {
                share.min(limits.rate * LEASE).floor().max(0.0)
            } else {
                0.0
            };
            if let Some(own) = gate.reports.last_mut().filter(|_| lease.is_finite()) {
                own.leased = lease;
                gate.head.tokens -= lease;
            }
            gate.reports.retain(|report| report.in_flight > 0 || report.leased > 0.0);
            let contended = gate.head.shares.contended(now);
            (View { limits, load_elsewhere, contended, lease, seen: now }, gate.head.frontier)
        })?;
        self.unsettled = in_flight > 0 || view.lease > 0.0;
        self.view = view;
        self.traffic.frontier = frontier;
        self.traffic.samples = Samples::zeroed();
        Some(())
    }

    fn ticket(&self, stream: StreamId) -> u64 {
        self.worker ^ u64::from(stream)
    }

    /// The verdict, with the client's standing if shares came into it.
    /// `None` means that the update lost too many races.
    pub fn admit(
        &mut self,
        arrival: &Arrival,
        queue: Option<&Queue>,
        now: Seconds,
    ) -> Option<(Verdict, Option<Standing>)> {
        let claim = &arrival.claim;
        let mut decided = (Verdict::Admit, None);
        if self.view.lease >= claim.cost && now - self.view.seen <= LEASE {
            self.view.lease -= claim.cost;
        } else {
            let ticket = self.ticket(arrival.stream);
            let counts = self.traffic.will_count(claim.client, arrival.endpoint, &self.view.limits);
            self.sync(now, true, &mut |gate| {
                decided = if gate.admit_freely(claim, now) {
                    (Verdict::Admit, None)
                } else if let Some(queue) = queue {
                    (gate.enqueue(claim, ticket, queue, now), None)
                } else {
                    let (verdict, standing) = gate.admit_fairly(claim, now);
                    (verdict, Some(standing))
                };
                // Other workers must see this request before they decide on theirs.
                if let Some(own) = gate.reports.last_mut().filter(|_| decided.0 == Verdict::Admit) {
                    own.load += u32::from(counts);
                    own.in_flight += 1;
                }
            })?;
        }
        self.traffic.samples.counts.newcomers += f64::from(claim.attempts < ESTABLISHED);
        self.count(decided.0, claim.cost);
        Some(decided)
    }

    fn count(&mut self, verdict: Verdict, cost: f64) {
        let counts = &mut self.traffic.samples.counts;
        match verdict {
            Verdict::Admit => counts.admitted += cost,
            Verdict::OverLoad => counts.shed_for_load += 1.0,
            Verdict::QueueFull if self.view.limits.load.is_finite() => counts.shed_for_load += 1.0,
            Verdict::OverCeiling { .. } | Verdict::QueueFull => counts.shed_for_rate += 1.0,
            Verdict::Wait => {}
        }
        self.unsettled = true;
    }

    /// What has become of each of this worker's queued requests.
    pub fn poll_queue(&mut self, waiting: &[Arrival], now: Seconds) -> Vec<Verdict> {
        let tickets: Vec<u64> = waiting.iter().map(|arrival| self.ticket(arrival.stream)).collect();
        let mut verdicts = Vec::new();
        let polled = self.sync(now, false, &mut |gate| {
            gate.serve_queue(now);
            verdicts = tickets.iter().map(|ticket| gate.collect(*ticket)).collect();
        });
        verdicts.retain(|_| polled.is_some());
        for (verdict, arrival) in verdicts.iter().zip(waiting) {
            self.count(*verdict, arrival.claim.cost);
        }
        verdicts
    }

    pub fn leave_queue(&mut self, stream: StreamId, now: Seconds) {
        let ticket = self.ticket(stream);
        self.sync(now, false, &mut |gate| gate.leave_queue(ticket));
    }

    /// Notes a request that goes upstream.
    pub fn start(&mut self, arrival: &Arrival, now: Seconds) -> Flight {
        self.unsettled = true;
        let View { limits, load_elsewhere, .. } = &self.view;
        self.traffic.start(arrival, *load_elsewhere, limits, now)
    }

    pub fn finish(&mut self, stream: StreamId, flight: &Flight, outcome: Outcome, now: Seconds) {
        self.traffic.finish(stream, flight, outcome, &self.view.limits, self.slow_after, now);
        self.unsettled = true;
        if self.view.limits.load.is_finite() {
            self.sync(now, false, &mut |_| {});
        }
    }

    pub fn is_unsettled(&self) -> bool {
        self.unsettled
    }

    pub fn tick(&mut self, now: Seconds) {
        self.traffic.set_aside_held(self.view.limits.horizon, now);
        let in_use = self.traffic.samples.counts.admitted > 0.0;
        self.sync(now, in_use, &mut |_| {});
    }

    pub fn scope(&self) -> u32 {
        self.scope
    }
}
