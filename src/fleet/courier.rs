//! Carries an operator's orders to Redis and from it.
//!
//! For each subject the order that was made last wins. Every replica holds them all, so it sends
//! again those that Redis has lost, and one that is made during an outage goes out after it.

use super::account::LAG;
use super::ledger::Ledger;
use super::outbox::Spend;
use super::wire::{Pipeline, Problem};
use crate::admit::orders::{self, Desk, MAX_ORDERS, Order, Orders, Subject};
use crate::admit::quota::Table;
use crate::store::{Store, take};
use crate::units::Seconds;
use bytemuck::{Zeroable, bytes_of};

#[derive(Default)]
pub struct Courier {
    pub orders: Orders,
    /// The orders in the call under way.
    sent: Vec<(Subject, u64)>,
    /// The buckets that were reset of late, and when.
    resets: Vec<(Subject, Seconds)>,
}

impl Courier {
    /// Says whether there are orders to send.
    pub fn tick(&mut self, store: &Store, now: Seconds) -> bool {
        self.orders.follow(store, &Desk::read(store));
        self.resets.retain(|(_, at)| now - *at < LAG * 8.0);
        self.unsent(now).next().is_some()
    }

    fn unsent(&self, now: Seconds) -> impl Iterator<Item = &Order> {
        let all = self.orders.all.iter();
        all.filter(move |order| order.delivery != Order::DELIVERED && now < order.kept_until)
    }

    /// A worker's report can cross a reset, and must not bring the debt back.
    pub fn vet(&self, mut spend: Spend) -> Option<Spend> {
        for (subject, at) in &self.resets {
            if (subject.client, subject.scope) == (spend.client, spend.scope) {
                if spend.since < *at {
                    return None;
                } else if spend.since < *at + LAG {
                    spend.owed = spend.owed.min(spend.spent);
                }
            }
        }
        Some(spend)
    }

    pub fn send(&mut self, pipeline: &mut Pipeline, ledger: &Ledger, now: Seconds) {
        let mut keys = Vec::from(ledger.order_keys());
        let mut argument =
            bytes_of(&[self.orders.fleet_version, size_of::<Order>() as f64]).to_vec();
        let mut sent = Vec::new();
        for order in self.unsent(now) {
            keys.push(ledger.bucket_key(order.subject.client, order.subject.scope));
            argument.extend_from_slice(bytes_of(&order.shifted(-now)));
            sent.push((order.subject, order.id));
        }
        self.sent = sent;
        pipeline.eval(include_str!("orders.lua"), &keys, &argument);
    }

    /// The reply is empty if nothing has changed, and otherwise holds all the orders.
    pub fn receive(
        &mut self,
        mut reply: &[u8],
        store: &Store,
        (ledger, table): (&mut Ledger, &mut Table),
        now: Seconds,
    ) -> Result<(), Problem> {
        if reply.is_empty() {
            return Ok(());
        }
        let (version, redis_now): (f64, Seconds) =
            take(&mut reply).zip(take(&mut reply)).ok_or(Problem::UNEXPECTED)?;
        let mut theirs = Vec::new();
        while let Some(mut order) = take::<Order>(&mut reply)
            && theirs.len() < 2 * MAX_ORDERS
        {
            order.delivery = Order::DELIVERED;
            theirs.push(order.shifted(now - redis_now));
        }
        let mut resets = Vec::new();
        orders::update(store, now, &mut |book| {
            book.head = version;
            resets = merge(&mut book.first, &theirs, &self.sent);
        });
        for subject in resets {
            ledger.forget(subject.client, subject.scope);
            table.forgive(subject.client, subject.scope, now);
            // The client may have spent again since, if this replica is new or was cut off.
            ledger.enqueue(
                &Spend { client: subject.client, scope: subject.scope, ..Spend::zeroed() },
                now,
            );
            self.resets.push((subject, now));
        }
        self.tick(store, now);
        Ok(())
    }
}

/// Brings `own` into line with Redis's orders. Returns the buckets that are to be reset here.
fn merge(own: &mut Vec<Order>, theirs: &[Order], sent: &[(Subject, u64)]) -> Vec<Subject> {
    let (mut merged, mut resets) = (Vec::new(), Vec::new());
    for order in theirs {
        let place = own.iter().position(|it| it.subject == order.subject);
        match place.map(|place| own.swap_remove(place)) {
            Some(mut known) if known.id == order.id => {
                resets.extend((known.delivery == Order::NEW).then_some(order.subject));
                known.delivery = Order::DELIVERED;
                merged.push(known);
            }
            // Redis has the last word on an order that it has just been shown.
            Some(known)
                if known.made > order.made && !sent.contains(&(known.subject, known.id)) =>
            {
                own.push(known)
            }
            _ => {
                resets.push(order.subject);
                merged.push(*order);
            }
        }
    }
    for order in own.iter_mut().filter(|order| order.delivery == Order::DELIVERED) {
        order.delivery = Order::LOST;
    }
    own.append(&mut merged);
    resets.retain(|subject| subject.kind == Order::RESET);
    resets
}
