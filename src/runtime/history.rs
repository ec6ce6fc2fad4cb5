//! The last minutes of one upstream, for the status page's charts.

use super::checkpoint::Summary;
use crate::measure::samples::Counts;
use crate::store::{Key, Kind, Store, take};
use crate::units::{Seconds, Tokens, seconds};

const HISTORY: Kind = Kind::new("history");

const STEP: Seconds = seconds(2.0);
pub const SPAN: Seconds = seconds(300.0);

/// The time, demand, admitted, the ceiling and p95. What is unknown or absent is not finite.
pub type Point = [f64; 5];

pub fn key(store: &Store, cluster: &str) -> Key {
    store.key(&HISTORY, cluster.as_bytes())
}

/// Oldest first.
pub fn read(store: &Store, cluster: &str) -> Vec<Point> {
    let bytes = store.read_bytes(&key(store, cluster));
    let mut rest = bytes.as_slice();
    std::iter::from_fn(|| take(&mut rest)).collect()
}

#[derive(Default)]
pub struct Recorder {
    span: Seconds,
    demanded: Tokens,
    admitted: Tokens,
    had_traffic: bool,
}

impl Recorder {
    /// Adds what was counted over `elapsed`. An idle upstream is recorded once, and then not at all.
    pub fn add(
        &mut self,
        store: &Store,
        cluster: &str,
        counts: &Counts,
        elapsed: Seconds,
        summary: &Summary,
    ) {
        self.span += elapsed;
        self.demanded += counts.demanded;
        self.admitted += counts.admitted;
        if self.span < STEP {
            return;
        }
        let next = Self { had_traffic: self.demanded > Tokens::ZERO, ..Self::default() };
        let Self { span, demanded, admitted, had_traffic } = std::mem::replace(self, next);
        let p95 = summary.latency_p95.get().unwrap_or(f64::NAN);
        let point: Point = [
            summary.stamp.0,
            demanded.per(span).0,
            admitted.per(span).0,
            summary.own_ceiling.0,
            p95,
        ];
        if had_traffic || self.had_traffic {
            store.update_bytes(&key(store, cluster), &mut |bytes| {
                bytes.extend_from_slice(bytemuck::bytes_of(&point));
                let most = (SPAN / STEP) as usize * size_of::<Point>();
                bytes.drain(..bytes.len().saturating_sub(most));
                true
            });
        }
    }
}
