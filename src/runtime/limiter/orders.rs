//! Following an operator's orders.

use super::Limiter;
use super::charge::Charge;
use crate::admit::decision::Reason;
use crate::admit::orders::{Desk, Order, Orders, Subject};
use crate::admit::quota::Grant;
use crate::admit::reply::Refusal;
use crate::runtime::operator::Clerk;
use crate::units::Seconds;

impl Limiter {
    /// Takes up the orders that have begun or ended.
    pub(super) fn follow_orders(&mut self, now: Seconds) {
        let desk = Desk::read(&self.store);
        if self.orders.follow(&self.store, &desk) || now >= self.blocks_change {
            let blocks = || self.orders.in_force(Order::BLOCK, now);
            self.blocks_change = blocks().map(|it| it.until).fold(Seconds::INFINITY, Seconds::min);
            let clients = |it: &Order| {
                let client = it.subject.client;
                let veiled = if it.amount > 0.0 { !client } else { client };
                [client, veiled].map(|id| (id, client ^ it.digest))
            };
            self.classifier.block(&mut blocks().flat_map(clients));
        }
        self.has_command = desk.jobs.iter().any(|job| job.taken == 0);
    }

    pub fn serve_operator(&mut self, now: Seconds) {
        let Self { store, classifier, secret, table, fleet, orders, .. } = self;
        let (secret, fleet) = (*secret, fleet.as_mut());
        Clerk { store, classifier, secret, table, fleet, orders, now }.serve();
    }
}

/// Makes the charge. If a quota is short and has a grant, makes it again from that.
pub fn with_grants(
    orders: &Orders,
    charge: &mut Charge,
    now: Seconds,
    make: &mut dyn FnMut(&mut Charge) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let refusal = match make(charge) {
        Err(refusal) if refusal.reason == Reason::Quota && !orders.all.is_empty() => refusal,
        made => return made,
    };
    let (cost, mut granted) = (charge.cost, false);
    for account in charge.accounts() {
        let (client, cost) = (account.client, account.cost.unwrap_or(cost));
        granted |= account.quota.draw_on(cost, &|scope| -> Option<Grant> {
            let subject = Subject { client, scope, kind: Order::GRANT };
            orders.in_force(Order::GRANT, now).find(|it| it.subject == subject).map(Order::grant)
        });
    }
    if granted && make(charge).is_ok() {
        return Ok(());
    }
    charge.uncover(false);
    Err(refusal)
}

impl Charge {
    /// See [`crate::admit::quota::Quota::uncover`].
    pub fn uncover(&mut self, paid: bool) {
        self.accounts().for_each(|account| account.quota.uncover(paid));
    }
}
