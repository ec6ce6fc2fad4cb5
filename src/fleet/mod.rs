//! One quota across a fleet of proxies. Workers decide alone, and report what they admitted to the
//! controller, which trades it with Redis for what the whole fleet admitted. One call is under way
//! at a time, and no request waits for it.

mod account;
mod courier;
mod handover;
mod ledger;
mod outbox;
mod portion;
mod profile;
mod roster;
mod route;
#[cfg(test)]
mod tests;
mod view;
mod wire;

pub use outbox::Reporter;
pub use portion::{Ceiling, Portion};
pub use view::View;

use crate::admit::quota::Table;
use crate::config::{Config, Fleet};
use crate::host::Call;
use crate::store::{Key, Store};
use crate::telemetry::Fault;
use crate::units::{Seconds, Tokens, seconds};
use courier::Courier;
use handover::Handover;
use ledger::Ledger;
use roster::Roster;
use wire::{Pipeline, Problem};

/// The time between syncs: just under four busy ticks, and under four idle ones.
const PERIOD: Seconds = seconds(0.09);
const IDLE_PERIOD: Seconds = seconds(0.35);
/// Busy ceilings beyond this many are split evenly.
const MAX_SHARED_CEILINGS: usize = 128;
/// Envoy answers every call by its timeout; this much later the answer has been lost.
const CALL_LOST: Seconds = seconds(2.0);

/// The controller's side of the fleet.
pub struct Link {
    store: Store,
    fleet: Fleet,
    table: Table,
    login: Pipeline,
    authority: String,
    view: View,
    roster: Roster,
    ledger: Ledger,
    courier: Courier,
    /// The token of the call under way.
    call: Option<u32>,
    sent: Seconds,
    swept: Seconds,
}

/// A controller stops with each config update if no service runs, and whenever it loses the lease.
impl Drop for Link {
    fn drop(&mut self) {
        self.ledger.hand_over(self.sent).leave(&self.store);
    }
}

/// Frees what a removed limiter left for a controller that will not come.
pub fn erase(store: &Store) {
    Handover::collect(store);
    profile::erase(store);
}

/// Empties a record, and returns what it held.
fn drain(store: &Store, key: &Key) -> Vec<u8> {
    let mut taken = Vec::new();
    let stored = store.update_bytes(key, &mut |bytes| {
        taken = std::mem::take(bytes);
        !taken.is_empty()
    });
    if stored { taken } else { Vec::new() }
}

impl Link {
    /// Brings `link` into line with a new config.
    pub fn adopt(link: &mut Option<Self>, store: &Store, config: &Config) {
        let kept = link.take();
        *link = config.fleet.as_ref().map(|fleet| {
            let table = Table::new(store, config).with_sizes(profile::sizes(store));
            let mut link = match kept {
                Some(mut link) => {
                    (link.fleet, link.table) = (fleet.clone(), table);
                    link
                }
                None => Self::new(store, fleet, table),
            };
            link.ledger.metered = profile::metered(store);
            link
        });
    }

    fn new(store: &Store, fleet: &Fleet, table: Table) -> Self {
        let mut view = View::read(store, &View::key(store));
        let sender = store.host.random();
        if view.replica == 0 {
            view.replica = sender;
            view.write(store);
        }
        let prefix = wire::key_prefix(&store.telemetry.name);
        // A counter that first appears at 1 shows no increase to alert on.
        store.telemetry.counter("fleet_sync_failures");
        store.telemetry.counter("fleet_dropped_reports");
        Self {
            store: store.clone(),
            fleet: fleet.clone(),
            table,
            login: Pipeline::new(&*store.host),
            authority: route::authority(&prefix),
            view,
            roster: Roster::new(prefix.clone()),
            ledger: Ledger::new(prefix, sender),
            courier: Courier::default(),
            call: None,
            sent: -Seconds::INFINITY,
            swept: Seconds::ZERO,
        }
    }

    /// Says whether there is work that needs the fast tick.
    pub fn tick(&mut self, config: &Config, ceilings: &mut [impl Ceiling], now: Seconds) -> bool {
        for handover in Handover::collect(&self.store) {
            self.ledger.take_over(handover, now);
        }
        let has_orders = self.courier.tick(&self.store, now);
        self.collect(now);
        if now - self.swept >= seconds(1.0) {
            self.swept = now;
            self.ledger.sweep(now);
        }
        let waited = now - self.sent;
        if self.call.is_some() && waited > self.fleet.timeout() + CALL_LOST {
            self.receive(&[], now);
        }
        self.roster.divide(&self.fleet, &self.capped_view(now), ceilings, now);
        let working = self.view.failing == 0;
        if working {
            self.ledger.restore(&mut self.table, now);
        }
        let behind = self.ledger.backlog() > 0 || self.ledger.is_restoring() || has_orders;
        let busy = self.roster.is_dividing() || working && behind;
        let due = waited >= if busy { PERIOD } else { IDLE_PERIOD };
        if self.call.is_none() && (due || working && self.ledger.is_behind()) {
            self.send(config, ceilings, now);
        }
        busy
    }

