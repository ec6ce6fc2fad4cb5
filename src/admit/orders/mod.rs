//! An operator's orders: blocks, grants, resets and the cap on the ceiling.
//!
//! They are one list in shared data. Workers and the controller keep a copy, and look on their
//! ticks whether it has changed, so a request costs no call into the host for them.

mod desk;

pub use desk::{Desk, Job};

use super::quota::Grant;
use crate::request::digest::ClientId;
use crate::store::{Kind, Record, Store};
use crate::units::{Seconds, TokenRate, tokens};
use bytemuck::{Pod, Zeroable};

const ORDERS: Kind = Kind::new("orders");

/// The most that a limiter takes. Replicas that take orders at one moment can pass it together.
pub const MAX_ORDERS: usize = 1_000;

/// What an order is about. A later order for the same subject replaces an earlier one.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Subject {
    pub client: ClientId,
    /// The bucket of a grant or a reset.
    pub scope: u32,
    pub kind: u32,
}

/// Redis holds these too, and `orders.lua` reads the fields up to `kept_until`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Order {
    pub subject: Subject,
    pub id: u64,
    pub made: Seconds,
    /// An order that has already ended lifts the one before it.
    pub until: Seconds,
    /// It is kept for as long as any that it replaced, which a replica may yet bring back.
    pub kept_until: Seconds,
    /// A grant's tokens, or the cap's rate. A block has 1 if its key may itself be a digest.
    pub amount: f64,
    pub digest: u64,
    /// The scope of the bucket that a grant's tokens are counted in.
    pub grant_scope: u32,
    pub delivery: u32,
    /// The key's source, a NUL, and the limit's name.
    label: [u8; 128],
}

impl Order {
    pub const BLOCK: u32 = 1;
    pub const GRANT: u32 = 2;
    /// `buckets.lua` knows this number.
    pub const RESET: u32 = 3;
    pub const CEILING: u32 = 4;

    /// Values of `delivery`: Redis has it, has never had it, or has lost it.
    pub const DELIVERED: u32 = 0;
    pub const NEW: u32 = 1;
    pub const LOST: u32 = 2;

    pub fn set_label(&mut self, source: &str, limit: &str) {
        let text = source.bytes().take(64).chain([0]).chain(limit.bytes());
        self.label.fill(0);
        self.label.iter_mut().zip(text).for_each(|(slot, byte)| *slot = byte);
    }

    /// The key's source and the limit's name.
    pub fn label(&self) -> [String; 2] {
        let mut parts = self.label.split(|byte| *byte == 0);
        [(); 2].map(|()| String::from_utf8_lossy(parts.next().unwrap_or_default()).into())
    }

    /// The order on a clock that is `ahead` of this one.
    pub fn shifted(mut self, ahead: Seconds) -> Self {
        for time in [&mut self.made, &mut self.until, &mut self.kept_until] {
            *time += ahead;
        }
        self
    }

    pub fn grant(&self) -> Grant {
        Grant { scope: self.grant_scope, size: tokens(self.amount), lasts: self.until - self.made }
    }
}

/// The head is the version of the fleet's orders that was last heard from Redis.
pub type Book = Record<f64, Order>;

pub fn read(store: &Store) -> Book {
    store.read(&store.key(&ORDERS, b""))
}

/// Applies `change` to the orders that are still kept. False if it could not be stored.
pub fn update(store: &Store, now: Seconds, change: &mut dyn FnMut(&mut Book)) -> bool {
    let stored = store.update(&store.key(&ORDERS, b""), |book: &mut Book| {
        book.first.retain(|order| now < order.kept_until);
        change(book);
    });
    Desk::update(store, now, &mut |desk| desk.edition += 1);
    stored.is_some()
}

pub fn erase(store: &Store) {
    store.erase(&store.key(&ORDERS, b""));
}

/// A copy of the orders.
#[derive(Default)]
pub struct Orders {
    edition: u64,
    pub fleet_version: f64,
    pub all: Vec<Order>,
}

impl Orders {
    /// Catches up with `desk`, and says whether there was anything new.
    pub fn follow(&mut self, store: &Store, desk: &Desk) -> bool {
        let changed = std::mem::replace(&mut self.edition, desk.edition) != desk.edition;
        if changed {
            Book { head: self.fleet_version, first: self.all, .. } = read(store);
        }
        changed
    }

    pub fn in_force(&self, kind: u32, now: Seconds) -> impl Iterator<Item = &Order> {
        self.all.iter().filter(move |order| order.subject.kind == kind && now < order.until)
    }

    /// The cap on the ceiling, and when it ends.
    pub fn cap(&self, now: Seconds) -> Option<(TokenRate, Seconds)> {
        let order = self.in_force(Order::CEILING, now).next()?;
        Some((TokenRate::new(order.amount), order.until))
    }
}
