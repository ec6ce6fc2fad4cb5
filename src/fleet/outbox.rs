//! A worker's side of the fleet: it sums what each bucket spent, and hands that over on its tick.

use super::profile::Profile;
use super::view::View;
use crate::admit::quota::{Reset, Window};
use crate::config::{Config, Fleet};
use crate::request::digest::ClientId;
use crate::store::{Key, Kind, Store, take};
use crate::units::{Seconds, Tokens, tokens};
use bytemuck::{Pod, Zeroable};
use hashbrown::HashMap;

const OUTBOX: Kind = Kind::new("fleet_outbox");

/// The buckets that a worker holds, and that the outbox holds. The controller empties it 40 times
/// a second.
const CAPACITY: usize = 4_096;

/// What happened to one bucket since it was last handed over.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Spend {
    pub client: ClientId,
    pub scope: u32,
    /// For a count, its [`Reset`].
    pub rate: f32,
    pub burst: Tokens,
    /// The local debt after the last request.
    pub owed: Tokens,
    /// Zero if every request was refused, and less if estimates were given back.
    pub spent: Tokens,
    /// Tokens charged on top, for what the other replicas are taken to have admitted.
    pub guessed: Tokens,
    /// The time of the first request.
    pub since: Seconds,
}

impl Spend {
    pub fn bucket(&self) -> u64 {
        self.client ^ u64::from(self.scope)
    }

    /// Whether the client could soon be refused, so that other replicas need to know.
    pub fn is_near_limit(&self) -> bool {
        self.owed > tokens(1.0) && self.owed >= self.burst / 2.0
    }

    /// Whether a store of `capacity` that holds `held` takes this. A fifth is kept for those near their limit.
    pub fn fits(&self, held: usize, capacity: usize) -> bool {
        held < if self.is_near_limit() { capacity } else { capacity / 5 * 4 }
    }

    /// For a count, the seconds by which its period ends after that of a count with this `rate`.
    pub fn ends_after(&self, rate: f32) -> i64 {
        let resets = Reset::in_rate(self.rate).zip(Reset::in_rate(rate));
        resets.map_or(0, |(own, theirs)| own.seconds_after(theirs))
    }

    pub fn merge(&mut self, later: &Self) {
        if self.ends_after(later.rate) != 0 {
            *self = *later;
            return;
        }
        *self = Self {
            spent: self.spent + later.spent,
            guessed: self.guessed + later.guessed,
            since: if self.spent > Tokens::ZERO {
                self.since.min(later.since)
            } else {
                later.since
            },
            ..*later
        };
    }
}

pub struct Reporter {
    store: Store,
    fleet: Fleet,
    view_key: Key,
    view: View,
    spends: Vec<Spend>,
    places: HashMap<u64, usize>,
    dropped: i64,
    profile: Profile,
}

impl Reporter {
    pub fn new(store: &Store, config: &Config, fleet: &Fleet) -> Self {
        let view_key = View::key(store);
        Self {
            store: store.clone(),
            fleet: fleet.clone(),
            view: View::read(store, &view_key),
            view_key,
            spends: Vec::new(),
            places: HashMap::new(),
            dropped: 0,
            profile: Profile::new(config),
        }
    }

    /// The number of replicas to split a new client's quota between, if Redis cannot be asked.
    pub fn split(&self) -> Option<f64> {
        (self.view.failing != 0).then(|| self.view.replicas(&self.fleet).into())
    }

    pub fn record(&mut self, client: ClientId, windows: &[Window], spent: Tokens, now: Seconds) {
        for window in windows {
            let spent = spent.min(window.most());
            let spend = Spend {
                client,
                scope: window.scope,
                rate: window.pace().0 as f32,
                burst: window.burst,
                owed: window.owed,
                spent,
                guessed: spent * (window.markup - 1.0),
                since: now,
            };
            let place = self.places.get(&spend.bucket());
            if let Some(earlier) = place.and_then(|place| self.spends.get_mut(*place)) {
                earlier.merge(&spend);
            } else if spend.fits(self.spends.len(), CAPACITY) {
                self.places.insert(spend.bucket(), self.spends.len());
                self.spends.push(spend);
            } else {
                self.dropped += 1;
            }
        }
    }

    /// Has the bucket's debt fetched, with no word on its terms.
    pub fn ask(&mut self, client: ClientId, scope: u32) {
        if self.spends.len() < CAPACITY {
            self.spends.push(Spend { client, scope, ..Spend::zeroed() });
        }
    }

    /// Tells the controller what it needs to know of this config.
    pub fn publish(&self) {
        self.profile.publish(&self.store);
    }

    /// Says whether anything is left to hand over.
    pub fn tick(&mut self) -> bool {
        self.view = View::read(&self.store, &self.view_key);
        count_dropped(&self.store, std::mem::take(&mut self.dropped));
        if self.spends.is_empty() {
            return false;
        }
        let mut room = false;
        let stored = self.store.update_bytes(&key(&self.store), &mut |bytes| {
            room = bytes.len() < CAPACITY * size_of::<Spend>();
            if room {
                bytes.extend_from_slice(bytemuck::cast_slice(&self.spends));
            }
            room
        });
        if stored && room {
            self.spends.clear();
            self.places.clear();
        }
        !self.spends.is_empty()
    }
}

fn key(store: &Store) -> Key {
    store.key(&OUTBOX, b"")
}

/// Empties the outbox into `receive`.
pub fn drain(store: &Store, receive: &mut dyn FnMut(Spend)) {
    let taken = super::drain(store, &key(store));
    let mut rest = taken.as_slice();
    while let Some(spend) = take(&mut rest) {
        receive(spend);
    }
}

pub fn count_dropped(store: &Store, reports: i64) {
    if reports > 0 {
        store.host.add(store.telemetry.counter("fleet_dropped_reports"), reports);
    }
}
