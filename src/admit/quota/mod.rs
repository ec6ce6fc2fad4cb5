//! A client's quota: token buckets and counts charged all or nothing, and a cap on requests in flight.

mod debts;
mod operator;
mod reset;
mod sizes;
mod slot;
mod tab;
mod table;
#[cfg(test)]
mod tests;
mod window;

pub use debts::{Debt, Walk};
pub use operator::{Grant, Note};
pub use reset::Reset;
pub use sizes::Sizes;
pub use slot::Client;
pub use tab::Tab;
pub use table::{Slot, Table};
pub use window::{Window, charged_lately};

use crate::config::Terms;
use crate::request::digest::fingerprint;
use crate::units::{Seconds, TokenRate, Tokens, seconds, tokens};

/// Requests in flight are counted under the epoch in which their worker last vouched for them.
/// Only this epoch and the last count, so those of a trapped VM lapse.
pub const EPOCH: Seconds = seconds(5.0);

/// A fleet's replicas together can overdraw a bucket. They pay back up to one more bucket or, if
/// that is more, this much time's worth.
const LONGEST_PAYBACK: Seconds = seconds(10.0);

/// A cost that comes to light later can overdraw a bucket too. That is paid back for up to this
/// many refills, but within these times, so that one absurd cost does not lock a client out.
const REFILLS_OWED: f64 = 9.0;
const METERED_PAYBACK: (Seconds, Seconds) = (seconds(600.0), seconds(86_400.0));

/// How far a bucket may be overdrawn, by a fleet or, if it is [`Window::metered`], by a response.
pub fn overdraft(rate: TokenRate, burst: Tokens, metered: bool) -> Tokens {
    let (shortest, longest) = METERED_PAYBACK;
    let payback = match metered {
        true => (burst.at(rate) * REFILLS_OWED).within(shortest, longest),
        false => LONGEST_PAYBACK,
    };
    (burst - tokens(1.0)).max(rate * payback)
}

pub fn epoch(now: Seconds) -> u32 {
    (now / EPOCH) as u32
}

