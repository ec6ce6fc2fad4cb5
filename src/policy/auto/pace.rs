//! How fast the upstream is answering now that a queue has shown, against how it did before.

use super::latency::Latency;
use crate::host::Seconds;
use crate::policy::Observation;
use bytemuck::{Pod, Zeroable};

/// A silence this short, such as a garbage collection, is ridden out.
pub const PAUSE: Seconds = 0.12;
/// So few requests at once, such as one page's, are never taken for a sudden overload.
pub const HANDFUL: f64 = 12.0;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pace {
    /// Successes, and the time they took, since the queue showed. Both fade.
    count: f64,
    span: Seconds,
    /// How much longer a silence that has just ended is still given the benefit of the doubt.
    resuming: Seconds,
    /// The throughput and the load before the queue showed.
    pub earlier_throughput: f64,
    pub earlier_load: f64,
}

impl Pace {
    pub fn remember_calm(&mut self, latency: &Latency) {
        self.earlier_throughput = latency.throughput_usual;
        self.earlier_load = latency.throughput_usual * latency.normal + latency.phantom_load();
    }

    /// `watching` is true while a queue has shown but is not yet taken for an overload.
    pub fn observe(
        &mut self,
        latency: &Latency,
        queueing: bool,
        watching: bool,
        seen: &Observation,
    ) {
        let served = seen.samples.served.count;
        // What comes after a silence shows the upstream's pace; the silence itself does not.
        let resumed = watching && served > 0.0 && self.is_silence(latency.silence_ended, 6.0);
        self.resuming = if resumed { PAUSE } else { self.resuming - seen.elapsed };
        let keep = if queueing && !resumed {
            (-seen.elapsed / latency.normal.max(0.1)).exp()
        } else {
            0.0
        };
        self.count = self.count * keep + served;
        self.span = self.span * keep + seen.elapsed;
    }

    /// Whether so many answers would usually have come in a gap that chance cannot explain it.
    fn is_silence(&self, gap: Seconds, answers: f64) -> bool {
        gap >= 0.05 && gap * self.earlier_throughput > answers
    }

    /// Whether this tick's successes waited through a silence for much of their time.
    pub fn broke_silence(&self, latency: &Latency, seen: &Observation) -> bool {
        let (gap, waited) = (latency.silence_ended, seen.samples.served.latency());
        gap > 0.7 * waited && self.is_silence(gap, 6.0)
            || gap > 0.4 * waited && self.is_silence(gap, 15.0)
    }

    /// Leans on the earlier throughput until a few requests have come back.
    pub fn throughput(&self, latency: &Latency) -> f64 {
        let lean = (1.5 / self.earlier_throughput).min(1.5 * latency.normal);
        (self.count + lean * self.earlier_throughput) / (self.span + lean)
    }

    /// With nothing coming back it may be a pause. A trickle shows a real loss of capacity.
    pub fn is_trickling(&self, answers: f64) -> bool {
        self.count >= answers && self.resuming <= 0.0
    }

    /// The most load that chance, or a release twice as slow, would explain.
    pub fn ordinary_load(&self, latency: &Latency) -> f64 {
        let usual = self.earlier_throughput * latency.normal;
        (2.0 * usual + 2.0 * usual.sqrt() + 3.0).max(HANDFUL) + latency.phantom_load()
    }
}
