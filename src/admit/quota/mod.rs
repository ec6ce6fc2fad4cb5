//! A client's quota: token buckets charged all or nothing, and a cap on requests in flight.

mod slot;
mod table;
#[cfg(test)]
mod tests;

pub use slot::Client;
pub use table::Table;

use crate::config::{Rate, Terms};
use crate::host::Seconds;

/// Absorbs rounding, so that a client who waits exactly as told is admitted.
const ROUNDING: f64 = 1e-9;

/// Requests in flight are counted under the epoch in which their worker last vouched for them.
/// Only this epoch and the last count, so those of a trapped VM lapse.
pub const EPOCH: Seconds = 5.0;

pub fn epoch(now: Seconds) -> u32 {
    (now / EPOCH) as u32
}

/// Derives the scope of one meter from the scope of its rule.
pub fn scope(rule: u32, part: u64) -> u32 {
    ((part ^ u64::from(rule).rotate_left(17)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        >> 32) as u32
        ^ rule
}

/// Where a client's slot keeps the [`Window::markup`] of the bucket with this scope.
pub fn markup_scope(bucket: u32) -> u32 {
    scope(bucket, 3 << 48)
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub scope: u32,
    pub rate: f32,
    pub burst: f64,
    /// The period of one of `windows`; `None` for the bucket that `rate` and `burst` describe.
    pub period: Option<Seconds>,
    /// The tokens owed once the request was decided.
    pub owed: f64,
    /// What a token costs. Above 1 only while a fleet cannot sync, and the rate is split.
    pub markup: f64,
}

impl Window {
    fn new(rule: u32, rate: Rate, burst: f64, period: Option<Seconds>) -> Self {
        let scope = scope(rule, period.map_or(0, |period| (period * 1e3) as u64));
        Self { scope, rate: rate.per_second() as f32, burst, period, owed: 0.0, markup: 1.0 }
    }

    /// The time until `cost` tokens are there. A cost above the burst needs a full bucket.
    pub fn wait_for(&self, cost: f64) -> Seconds {
        let short = self.owed + cost.min(self.burst) - self.burst;
        if short > ROUNDING { short / f64::from(self.rate) } else { 0.0 }
    }

    pub fn remaining(&self) -> u64 {
        (self.burst - self.owed + ROUNDING) as u64
    }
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
            2.0 * EPOCH,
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
}

impl Quota {
    /// The buckets that `terms` describe, kept apart from other rules' by the scope `rule`.
    pub fn buckets(terms: &Terms, rule: u32, since: Seconds) -> Self {
        let main = terms.rate.map(|rate| {
            Window::new(
                rule,
                rate,
                terms.burst.map_or(rate.default_burst(), |burst| burst as f64),
                None,
            )
        });
        let further = terms.windows.unwrap_or_default().iter();
        let further = further
            .map(|rate| Window::new(rule, *rate, rate.default_burst(), Some(rate.period_seconds)));
        Self {
            windows: main.into_iter().chain(further).collect(),
            in_flight: None,
            split: None,
            since,
        }
    }

    pub fn with_in_flight(self, limit: Option<u16>, rule: u32, now: Seconds) -> Self {
        Self {
            in_flight: limit.map(|limit| InFlightCap { rule, limit, epoch: epoch(now) }),
            ..self
        }
    }

    pub fn charge(&mut self, client: &mut Client, cost: f64) -> Result<(), Exceeded> {
        self.read(client);
        let wait = self.windows.iter().map(|window| window.wait_for(cost)).fold(0.0, f64::max);
        if wait > 0.0 {
            return Err(Exceeded::Tokens { wait });
        }
        if let Some(cap) = &self.in_flight {
            // The next epoch too: another worker may have read the clock a moment later.
            let epochs = cap.epoch.saturating_sub(1)..=cap.epoch.saturating_add(1);
            if epochs.map(|epoch| cap.count(client, epoch)).sum::<f64>() >= f64::from(cap.limit) {
                return Err(Exceeded::InFlight);
            }
            cap.add(client, 1.0);
        }
        self.add(client, cost);
        Ok(())
    }

    /// Moves buckets that were stored at another rate to this one. Says whether there were any.
    pub fn take_up_rates(&mut self, client: &mut Client) -> bool {
        let changed =
            |window: &Window| client.rate(window.scope).is_some_and(|rate| rate != window.rate);
        let any = self.windows.iter().any(changed);
        if any {
            self.add(client, 0.0);
        }
        any
    }

    /// Undoes a charge.
    pub fn refund(&mut self, client: &mut Client, cost: f64) {
        self.read(client);
        self.add(client, -cost);
        if let Some(cap) = &self.in_flight {
            cap.release(client);
        }
    }

    fn read(&mut self, client: &Client) {
        for window in &mut self.windows {
            window.owed = client.owed(window.scope, window.rate, self.since);
            if let Some(split) = self.split {
                window.markup = client.value(markup_scope(window.scope)).unwrap_or(split);
            }
        }
    }

    fn add(&mut self, client: &mut Client, tokens: f64) {
        for window in &mut self.windows {
            window.owed = (window.owed + tokens * window.markup).max(0.0);
            client.set_owed(window.scope, window.rate, window.owed);
        }
    }
}
