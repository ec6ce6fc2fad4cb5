//! What the workers saw of an upstream since the controller last looked.

use crate::host::Seconds;
use bytemuck::{Pod, Zeroable};

/// Sums over requests of their latency, and of the load they met: the requests in flight when
/// they were admitted, themselves included.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Moments {
    pub count: f64,
    load: f64,
    latency: f64,
    load_squared: f64,
    latency_squared: f64,
    product: f64,
}

impl Moments {
    pub fn record(&mut self, load: f64, latency: Seconds) {
        let (load_squared, latency_squared, product) =
            (load * load, latency * latency, load * latency);
        self.blend(
            1.0,
            &Self { count: 1.0, load, latency, load_squared, latency_squared, product },
        );
    }

    /// Keeps this share of the old sums and adds the new.
    pub fn blend(&mut self, keep: f64, new: &Self) {
        let sums: &mut [f64; 6] = bytemuck::cast_mut(self);
        for (sum, new) in sums.iter_mut().zip(bytemuck::cast::<_, [f64; 6]>(*new)) {
            *sum = *sum * keep + new;
        }
    }

    fn mean(&self, sum: f64) -> f64 {
        if self.count > 0.0 { sum / self.count } else { 0.0 }
    }

    pub fn load(&self) -> f64 {
        self.mean(self.load)
    }

    pub fn latency(&self) -> Seconds {
        self.mean(self.latency)
    }

    pub fn rms_latency(&self) -> Seconds {
        self.mean(self.latency_squared).sqrt()
    }

    pub fn load_variance(&self) -> f64 {
        (self.mean(self.load_squared) - self.load() * self.load()).max(0.0)
    }

    pub fn latency_variance(&self) -> f64 {
        (self.mean(self.latency_squared) - self.latency() * self.latency()).max(0.0)
    }

    /// The standard error of the mean latency.
    pub fn latency_error(&self) -> Seconds {
        (self.latency_variance() / (self.count - 1.0).max(1.0)).sqrt()
    }

    /// How latency moves with load, and the standard error of that: 1 behind a queue, 0 with none.
    pub fn elasticity(&self) -> Option<(f64, f64)> {
        let spread = self.load_variance();
        if self.count < 10.0 || spread < 0.05 || self.latency <= 0.0 {
            return None;
        }
        let slope = (self.mean(self.product) - self.load() * self.latency()) / spread;
        let residual = (self.latency_variance() - slope * slope * spread).max(0.0);
        let scale = self.load() / self.latency();
        Some((slope * scale, (residual / spread / (self.count - 2.0)).sqrt() * scale))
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
        let bin = ((latency as f32).to_bits() >> Self::SHIFT).saturating_sub(Self::FIRST).min(63);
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
                return Some((edge(bin) + (edge(bin + 1) - edge(bin)) * rank / count).into());
            }
            rank -= count;
        }
        None
    }
}

/// Which clients and endpoints were seen, one bit for each by its hash.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Spread {
    pub clients: u64,
    pub endpoints: u64,
}

impl Spread {
    /// New ids count as one client, or one sender could make its errors look like everyone's.
    pub const NEWCOMERS: u64 = 1 << 63;

    pub fn add(&mut self, other: Self) {
        self.clients |= other.clients;
        self.endpoints |= other.endpoints;
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counts {
    /// Tokens admitted.
    pub admitted: f64,
    /// Requests from ids that are not established.
    pub newcomers: f64,
    pub shed_for_load: f64,
    pub shed_for_rate: f64,

    /// Every request that the upstream answered or failed.
    pub outcomes: f64,
    pub failures: f64,
    /// Prompt 4xx answers.
    pub declined: f64,
    /// Outcomes that took longer than `latency_p95`.
    pub slow: f64,
    /// Outcomes of requests that later ones had long overtaken, such as long polls.
    pub held: f64,
    /// Requests that have just been found to be held.
    pub set_aside: f64,
    /// Of `Samples::failed`, those that timed out or were abandoned.
    pub expired: f64,
}

impl Counts {
    pub fn blend(&mut self, keep: f64, new: &Self) {
        let counts: &mut [f64; 11] = bytemuck::cast_mut(self);
        for (count, new) in counts.iter_mut().zip(bytemuck::cast::<_, [f64; 11]>(*new)) {
            *count = *count * keep + new;
        }
    }

    pub fn error_rate(&self) -> Option<f64> {
        (self.outcomes >= 1.0).then(|| self.failures / self.outcomes)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Samples {
    pub counts: Counts,
    /// Successes that were not held.
    pub served: Moments,

    /// Failures that were not held.
    pub failed: Moments,
    pub seen: Spread,
    pub failing: Spread,
    pub latencies: Histogram,
}

impl Samples {
    pub fn add(&mut self, new: &Self) {
        self.counts.blend(1.0, &new.counts);
        self.served.blend(1.0, &new.served);

        self.failed.blend(1.0, &new.failed);
        self.seen.add(new.seen);
        self.failing.add(new.failing);
        self.latencies.blend(1.0, &new.latencies);
    }
}
