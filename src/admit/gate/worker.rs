//! One worker's side of a gate.
//!
//! A request to an endpoint that no bound covers is admitted on prepaid tokens and reported on the
//! tick, so it costs no call into the host. Under a bound, each admission and each end is a swap.

use super::fair::{Applicant, Clocks, EPISODE_GAP};
use super::limits::{Limits, Published};
use super::newcomers::{Familiarity, REGULAR};
use super::queue::{Queue, Rules, Ticket, Verdict};
use super::{CEILING, Gate, QUEUES, Report, ceiling};
use crate::config::{Config, Queue as Smoothing};
use crate::measure::endpoints::EndpointId;
use crate::measure::flights::{Flight, Flights, MAX_BOUNDS, Profile, StreamId};
use crate::measure::samples::Samples;
use crate::request::digest::fingerprint;
use crate::store::{Key, Store};
use crate::units::{Seconds, Tokens, requests, seconds};
use bytemuck::Zeroable;

/// The longest that a worker admits without a look at the limits and the gate.
const FRESH: Seconds = seconds(0.05);

/// The tags in a client's slot: at the ceiling, and under the bound that covers the request.
#[derive(Clone, Copy, Default)]
pub struct Tags {
    pub ceiling: Option<f64>,
    pub bound: Option<f64>,
}

/// What became of a request that has just come.
#[derive(Clone, Copy)]
pub struct Entry {
    pub verdict: Verdict,
    pub ticket: Ticket,
    /// The queue that it went through, if any.
    pub queue: Option<usize>,
    /// Its client's tag at the ceiling and what to add to that, if shares came into it.
    pub ceiling_tag: Option<(f64, f64)>,
}

pub struct WorkerGate {
    store: Store,
    gate_key: Key,
    limits_key: Key,
    samples_key: Key,
    /// Keeps this gate's tags and endpoints apart from other gates'.
    pub scope: u32,
    worker: u64,
    /// What other workers ring to have this one look at its queues. Zero until it has had one.
    pub doorbell: u32,
    initial: Limits,
    smoothing: Option<Smoothing>,
    published: Published,
    read: Seconds,
    pub flights: Flights,
    queues: [Queue; QUEUES],
    /// The gate as last seen, and what it was last told.
    clocks: [Clocks; QUEUES],
    prepaid: Tokens,
    synced: Seconds,
    contended: Seconds,
    places: [u32; MAX_BOUNDS],
    /// Whether the gate holds a report that must be renewed or withdrawn.
    reported: bool,
    /// Whether the controller has yet to hear of something.
    unsettled: bool,
}

impl WorkerGate {
    pub fn new(store: &Store, cluster: &str, worker: u64, config: &Config) -> Self {
        let (gate_key, initial) = (Gate::key(store, cluster), Limits::initial(config));
        Self {
            store: store.clone(),
            scope: fingerprint(&gate_key.bytes) as u32,
            gate_key,
            limits_key: Published::key(store, cluster),
            samples_key: Samples::key(store, cluster),
            worker,
            doorbell: 0,
            initial,
            smoothing: config.queue.clone().filter(|_| !config.shadow),
            published: initial.into(),
            read: Seconds::ZERO,
            flights: Flights::new(config.adapt.slow_after()),
            queues: Default::default(),
            clocks: Default::default(),
            prepaid: Tokens::ZERO,
            synced: Seconds::ZERO,
            contended: -Seconds::INFINITY,
            places: [0; MAX_BOUNDS],
            reported: false,
            unsettled: false,
        }
    }

    /// Reads the limits again if they are old.
    pub fn freshen(&mut self, now: Seconds) {
        if now - self.read > FRESH {
            self.refresh(true, now);
        }
    }

    pub fn profile(&self, endpoint: EndpointId) -> Profile {
        self.published.profile(endpoint)
    }

    /// Whether requests have lately had to wait or been refused.
    pub fn is_contended(&self, now: Seconds) -> bool {
        now - self.contended < EPISODE_GAP
    }

    /// Whether a request that comes now may have to wait.
    pub fn may_queue(&self) -> bool {
        self.smoothing.is_some() || self.published.limits.has_bounds()
    }