/// Derives the scope of one meter from the scope of its rule.
pub fn scope(rule: u32, part: u64) -> u32 {
    ((part ^ u64::from(rule).rotate_left(17)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        >> 32) as u32
        ^ rule
}

/// The scope under which the entry of `limits` with this name keeps its meters.
pub fn limit_scope(name: &str) -> u32 {
    fingerprint(format!("limit:{name}")) as u32
}

/// Where a client's slot keeps the [`Window::markup`] of the bucket with this scope.
pub fn markup_scope(bucket: u32) -> u32 {
    scope(bucket, 3 << 48)
}

#[derive(Clone, Copy, Debug)]
pub struct InFlightCap {
    rule: u32,
    limit: u16,
    /// The epoch under which the request is counted.
    epoch: u32,
}

impl InFlightCap {
    fn scope(&self, epoch: u32) -> u32 {
        scope(self.rule, 1 << 48 | u64::from(epoch))
    }

    fn count(&self, client: &Client, epoch: u32) -> f64 {
        client.value(self.scope(epoch)).unwrap_or(0.0)
    }

    fn add(&self, client: &mut Client, amount: f64) {
        client.set_value(
            self.scope(self.epoch),
            self.count(client, self.epoch) + amount,
            EPOCH * 2.0,
        );
    }

    pub fn release(&self, client: &mut Client) {
        self.add(client, -1.0);
    }

    /// This cap, for a request counted under the epoch of `now`.
    pub fn at(self, now: Seconds) -> Self {
        Self { epoch: epoch(now), ..self }
    }

    pub fn renew(&self, client: &mut Client, now: Seconds) {
        self.release(client);
        self.at(now).add(client, 1.0);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exceeded {
    Tokens { wait: Seconds },
    InFlight,
}

#[derive(Clone, Debug, Default)]
pub struct Quota {
    pub windows: Vec<Window>,
    pub in_flight: Option<InFlightCap>,
    /// When these rates came into force.
    pub since: Seconds,
    /// While a fleet cannot sync, the markup for a client that has none of its own.
    pub split: Option<f64>,
    /// The plan that the request names.
    pub plan: Option<Note>,
    in_fleet: bool,
    /// Whether the buckets last read had been stored under other terms.
    terms_changed: bool,
    /// The buckets that grants stand in for, each with its place in `windows`.
    covered: Vec<(usize, Window)>,
}

impl Quota {
    /// The buckets that `terms` describe, kept apart from other rules' by the scope `rule`.
    pub fn buckets(terms: &Terms, rule: u32, since: Seconds, in_fleet: bool) -> Self {
        let windows = terms.buckets().zip(terms.periods()).enumerate().map(
            |(index, ((rate, burst), periods))| {
                let is_window = index > 0 || terms.rate.is_none();
                Window::new(rule, rate, burst, is_window.then_some(rate.period), periods)
            },
        );
        Self { windows: windows.collect(), since, in_fleet, ..Self::default() }
    }

    /// Counts the request in flight, even beyond the cap.
    pub fn lift_cap(&mut self) {
        self.in_flight.iter_mut().for_each(|cap| cap.limit = u16::MAX);
    }

    /// The size of the smallest bucket.
    pub fn smallest(&self) -> Tokens {
        self.windows.iter().map(|window| window.burst).fold(Tokens::INFINITY, Tokens::min)
    }

    pub fn is_empty(&self) -> bool {
        self.windows.is_empty() && self.in_flight.is_none()
    }

    /// Takes from `other`, a quota of the same client, what both would count, at the tighter terms.
    pub fn absorb(&mut self, other: &mut Self) {
        other.windows.retain(|theirs| {
            let own = self.windows.iter_mut().find(|own| own.scope == theirs.scope);
            own.map(|own| {
                (own.rate, own.burst) = (own.rate.min(theirs.rate), own.burst.min(theirs.burst))
            })
            .is_none()
        });
        if let Some(own) = &mut self.in_flight
            && let Some(theirs) = other.in_flight.take_if(|theirs| theirs.rule == own.rule)
        {
            own.limit = own.limit.min(theirs.limit);
        }
    }

    pub fn with_in_flight(self, limit: Option<u16>, rule: u32, now: Seconds) -> Self {
        Self {
            in_flight: limit.map(|limit| InFlightCap { rule, limit, epoch: epoch(now) }),
            ..self
        }
    }

    /// Takes the room that [`Self::check`] has just found.
    pub fn take(&mut self, client: &mut Client, cost: Tokens) {
        self.in_flight.iter().for_each(|cap| cap.add(client, 1.0));
        self.add(client, cost);
    }

    /// Whether there is room for a request, which is not charged.
    pub fn check(&mut self, client: &mut Client, cost: Tokens) -> Result<(), Exceeded> {
        self.read(client);
        let wait = self
            .windows
            .iter()
            .map(|window| window.wait_for(cost))
            .fold(Seconds::ZERO, Seconds::max);
        if wait > Seconds::ZERO {
            return Err(Exceeded::Tokens { wait });
        }
        if let Some(cap) = &self.in_flight {
            // The next epoch too: another worker may have read the clock a moment later.
            let epochs = cap.epoch.saturating_sub(1)..=cap.epoch.saturating_add(1);
            if epochs.map(|epoch| cap.count(client, epoch)).sum::<f64>() >= f64::from(cap.limit) {
                return Err(Exceeded::InFlight);
            }
        }
        Ok(())
    }

    /// After a refusal, moves buckets that were stored under other terms to these. Says whether
    /// there were any.
    pub fn take_up_terms(&mut self, client: &mut Client) -> bool {
        if self.terms_changed {
            self.add(client, Tokens::ZERO);
        }
        self.terms_changed
    }

    /// Undoes a charge.
    pub fn refund(&mut self, client: &mut Client, cost: Tokens) {
        let charged_at = Vec::from_iter(self.windows.iter().map(Window::pace));
        self.read(client);
        // What an earlier period was charged has gone with it.
        let windows =
            self.windows.iter_mut().zip(charged_at).filter(|(it, pace)| it.pace() == *pace);
        windows.for_each(|(window, _)| window.add(client, -cost, self.in_fleet));
        if let Some(cap) = &self.in_flight {
            cap.release(client);
        }
    }

    fn read(&mut self, client: &mut Client) {
        self.terms_changed = self.plan.is_some_and(|plan| !plan.is_in(client));
        for window in &mut self.windows {
            if let Some(split) = self.split {
                window.markup = client.value(markup_scope(window.scope)).unwrap_or(split);
            }
            self.terms_changed |= window.read(client, self.since, self.in_fleet);
        }
    }

    fn add(&mut self, client: &mut Client, cost: Tokens) {
        self.windows.iter_mut().for_each(|window| window.add(client, cost, self.in_fleet));
        self.plan.iter().for_each(|plan| plan.write(client));
    }
}
