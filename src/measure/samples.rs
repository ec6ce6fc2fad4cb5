//! What the workers saw of an upstream, on its way to the controller.
//!
//! It has a record of its own, which each worker writes once a tick, so that the controller never
//! races with requests.

use super::endpoints::EndpointId;
use crate::store::{Key, Kind, Record, Store};
use crate::units::{Requests, Seconds, Tokens, requests, seconds};
use bytemuck::{Pod, Zeroable};

const SAMPLES: Kind = Kind::new("samples");

/// A worker reports on every tick while it has requests in flight; one this silent has trapped.
pub const WORKER_SILENT: Seconds = seconds(2.0);
/// From one worker in one tick. Beyond that every second one is kept, then every fourth.
const MAX_FROM_WORKER: usize = 128;
/// In the record, which nobody empties while there is no controller.
const MAX_UNREAD: usize = 2048;

/// How much of a request a time covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Span {
    /// From the end of the request to the response's headers.
    Answer,
    /// From there to the end of a streamed response.
    Stream,
}

/// What a request's end says of the upstream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Served,
    /// Answered, but probably without the usual work.
    Declined,
    Failed,
    /// A timeout or the client ended it, so it would have taken longer.
    TimedOut,
    Abandoned,
    /// It has not ended yet.
    Open,
}

/// One request's time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Sample {
    pub start: Seconds,
    pub latency: Seconds,
    /// For how long it held a place under a bound, or would have.
    pub held: Seconds,
    pub endpoint: EndpointId,
    /// Part of the client's id. Zero for all new ids.
    pub client: u32,
    /// How many requests it stands for.
    pub weight: u32,
    span: u16,
    ending: u16,
}

impl Sample {
    pub fn new(span: Span, ending: Ending) -> Self {
        Self { span: span as u16, ending: ending as u16, weight: 1, ..Self::zeroed() }
    }

    pub fn span(&self) -> Span {
        if self.span == Span::Stream as u16 { Span::Stream } else { Span::Answer }
    }

    pub fn ending(&self) -> Ending {
        use Ending::*;
        let endings = [Served, Failed, TimedOut, Abandoned, Open];
        endings.into_iter().find(|ending| *ending as u16 == self.ending).unwrap_or(Declined)
    }

    pub fn end(&self) -> Seconds {
        self.start + self.latency
    }

    fn is_sound(&self) -> bool {
        (self.end() + self.held).is_finite() && self.latency >= Seconds::ZERO
    }
}

/// Latencies from half a millisecond to half a minute, in four bins for each doubling.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Histogram([f32; 64]);

impl Histogram {
    /// A float's exponent and top two bits of mantissa are its bin.
    const SHIFT: u32 = 21;
    const FIRST: u32 = 0.0005f32.to_bits() >> Self::SHIFT;

    pub fn record(&mut self, latency: Seconds) {
        let bin = ((latency.0 as f32).to_bits() >> Self::SHIFT).saturating_sub(Self::FIRST).min(63);
        if let Some(count) = self.0.get_mut(bin as usize) {
            *count += 1.0;
        }
    }

    pub fn blend(&mut self, keep: f64, new: &Self) {
        for (count, new) in self.0.iter_mut().zip(new.0) {
            *count = *count * keep as f32 + new;
        }
    }

    pub fn p95(&self) -> Option<Seconds> {
        let mut rank = self.0.iter().sum::<f32>() * 0.95;
        let edge = |bin: u32| f32::from_bits((Self::FIRST + bin) << Self::SHIFT);
        for (bin, count) in (0..).zip(self.0) {
            if count > 0.0 && rank <= count {
                return Some(seconds(
                    (edge(bin) + (edge(bin + 1) - edge(bin)) * rank / count).into(),
                ));
            }
            rank -= count;
        }
        None
    }
}

/// Exact totals, however few samples are kept.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counts {
    /// What the requests that came, and those that were let in, cost.
    pub demanded: Tokens,
    pub admitted: Tokens,
    /// Requests from ids that are not yet regulars.
    pub newcomers: Requests,
    pub refused_by_bound: Requests,
    pub refused_by_ceiling: Requests,
    /// Every request that the upstream answered or failed.
    pub outcomes: Requests,
    pub failures: Requests,
    /// Outcomes that took longer than `latency_p95`.
    pub slow: Requests,
    /// What those that were served cost.
    pub served: Tokens,
}