    pub fn is_queueing(&self) -> bool {
        self.queues.iter().any(|queue| !queue.tickets.is_empty())
    }

    pub fn is_unsettled(&self) -> bool {
        self.unsettled || self.reported
    }

    /// Virtual time in a queue, as last seen.
    pub fn time(&mut self, queue: usize, applicant: &Applicant) -> f64 {
        self.clocks.get_mut(queue).map_or(0.0, |clocks| clocks.of(applicant.priority).time)
    }

    /// Reads the limits, and reports to the gate unless there is nothing to agree on.
    fn refresh(&mut self, prepay: bool, now: Seconds) {
        self.read = now;
        self.published =
            Published::read(&self.store, &self.limits_key, now).unwrap_or(self.initial.into());
        self.flights.review(self.worker, |endpoint| self.published.profile(endpoint), now);
        let limits = &self.published.limits;
        let is_first = self.synced == Seconds::ZERO;
        if limits.rate.is_finite() || limits.has_bounds() || self.reported || is_first {
            self.sync(prepay, now, &mut |_, _, _| {});
        } else {
            (self.prepaid, self.synced) = (Tokens::INFINITY, now);
        }
    }

    /// Applies `change` to the gate, this worker's queues and its places, and reports them in the
    /// same swap. False means that it lost too many races, and that nothing has changed.
    fn sync(&mut self, prepay: bool, now: Seconds, change: &mut Change) -> bool {
        let (limits, smoothing) = (&self.published.limits, self.smoothing.as_ref());
        let mut after = None;
        let stored = Gate::update(&self.store, &self.gate_key, limits, now, &mut |gate| {
            let own = gate.reports.iter().position(|report| report.worker == self.worker);
            if let Some(own) = own.map(|index| gate.reports.swap_remove(index)) {
                gate.head.bucket.tokens += self.prepaid.min(own.prepaid);
            }
            let mut local = Local { queues: self.queues.clone(), places: self.flights.places };
            change(gate, &mut local, &|index| Rules { index, limits, smoothing });

            let (worker, doorbell) = (self.worker, self.doorbell);
            let mut report = Report { worker, doorbell, stamp: now, ..Report::zeroed() };
            let rules = (0..QUEUES).map(|index| Rules { index, limits, smoothing });
            for ((part, queue), rules) in
                report.parts.iter_mut().zip(&local.queues).zip(rules.clone())
            {
                *part = queue.part(local.in_flight(rules.index), gate, &rules);
            }
            // Each worker takes a small part of what is spare, so that none leaves another short.
            let share = gate.head.bucket.spare(limits, now) / (2 * gate.reports.len() + 4) as f64;
            let waiting = report.parts[CEILING].waiting + gate.waiting(CEILING) > 0;
            let prepaid = match prepay && !waiting || !limits.rate.is_finite() {
                true => Tokens::new(share.min(limits.rate * FRESH).0.floor().max(0.0)),
                false => Tokens::ZERO,
            };
            if prepaid.is_finite() {
                report.prepaid = prepaid;
                gate.head.bucket.tokens -= prepaid;
            }
            let reported = report.prepaid > Tokens::ZERO
                || report.parts.iter().any(|part| part.in_flight + part.waiting > 0);
            gate.reports.extend(reported.then_some(report));
            let doorbells: Vec<u32> = rules.filter_map(|rules| gate.next_worker(&rules)).collect();
            let contended = gate.all_waiting() > 0 || gate.head.bucket.is_contended(now);
            let clocks = gate.head.queues.map(|shared| shared.clocks);
            after = Some((local, prepaid, reported, doorbells, contended, clocks));
        });
        let Some((local, prepaid, reported, doorbells, contended, clocks)) =
            after.filter(|_| stored)
        else {
            return false;
        };
        (self.queues, self.places) = (local.queues, local.places);
        (self.prepaid, self.reported, self.clocks, self.synced) = (prepaid, reported, clocks, now);
        if contended {
            self.contended = now;
        }
        doorbells.into_iter().filter(|bell| *bell != 0).for_each(|bell| self.store.host.ring(bell));
        true
    }

