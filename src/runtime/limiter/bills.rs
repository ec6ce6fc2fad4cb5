//! The requests whose cost is still to be settled. Without such a limit there are none.

use super::{Limiter, Stream, StreamId};
use crate::admit::cost::{Basis, Ending, Evidence, Habits};
use crate::admit::decision::Owner;
use crate::admit::quota::{Client, Tab, Table, Window};
use crate::config::{Config, Metering};
use crate::fleet::Reporter;
use crate::measure::cost;
use crate::measure::outcome::{self, Outcome};
use crate::request::Headers;
use crate::request::digest::ClientId;
use crate::units::{Seconds, Tokens, tokens};
use hashbrown::HashMap;

/// A running request's charge is raised when its use has grown by this factor and this many
/// tokens, so that even a long one takes few swaps.
const GROWTH: (f64, Tokens) = (1.25, tokens(16.0));

pub type Bills = HashMap<StreamId, Box<Bill>>;

#[derive(Default)]
pub struct Bill {
    pub evidence: Evidence,
    /// The client offered to take a compressed response.
    accepts_codings: bool,
    /// Empty until the request is let go.
    items: Vec<Item>,
}

/// One client's charge under one limit.
struct Item {
    limit: usize,
    client: ClientId,
    /// The scope of the client's habits, if any are learned.
    habits: Option<u32>,
    tab: Tab,
    /// What it is charged if nothing says otherwise.
    usual: Tokens,
    /// Its use when the charge was last raised.
    raised_at: Tokens,
}

fn metering(config: &Config, limit: usize) -> Option<&Metering> {
    config.limits.get(limit)?.metering()
}

impl Item {
    /// The most that it may be charged.
    fn most(&self, metering: &Metering) -> Tokens {
        metering.max.map_or(self.tab.most(), |max| tokens(max as f64))
    }

    /// Moves the charge to what `price` says, and tells the fleet.
    fn reprice(
        &mut self,
        (table, fleet): (&mut Table, &mut Option<Reporter>),
        now: Seconds,
        price: &mut dyn FnMut(&Self, &mut Habits) -> Tokens,
    ) {
        let split = fleet.as_ref().and_then(Reporter::split);
        let moved = table.update(now, self.client, |client: &mut Client| {
            let mut habits = self.habits.map(|it| Habits::read(client, it)).unwrap_or_default();
            let cost = price(self, &mut habits);
            self.habits.iter().for_each(|scope| habits.write(client, *scope));
            let mut tab = self.tab.clone();
            Ok::<_, ()>((tab.hold(client, cost, split), tab))
        });
        let Some(Ok((changes, tab))) = moved else {
            return;
        };
        self.tab = tab;
        if let Some(fleet) = fleet {
            for (window, change) in self.tab.windows().iter().zip(changes) {
                fleet.record(self.client, &[*window], change, now);
            }
        }
    }
}

impl Limiter {
    /// Starts a bill if any of the stream's charges is an estimate.
    pub(super) fn open_bill(&mut self, stream: &mut Stream, headers: Headers) {
        let id = stream.ticket.stream;
        for account in stream.charges().flat_map(|charge| charge.estimated()) {
            if let Owner::Limit(limit) = account.owner
                && let Some(metering) = metering(&self.classifier.config, limit)
            {
                let bill = self.bills.entry(id).or_default();
                bill.evidence.watch(limit, metering);
                bill.accepts_codings = cost::names_a_coding(headers, "accept-encoding");
            }
        }
    }

    /// The request is let go. Any grant that paid must still stand in for its bucket.
    pub(super) fn start_bill(&mut self, stream: &mut Stream) {
        let Some(bill) = self.bills.get_mut(&stream.ticket.stream) else {
            return;
        };
        for charge in stream.charges() {
            for account in charge.estimated() {
                let reserved = account.cost.unwrap_or(charge.cost);
                // The leg before an internal redirect may have opened it.
                if let Owner::Limit(limit) = account.owner
                    && bill.items.iter().all(|it| (it.limit, it.client) != (limit, account.client))
                {
                    bill.items.push(Item {
                        limit,
                        client: account.client,
                        habits: account.habits,
                        tab: Tab::open(&account.quota, reserved),
                        usual: if account.habits.is_some() { reserved } else { charge.cost },
                        raised_at: Tokens::ZERO,
                    });
                }
            }
        }
    }

    /// A header to set on the request, once it is admitted or queued.
    pub fn request_header(&self, id: StreamId) -> Option<(&'static str, &'static str)> {
        let bill = self.bills.get(&id)?;
        (bill.accepts_codings && bill.evidence.reads_response())
            .then_some(("accept-encoding", "identity"))
    }

