//! Where the status listener leaves commands for the filters, since only they have the whole config.

use super::Order;
use crate::store::{Kind, Record, Store};
use crate::units::{Seconds, seconds};
use bytemuck::{Pod, Zeroable};

const DESK: Kind = Kind::new("desk");

/// A job whose answer nobody has collected is dropped after this long.
const KEPT_FOR: Seconds = seconds(10.0);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Job {
    /// As far as the command alone describes it.
    pub order: Order,
    /// Where its answer is kept.
    pub tray: u32,
    /// Not zero once a filter has taken it.
    pub taken: u32,
}

pub struct Desk {
    /// Rises with each change to the orders.
    pub edition: u64,
    pub jobs: Vec<Job>,
}

impl Desk {
    pub fn read(store: &Store) -> Self {
        let record: Record<u64, Job> = store.read(&store.key(&DESK, b""));
        Self { edition: record.head, jobs: record.first }
    }

    /// False if the change could not be stored.
    pub fn update(store: &Store, now: Seconds, change: &mut dyn FnMut(&mut Self)) -> bool {
        let stored = store.update(&store.key(&DESK, b""), |record: &mut Record<u64, Job>| {
            let mut desk = Self { edition: record.head, jobs: std::mem::take(&mut record.first) };
            desk.jobs.retain(|job| now - job.order.made < KEPT_FOR);
            change(&mut desk);
            (record.head, record.first) = (desk.edition, desk.jobs);
        });
        stored.is_some()
    }
}