    /// Decides on a request that has just come. `None` means that it lost too many races.
    pub fn enter(&mut self, ticket: Ticket, tags: Tags, now: Seconds) -> Option<Entry> {
        let counts = &mut self.flights.seen.totals.counts;
        counts.demanded += ticket.cost;
        counts.newcomers += requests((ticket.applicant.attempts < REGULAR).into());
        self.unsettled = true;
        let verdict = Verdict::Admit;
        let mut entry = Entry { verdict, ticket, queue: None, ceiling_tag: None };
        let unbounded = ticket.profile.bound().is_none();
        if unbounded && self.prepaid >= ticket.cost && now - self.synced <= FRESH {
            self.prepaid -= ticket.cost;
        } else {
            let arrived = entry;
            self.sync(true, now, &mut |gate, local, rules| {
                entry = arrived;
                decide(&mut entry, tags, gate, local, rules, now);
            })
            .then_some(())?;
        }
        self.note(&entry.ticket, entry.verdict, now);
        Some(entry)
    }

    /// At most so many of the waiting requests whose wait is over, each with its queue.
    pub fn serve(&mut self, most: usize, now: Seconds) -> Vec<(Ticket, Verdict, usize)> {
        let mut left = Vec::new();
        let served = self.sync(false, now, &mut |gate, local, rules| {
            left.clear();
            for index in 0..QUEUES {
                local
                    .queues
                    .iter_mut()
                    .skip(index)
                    .take(1)
                    .for_each(|queue| queue.mark_the_late(&rules(index), now));
                while left.len() < most
                    && let Some((ticket, verdict)) = local.next(gate, &rules(index), None, now)
                {
                    left.push((ticket, verdict, index));
                }
            }
        });
        left.retain(|_| served);
        left.iter().for_each(|(ticket, verdict, _)| self.note(ticket, *verdict, now));
        left
    }

    fn note(&mut self, ticket: &Ticket, verdict: Verdict, now: Seconds) {
        let counts = &mut self.flights.seen.totals.counts;
        let bounded = ticket.profile.bound().is_some();
        match verdict {
            Verdict::Admit => self.start(ticket, now),
            Verdict::Wait => {}
            Verdict::OverBound | Verdict::QueueFull if bounded => {
                counts.refused_by_bound += requests(1.0)
            }
            _ => counts.refused_by_ceiling += requests(1.0),
        }
    }

    /// Notes a request that goes upstream.
    pub fn start(&mut self, ticket: &Ticket, now: Seconds) {
        let profile = self.published.profile(ticket.profile.endpoint);
        let mut flight = Flight::new(profile, ticket.body_bytes.is_some(), now);
        let known = ticket.applicant.attempts >= REGULAR;
        flight.client = if known { ticket.applicant.client as u32 | 1 } else { 0 };
        flight.cost = ticket.cost;
        self.flights.start(ticket.stream, flight);
        self.unsettled = true;
    }

    /// A waiting request's client has hung up.
    pub fn withdraw(&mut self, stream: StreamId, now: Seconds) {
        if self.queues.iter_mut().any(|queue| queue.withdraw(stream)) {
            self.sync(false, now, &mut |_, _, _| {});
        }
    }

    /// A client's tag in a queue has moved to `tag`, by `step`.
    pub fn retag(&mut self, queue: usize, ticket: &Ticket, tag: f64, step: f64, now: Seconds) {
        if let Some(queue) = self.queues.get_mut(queue) {
            queue.retag(&ticket.applicant, tag);
        }
        if ticket.familiarity == Familiarity::Stranger {
            self.sync(true, now, &mut |gate, _, _| {
                if let Some(shared) = gate.head.queues.get_mut(queue) {
                    shared.clocks.of(ticket.applicant.priority).charge(ticket.familiarity, step);
                }
            });
        }
    }

    /// Call it after changing `flights`: other workers must hear at once of a place that is free.
    pub fn report_places(&mut self, now: Seconds) {
        self.unsettled = true;
        if self.flights.places != self.places {
            self.sync(true, now, &mut |_, _, _| {});
        }
    }