    /// Whether it needs to see the request's body.
    pub fn reads_upload(&self, id: StreamId) -> bool {
        self.bills.get(&id).is_some_and(|bill| bill.evidence.reads_request())
    }

    /// Takes a chunk of a request's body that it reads.
    pub fn upload(&mut self, id: StreamId, chunk: &[u8]) {
        self.bills.get_mut(&id).into_iter().for_each(|bill| bill.evidence.request_chunk(chunk));
    }

    /// Settles what the response's headers decide, so that they can say what is left.
    pub(super) fn bill_response(
        &mut self,
        id: StreamId,
        headers: Headers,
        outcome: Option<Outcome>,
        complete: bool,
        now: Seconds,
    ) {
        if let Some(bill) = self.bills.get_mut(&id) {
            bill.evidence.response(headers, outcome);
            if complete {
                bill.evidence.end(Ending::Complete, Outcome::Served);
            }
            self.settle(id, headers, now);
        }
    }

    pub(super) fn bill_end(
        &mut self,
        id: StreamId,
        trailers: Headers,
        outcome: Outcome,
        now: Seconds,
    ) {
        if let Some(bill) = self.bills.get_mut(&id) {
            bill.evidence.end(Ending::Complete, outcome);
            self.settle(id, trailers, now);
        }
    }

    /// The request is over, and its response never ended.
    pub(super) fn bill_cut(&mut self, id: StreamId, now: Seconds) {
        if let Some(bill) = self.bills.get_mut(&id) {
            bill.evidence.end(Ending::Cut, outcome::of_no_response(&*self.store.host));
            self.settle(id, Headers(&[]), now);
        }
    }

    fn settle(&mut self, id: StreamId, headers: Headers, now: Seconds) {
        let Some(Bill { evidence, items, .. }) = self.bills.get_mut(&id).map(Box::as_mut) else {
            return;
        };
        let config = &self.classifier.config;
        items.retain_mut(|item| {
            let Some(metering) = metering(config, item.limit)
                .filter(|metering| evidence.is_decisive(item.limit, metering, headers))
            else {
                return true;
            };
            let most = item.most(metering);
            let mut basis = Basis::Reported;
            item.reprice((&mut self.table, &mut self.fleet), now, &mut |item, habits| {
                let mut taught = *habits;
                let cost;
                (cost, basis) =
                    evidence.price((item.limit, metering), headers, item.usual, &mut taught);
                if cost > most {
                    basis = Basis::Bounded;
                } else if basis != Basis::Refunded {
                    taught.learn_cost(cost);
                    *habits = taught;
                }
                cost.min(most)
            });
            let name = self.classifier.name(Owner::Limit(item.limit));
            for (what, amount) in [("settlements", 1), ("tokens", item.tab.held().0.round() as i64)]
            {
                let name = ["rule.", name, ".basis.", basis.name(), ".cost_", what].concat();
                let counter = self.store.telemetry.counter(&name);
                if amount > 0 {
                    self.store.host.add(counter, amount);
                }
            }
            if let Some(stream) = self.streams.get_mut(&id) {
                show(stream, item.client, item.tab.windows());
            }
            false
        });
        if items.is_empty() {
            self.bills.remove(&id);
        }
    }

    /// Raises the charges of running requests, so that a long one holds back its client's next.
    pub(super) fn raise_bills(&mut self, now: Seconds) {
        for Bill { evidence, items, .. } in self.bills.values_mut().map(Box::as_mut) {
            for item in items {
                let Some(metering) = metering(&self.classifier.config, item.limit) else {
                    continue;
                };
                let seen = evidence.used(metering, &Habits::default());
                if seen > item.raised_at * GROWTH.0 + GROWTH.1 {
                    item.raised_at = seen;
                    let most = item.most(metering);
                    item.reprice((&mut self.table, &mut self.fleet), now, &mut |item, habits| {
                        let used = evidence.used(metering, habits);
                        if used <= most {
                            habits.learn_running(used);
                        }
                        // The longer it has run, the longer it is likely to. For costs spread
                        // evenly up from nothing, this is the mean of those that get so far.
                        (item.usual + used / 2.0).max(used).min(most)
                    });
                }
            }
        }
    }
}

/// Has the response's headers describe the buckets as they were settled.
fn show(stream: &mut Stream, client: ClientId, settled: &[Window]) {
    let accounts = stream.charge.accounts().filter(|account| account.client == client);
    for window in accounts.flat_map(|account| &mut account.quota.windows) {
        *window = *settled.iter().find(|it| it.scope == window.scope).unwrap_or(window);
    }
}
