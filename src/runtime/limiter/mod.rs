//! One worker's limiter: it follows each request from its headers to its end.

mod bills;
mod charge;
mod decide;
mod follow;
mod gates;
mod orders;
mod redirect;
mod shares;

pub use crate::admit::decision::{Decision, Reason, Ruling};
pub use crate::admit::reply::Reply;
pub use crate::admit::reply::quota_headers::HeaderList;
pub use crate::measure::flights::StreamId;

use crate::admit::decision::{Counters, Owner};
use crate::admit::gate::queue::Ticket;
use crate::admit::orders::Orders;
use crate::admit::quota::{self, Table};
use crate::admit::terms::Classifier;
use crate::config::Config;
use crate::fleet::Reporter;
use crate::measure::endpoints::Endpoints;
use crate::measure::heavy::{self, Sketch};
use crate::measure::last_frame::Tail;
use crate::request::Protocol;
use crate::request::digest::Secret;
use crate::store::Store;
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};
use bills::Bills;
use charge::Charge;
use gates::Gates;
use hashbrown::HashMap;
use std::sync::Arc;

/// This many bearer tokens in a row with no verified claim is a mistake in the set-up.
const UNRESOLVED_CLAIMS: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Continue(Ruling),
    /// The request is queued; a later tick says what became of it.
    Pause,
    Reject(Reply),
}

/// A request that is waiting or in flight.
struct Stream {
    charge: Charge,
    /// Its charges under a rule and limits in shadow mode.
    trials: Vec<Charge>,
    ticket: Ticket,
    gate: usize,
    /// The time in flight that its client's share has been charged for.
    billed: Seconds,
    /// What it counts as if it is let through.
    ruling: Ruling,
    /// What it counts under.
    owner: Owner,
    /// It follows an internal redirect, and the request that led to it has been counted.
    redirected: bool,
    protocol: Protocol,
    /// Kept only if the protocol ends its body with a status.
    tail: Tail,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Sent,
    Responding,
    /// The upstream is done with it, but it still counts towards its client's `max_in_flight`.
    Finished,
}

impl Stream {
    fn charges(&mut self) -> impl Iterator<Item = &mut Charge> {
        std::iter::once(&mut self.charge).chain(&mut self.trials)
    }
}

pub struct Limiter {
    store: Store,
    classifier: Classifier,
    secret: Secret,
    orders: Orders,
    /// When the next block ends.
    blocks_change: Seconds,
    /// An operator's command waits to be carried out.
    pub has_command: bool,
    table: Table,
    gates: Gates,
    endpoints: Endpoints,
    fleet: Option<Reporter>,
    streams: HashMap<StreamId, Stream>,
    bills: Bills,
    last_leg: Option<redirect::Leg>,
    counters: Counters,
    heavy_clients: Sketch,
    heavy_endpoints: Sketch,
    /// `None` once a claim has resolved.
    unresolved_claims: Option<u32>,
    saw_rounded_key: bool,
    jitter: f64,
    epoch: u32,
    flushed: Seconds,
}

impl Limiter {
    pub fn new(store: &Store, config: Arc<Config>, secret: Secret, now: Seconds) -> Self {
        let mut limiter = Self {
            store: store.clone(),
            secret,
            orders: Orders::default(),
            blocks_change: Seconds::INFINITY,
            has_command: false,
            table: Table::new(store, &config),
            gates: Gates::new(store, config.clone()),
            endpoints: Endpoints::new(store),
            fleet: config.fleet.as_ref().map(|fleet| Reporter::new(store, &config, fleet)),
            classifier: Classifier::new(config, secret, now),
            streams: HashMap::new(),
            bills: Bills::new(),
            last_leg: None,
            counters: Counters::default(),
            heavy_clients: Sketch::new(&heavy::CLIENTS),
            heavy_endpoints: Sketch::new(&heavy::ENDPOINTS),
            unresolved_claims: Some(0),
            saw_rounded_key: false,
            jitter: store.host.random() as f64 / u64::MAX as f64,
            epoch: quota::epoch(now),
            flushed: now,
        };
        limiter.follow_orders(now);
        limiter
    }

    /// Reports to the gates. Adds those that the controller should watch to `woken`, and says
    /// whether there is still something to report.
    pub fn tick(&mut self, woken: &mut Vec<u64>, now: Seconds) -> bool {
        self.counters.flush(&self.store);
        self.follow_orders(now);
        if quota::epoch(now) != self.epoch {
            self.epoch = quota::epoch(now);
            let charges = self.streams.values_mut().flat_map(Stream::charges);
            charges.for_each(|charge| charge.renew(&mut self.table, now));
        }
        if now - self.flushed >= seconds(1.0) {
            self.flushed = now;
            self.heavy_clients.flush(&self.store, now);
            self.heavy_endpoints.flush(&self.store, now);
        }
        if self.unresolved_claims >= Some(UNRESOLVED_CLAIMS) {
            self.unresolved_claims = Some(0);
            self.store.telemetry.fault(Fault::ClaimMissing, "");
        }
        if std::mem::take(&mut self.saw_rounded_key) {
            self.store.telemetry.fault(Fault::ClaimRounded, "");
        }
        self.endpoints.sweep(now);
        let busy = self.gates.tick(woken, now);
        self.bill_overdue(now);
        self.sweep_leg(now);
        self.raise_bills(now);
        busy | !self.bills.is_empty() | self.fleet.as_mut().is_some_and(Reporter::tick)
    }

    /// Hands back prepaid tokens and the last samples.
    pub fn close(&mut self, now: Seconds) {
        self.counters.flush(&self.store);
        // The first tick may take more tokens; the second, with nothing admitted since, returns them.
        self.gates.tick(&mut Vec::new(), now);
        self.gates.tick(&mut Vec::new(), now);
        self.fleet.as_mut().map(Reporter::tick);
    }

    /// Its config is about to come into force, perhaps not for the first time.
    pub fn take_over(&self) {
        self.fleet.iter().for_each(Reporter::publish);
    }

    pub fn is_queueing(&self) -> bool {
        self.gates.is_queueing()
    }

    /// What other workers ring when a request that waits here may go.
    pub fn doorbell(&self) -> Option<u32> {
        self.gates.doorbell
    }
}