    pub fn tick(&mut self, now: Seconds) {
        self.refresh(self.flights.seen.totals.counts.admitted > Tokens::ZERO, now);
        self.flights.seen.send(&self.store, &self.samples_key, self.worker);
        self.unsettled = !self.flights.is_empty();
    }
}

type RulesOf<'a> = dyn Fn(usize) -> Rules<'a> + 'a;
type Change<'a> = dyn for<'b> FnMut(&mut Gate, &mut Local, &RulesOf<'b>) + 'a;

/// A copy of what a swap may change in this worker, as the swap may have to be tried again.
struct Local {
    queues: [Queue; QUEUES],
    places: [u32; MAX_BOUNDS],
}

impl Local {
    fn in_flight(&self, queue: usize) -> u32 {
        self.places.get(queue).copied().unwrap_or(0)
    }

    /// Takes out the next request to leave a queue; with `only`, provided that it is that one.
    fn next(
        &mut self,
        gate: &mut Gate,
        rules: &Rules,
        only: Option<StreamId>,
        now: Seconds,
    ) -> Option<(Ticket, Verdict)> {
        let in_flight = self.in_flight(rules.index);
        let queue = self.queues.get_mut(rules.index)?;
        let (index, verdict) = queue.next(gate, rules, in_flight, now)?;
        queue.tickets.get(index).filter(|ticket| only.is_none_or(|only| only == ticket.stream))?;
        if let (Verdict::Admit, Some(places)) = (verdict, self.places.get_mut(rules.index)) {
            *places += u32::from(rules.bound().is_some());
        }
        Some((queue.leave(index, verdict, gate, rules.index), verdict))
    }
}

/// Takes a request that has just come past the ceiling, and then through its queue if it has one.
fn decide(
    entry: &mut Entry,
    tags: Tags,
    gate: &mut Gate,
    local: &mut Local,
    rules: &RulesOf,
    now: Seconds,
) {
    let Rules { limits, smoothing, .. } = rules(CEILING);
    let Entry { ticket, .. } = entry;
    let (applicant, cost) = (ticket.applicant, ticket.cost);
    let queued = gate.waiting(CEILING) > 0 || !local.queues[CEILING].tickets.is_empty();
    let plentiful = !queued && gate.head.bucket.spare(limits, now) >= cost;
    entry.queue = ticket.profile.bound().or(smoothing.filter(|_| !plentiful).map(|_| CEILING));
    if !plentiful || entry.queue.is_some() {
        ticket.familiarity = gate.head.newcomers.classify(&applicant, limits.newcomers, now);
    }
    let by_tokens = cost.0 / applicant.weight;
    if !plentiful {
        let [.., shared] = &mut gate.head.queues;
        shared.clocks.advance(now);
        ticket.tag = shared.clocks.of(applicant.priority).tag(&applicant, tags.ceiling, by_tokens);
        ticket.step = by_tokens;
        if smoothing.is_none() {
            entry.ceiling_tag = Some((ticket.tag, 0.0));
            let merit =
                ceiling::merit(&applicant, ticket.familiarity, ticket.tag, &mut shared.clocks);
            if let Err(wait) = gate.head.bucket.check(&applicant, merit, cost, limits, now) {
                entry.verdict = Verdict::OverCeiling { wait };
                return;
            }
            shared.clocks.of(applicant.priority).serve(ticket.familiarity, ticket.tag, by_tokens);
            entry.ceiling_tag = Some((ticket.tag, by_tokens));
        }
    }
    let Some((index, queue)) =
        entry.queue.and_then(|index| Some((index, local.queues.get_mut(index)?)))
    else {
        gate.head.bucket.tokens -= cost;
        return;
    };
    if index != CEILING {
        ticket.step = ticket.profile.usual.0 / applicant.weight;
        ticket.tag =
            gate.clocks(index).of(applicant.priority).tag(&applicant, tags.bound, ticket.step);
    }
    queue.retag(&applicant, ticket.tag);
    queue.push(*ticket);
    let decided = local.next(gate, &rules(index), Some(ticket.stream), now);
    (entry.ticket, entry.verdict) = decided.unwrap_or((*ticket, Verdict::Wait));
}
