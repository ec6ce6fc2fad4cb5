//! What the leader saves of one upstream, for the next leader and for the status view.

use crate::policy::journal::Journal;
use crate::policy::{Condition, Learned, Unrelieved};
use crate::store::{Key, Kind, Record, Store, take};
use crate::units::{Seconds, TokenRate};
use bytemuck::{Pod, Zeroable};

const CHECKPOINT: Kind = Kind { name: "state", upgrades: &[keep_the_ceiling] };

/// A reading that may be unknown. Zeroes are unknown.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Gauge {
    value: f64,
    known: u64,
}

impl From<Option<f64>> for Gauge {
    fn from(value: Option<f64>) -> Self {
        Self { value: value.unwrap_or(0.0), known: value.is_some().into() }
    }
}

impl Gauge {
    pub fn get(self) -> Option<f64> {
        (self.known != 0).then_some(self.value)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Summary {
    /// Zero until the first step.
    pub stamp: Seconds,
    /// What the ceiling's bucket refills at, and the configured start when that was last set. If
    /// they are equal nothing was learned.
    pub rate: TokenRate,
    pub start: TokenRate,
    /// The rate, or less while bounds let less through. For a fleet, both are the whole fleet's.
    pub ceiling: TokenRate,
    /// This proxy's part of the ceiling.
    pub own_ceiling: TokenRate,
    pub latency_p95: Gauge,
    pub normal_latency: Gauge,
    pub error_rate: Gauge,
    pub saturation: Gauge,
    /// A [`Condition`], and an [`Unrelieved`] or zero.
    pub condition: u32,
    pub unrelieved: u32,
    pub in_flight: u64,
    pub journal: Journal,
}

impl Summary {
    pub fn condition(&self) -> &'static str {
        Condition::NAMES.get(self.condition as usize).unwrap_or(&"")
    }

    pub fn unrelieved(&self) -> Option<&'static str> {
        Unrelieved::NAMES.get((self.unrelieved as usize).checked_sub(1)?).copied()
    }
}

pub type Checkpoint = Record<Summary, Learned>;

pub fn key(store: &Store, cluster: &str) -> Key {
    store.key(&CHECKPOINT, cluster.as_bytes())
}

/// Version 1 held the ceiling and its journal, around readings that are measured anew within seconds.
fn keep_the_ceiling(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let mut checkpoint = Checkpoint::empty();
    let summary = &mut checkpoint.head;
    (summary.stamp, summary.rate, summary.start) =
        (take(&mut bytes)?, take(&mut bytes)?, take(&mut bytes)?);
    (summary.ceiling, summary.own_ceiling) = (summary.rate, summary.rate);
    take::<[f64; 61]>(&mut bytes)?;
    summary.journal = take(&mut bytes)?;
    Some(checkpoint.encode())
}
