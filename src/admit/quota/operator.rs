//! What an operator can see of a quota, and do to it.

use super::window::carry_scope;
use super::{Client, InFlightCap, Quota, Table, Window, scope};
use crate::request::digest::ClientId;
use crate::units::{Seconds, TokenRate, Tokens, seconds};

/// A value in a client's slot that only an operator reads.
#[derive(Clone, Copy, Debug)]
pub struct Note {
    pub scope: u32,
    pub value: f64,
}

impl Note {
    /// As long as a month's count.
    const LASTS: Seconds = seconds(31.0 * 86_400.0);

    pub(super) fn is_in(self, client: &Client) -> bool {
        client.value(self.scope) == Some(self.value)
    }

    pub(super) fn write(self, client: &mut Client) {
        client.set_value(self.scope, self.value, Self::LASTS);
    }
}

/// Extra tokens for one bucket. They are a bucket of their own, which a fleet shares like any other.
#[derive(Clone, Copy)]
pub struct Grant {
    pub scope: u32,
    pub size: Tokens,
    pub lasts: Seconds,
}

impl Grant {
    /// As a bucket it refills, but regains only a thousandth of its size while it lasts.
    fn bucket(self, of: &Window) -> Window {
        let rate = TokenRate::new((self.size.per(self.lasts * 1e3).0 as f32).into());
        Window {
            scope: self.scope,
            rate,
            burst: self.size,
            owed: Tokens::ZERO,
            markup: 1.0,
            cap: None,
            ..*of
        }
    }

    pub fn left(self, of: &Window, client: &mut Client) -> u64 {
        let mut bucket = self.bucket(of);
        bucket.read(client, Seconds::INFINITY, false);
        bucket.remaining()
    }
}

impl Quota {
    /// After a refusal, puts its grant in the place of each bucket that was short. Says whether
    /// there were any.
    pub fn draw_on(&mut self, cost: Tokens, grant_for: &dyn Fn(u32) -> Option<Grant>) -> bool {
        for (index, window) in self.windows.iter_mut().enumerate() {
            if window.wait_for(cost) > Seconds::ZERO
                && let Some(grant) = grant_for(window.scope)
            {
                self.covered.push((index, std::mem::replace(window, grant.bucket(window))));
            }
        }
        !self.covered.is_empty()
    }

    /// Puts the buckets back, to be described. If the grants `paid`, what is left of them shows.
    pub fn uncover(&mut self, paid: bool) {
        for (index, own) in self.covered.drain(..) {
            if let Some(window) = self.windows.get_mut(index) {
                let left = if paid { window.burst - window.owed } else { Tokens::ZERO };
                let owed = if paid { own.owed.min(own.burst) } else { own.owed };
                *window = Window { owed: (owed - left).max(Tokens::ZERO), ..own };
            }
        }
    }

    /// Reads the buckets. Returns the requests in flight and their cap, if there is one.
    pub fn inspect(&mut self, client: &mut Client) -> Option<[u32; 2]> {
        self.read(client);
        let cap: &InFlightCap = self.in_flight.as_ref()?;
        let epochs = cap.epoch.saturating_sub(1)..=cap.epoch;
        Some([epochs.map(|epoch| cap.count(client, epoch) as u32).sum(), cap.limit.into()])
    }
}

impl Table {
    /// Writes a note for a request that is charged to nothing.
    pub fn note(&mut self, id: ClientId, note: Note, now: Seconds) {
        self.update(now, id, |client| (!note.is_in(client)).then(|| note.write(client)).ok_or(()));
    }

    /// Refills one bucket, and drops any debt that was set aside or carried from it.
    pub fn forgive(&mut self, id: ClientId, bucket: u32, now: Seconds) {
        self.edit(now, id, |client| {
            for scope in [bucket, scope(bucket, 4 << 48), carry_scope(bucket)] {
                client.set_value(scope, 0.0, Seconds::ZERO);
            }
        });
    }
}