    /// The view, with an operator's order for the cap if that is below the key in Redis.
    fn capped_view(&self, now: Seconds) -> View {
        let ordered = self.courier.orders.cap(now);
        match ordered.filter(|(rate, _)| self.view.cap(now).is_none_or(|cap| *rate < cap)) {
            Some((cap, cap_until)) => View { cap, cap_until, ..self.view },
            None => self.view,
        }
    }

    fn collect(&mut self, now: Seconds) {
        let (replicas, mut dropped) = (self.view.replicas(&self.fleet).into(), 0);
        outbox::drain(&self.store, &mut |spend| {
            if spend.burst == Tokens::ZERO {
                self.ledger.enqueue(&spend, now);
                return;
            }
            let Some(spend) = self.courier.vet(spend) else {
                return;
            };
            let Some(account) = self.ledger.enqueue(&spend, now) else {
                dropped += 1;
                return;
            };
            account.add(&spend, now);
            if self.view.failing != 0 {
                account.publish_share(&mut self.table, replicas, now);
            }
        });
        outbox::count_dropped(&self.store, dropped);
    }

    fn send(&mut self, config: &Config, ceilings: &mut [impl Ceiling], now: Seconds) {
        let mut pipeline = self.login.clone();
        let mark = profile::secret_mark(&self.store);
        self.ledger.note_grants(&self.courier.orders, now);
        self.roster.send(&mut pipeline, config, &self.capped_view(now), mark, ceilings, now);
        self.ledger.send(
            &mut pipeline,
            self.courier.orders.fleet_version,
            self.store.host.wall_clock(),
            now,
        );
        self.courier.send(&mut pipeline, &self.ledger, now);
        self.sent = now;
        self.call = self.store.host.call(&Call {
            cluster: self.fleet.cluster.clone(),
            method: "POST",
            authority: self.authority.clone(),
            path: "/".into(),
            body: pipeline.finish(),
            timeout: self.fleet.timeout(),
        });
        if self.call.is_none() {
            self.receive(&[], now);
        }
    }

    /// Takes the reply to a call, if the call was this link's.
    pub fn reply(&mut self, token: u32, status: Option<u16>, body: &[u8], now: Seconds) -> bool {
        let own = self.call == Some(token);
        if own {
            self.receive(if status == Some(200) { body } else { &[] }, now);
        }
        own
    }

    fn receive(&mut self, body: &[u8], now: Seconds) {
        self.call = None;
        let mut replies = self.login.replies(body);
        let roster =
            replies.next().and_then(|reply| self.roster.receive(reply, &mut self.view, now));
        let ledger = replies
            .next()
            .and_then(|reply| self.ledger.receive(reply, &mut self.table, self.sent, now));
        let orders = replies.next().and_then(|reply| {
            self.courier.receive(reply, &self.store, (&mut self.ledger, &mut self.table), now)
        });
        let problem = roster.and(ledger).and(orders).err();
        if problem.is_some() && self.view.failing == 0 {
            let replicas = self.view.replicas(&self.fleet).into();
            self.ledger.publish_shares(&mut self.table, replicas, now);
        }
        self.report(problem, now);
    }

    fn report(&mut self, problem: Option<Problem>, now: Seconds) {
        let (host, telemetry, view) = (&self.store.host, &self.store.telemetry, &mut self.view);
        match problem {
            Some(problem) => {
                telemetry.fault(Fault::FleetSync, problem.text());
                view.problem = problem;
            }
            None => view.synced = now,
        }
        if problem.is_none() && view.failing != 0 {
            log::info!("tidegate {}: in step with the fleet again", telemetry.label);
        }
        if std::mem::take(&mut self.roster.bad_cap) {
            telemetry.fault(Fault::FleetCap, "");
        }
        if std::mem::take(&mut self.roster.other_secrets) {
            telemetry.fault(Fault::FleetSecret, "");
        }
        view.backlog = self.ledger.backlog() as u32;
        view.failing = problem.is_some().into();
        let view = self.capped_view(now);
        view.write(&self.store);
        host.add(
            telemetry.counter(if problem.is_some() {
                "fleet_sync_failures"
            } else {
                "fleet_syncs"
            }),
            1,
        );
        for (name, value) in [
            ("fleet_connected", view.is_connected().into()),
            ("fleet_replicas", view.replicas(&self.fleet).into()),
            ("fleet_backlog", view.backlog.into()),
            ("fleet_cap", view.cap(now).map_or(0, |cap| cap.0.ceil() as u64)),
        ] {
            host.record(telemetry.gauge(name), value);
        }
    }
}