impl Counts {
    /// Keeps this share of the old totals and adds the new.
    pub fn blend(&mut self, keep: f64, new: &Self) {
        let counts: &mut [f64; 9] = bytemuck::cast_mut(self);
        for (count, new) in counts.iter_mut().zip(bytemuck::cast::<_, [f64; 9]>(*new)) {
            *count = *count * keep + new;
        }
    }

    pub fn refused(&self) -> Requests {
        self.refused_by_bound + self.refused_by_ceiling
    }

    /// Whether nothing came, and nothing ended.
    pub fn is_empty(&self) -> bool {
        self.demanded + self.admitted == Tokens::ZERO && self.outcomes == Requests::ZERO
    }

    pub fn error_rate(&self) -> Option<f64> {
        (self.outcomes >= requests(1.0)).then(|| self.failures / self.outcomes)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Totals {
    pub counts: Counts,
    pub latencies: Histogram,
}

impl Default for Totals {
    fn default() -> Self {
        Self::zeroed()
    }
}

impl Totals {
    pub fn blend(&mut self, keep: f64, new: &Self) {
        self.counts.blend(keep, &new.counts);
        self.latencies.blend(keep, &new.latencies);
    }
}

/// Requests of about one age that a worker has in flight to one endpoint. It reports totals, never
/// steps, so nothing can leak.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Census {
    pub worker: u64,
    pub stamp: Seconds,
    /// Those that the upstream is working on, as far as they have got.
    pub open: Sample,
    /// Those with no outcome yet, uploads included.
    pub unanswered: u64,
}

/// What has been seen since it was last handed on.
pub struct Samples {
    pub totals: Totals,
    pub samples: Vec<Sample>,
    pub census: Vec<Census>,
    /// One sample in `stride` is kept, and `skipped` have gone by since the last.
    stride: u32,
    skipped: u32,
}

impl Default for Samples {
    fn default() -> Self {
        Record::empty().into()
    }
}

impl From<Record<Totals, Sample, Census>> for Samples {
    fn from(Record { head, first, second }: Record<Totals, Sample, Census>) -> Self {
        Self { totals: head, samples: first, census: second, stride: 1, skipped: 0 }
    }
}

impl Samples {
    pub fn key(store: &Store, cluster: &str) -> Key {
        store.key(&SAMPLES, cluster.as_bytes())
    }

    pub fn record(&mut self, sample: Sample) {
        self.skipped += 1;
        if self.skipped < self.stride {
            return;
        }
        self.skipped = 0;
        self.samples.push(Sample { weight: self.stride, ..sample });
        if self.samples.len() >= MAX_FROM_WORKER {
            self.stride = self.stride.saturating_mul(2);
            let thinned = self.samples.iter().step_by(2);
            self.samples = thinned.map(|kept| Sample { weight: self.stride, ..*kept }).collect();
        }
    }

    /// Hands everything to the controller, in place of this worker's last census.
    pub fn send(&mut self, store: &Store, key: &Key, worker: u64) {
        let sent = store.update(key, |record: &mut Record<Totals, Sample, Census>| {
            record.head.blend(1.0, &self.totals);
            record.first.extend(&self.samples);
            record.first.truncate(MAX_UNREAD);
            record.second.retain(|census| census.worker != worker);
            record.second.extend(&self.census);
        });
        if sent.is_some() {
            *self = Self::default();
        }
    }

    /// Takes what the workers have sent, with the samples in the order that they ended.
    pub fn receive(store: &Store, key: &Key, now: Seconds) -> Option<Self> {
        let mut taken = store.update(key, |record: &mut Record<Totals, Sample, Census>| {
            record.second.retain(|census| now - census.stamp < WORKER_SILENT);
            let left = Record { second: record.second.clone(), ..Record::empty() };
            Self::from(std::mem::replace(record, left))
        })?;
        taken.samples.retain(Sample::is_sound);
        taken.census.retain(|census| census.open.is_sound());
        taken.samples.sort_unstable_by(|a, b| a.end().0.total_cmp(&b.end().0));
        Some(taken)
    }

    pub fn unanswered(&self) -> u32 {
        self.census.iter().map(|census| census.unanswered as u32).fold(0, u32::saturating_add)
    }
}
