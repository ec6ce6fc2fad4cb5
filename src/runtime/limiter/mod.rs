//! One worker's limiter: it follows each request from its headers to its end.

mod admission;
mod decide;
mod follow;
mod lanes;
mod waiting;

pub use crate::admit::decision::{Decision, Reason, Ruling};
pub use crate::admit::reply::Reply;
pub use crate::admit::reply::quota_headers::HeaderList;

use crate::admit::decision;
use crate::admit::gate::traffic::{Flight, StreamId};
use crate::admit::quota::{self, Table};
use crate::admit::terms::Classifier;
use crate::config::Config;
use crate::fleet::Reporter;
use crate::host::Seconds;
use crate::measure::heavy;
use crate::request::digest::Secret;
use crate::store::Store;
use crate::telemetry::Fault;
use admission::Admission;
use hashbrown::HashMap;
use lanes::Lanes;

use std::rc::Rc;

/// This many bearer tokens in a row with no verified claim is a mistake in the set-up.
const UNRESOLVED_CLAIMS: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Continue(Ruling),
    /// The request is queued; a later tick says what became of it.
    Pause,
    Reject(Reply),
}

struct Stream {
    admission: Admission,
    /// Its charge under a rule in shadow mode.
    trial: Option<Box<Admission>>,
    /// What it counts as if it is let through.
    ruling: Ruling,
    lane: usize,
    /// `None` while queued, and once the outcome is known.
    flight: Option<Flight>,
    rule: Option<usize>,
    quota_rule: Option<usize>,
    grpc: bool,
    responding: bool,
}

impl Stream {
    fn charges(&mut self) -> impl Iterator<Item = &mut Admission> {
        std::iter::once(&mut self.admission).chain(self.trial.as_deref_mut())
    }
}

pub struct Limiter {
    store: Store,
    classifier: Classifier,
    table: Table,
    lanes: Lanes,
    fleet: Option<Reporter>,
    streams: HashMap<StreamId, Stream>,
    queued: Vec<StreamId>,
    counters: decision::Counters,
    sketch: heavy::Sketch,
    /// `None` once a claim has resolved.
    unresolved_claims: Option<u32>,
    jitter: f64,
    epoch: u32,
    flushed: Seconds,
}

impl Limiter {
    pub fn new(store: &Store, config: Rc<Config>, secret: Secret, now: Seconds) -> Self {
        Self {
            store: store.clone(),
            table: Table::new(store, &config),
            lanes: Lanes::new(store, &config),
            fleet: config.fleet.as_ref().map(|fleet| Reporter::new(store, fleet)),
            classifier: Classifier::new(config, secret, now),
            streams: HashMap::new(),
            queued: Vec::new(),
            counters: Default::default(),
            sketch: Default::default(),
            unresolved_claims: Some(0),
            jitter: store.host.random() as f64 / u64::MAX as f64,
            epoch: quota::epoch(now),
            flushed: now,
        }
    }

    /// Reports to the gates. Adds those that the controller should watch to `woken`, and says
    /// whether there is still something to report.
    pub fn tick(&mut self, woken: &mut Vec<u64>, now: Seconds) -> bool {
        self.counters.flush(&self.store);
        if quota::epoch(now) != self.epoch {
            self.epoch = quota::epoch(now);
            let charges = self.streams.values_mut().flat_map(Stream::charges);
            charges.for_each(|charge| charge.renew(&mut self.table, now));
        }
        if now - self.flushed >= 1.0 {
            self.flushed = now;
            self.sketch.flush(&self.store, now);
        }
        if self.unresolved_claims >= Some(UNRESOLVED_CLAIMS) {
            self.unresolved_claims = Some(0);
            self.store.telemetry.fault(Fault::ClaimMissing, "");
        }
        self.lanes.tick(woken, now) | self.fleet.as_mut().is_some_and(Reporter::tick)
    }

    /// Hands back leased tokens and the last samples.
    pub fn close(&mut self, now: Seconds) {
        self.counters.flush(&self.store);
        // The first tick may take a new lease; the second, with nothing admitted since, returns it.
        self.lanes.tick(&mut Vec::new(), now);
        self.lanes.tick(&mut Vec::new(), now);
        self.fleet.as_mut().map(Reporter::tick);
    }
}
