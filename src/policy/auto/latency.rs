//! An upstream's latency: what it is now, and what it is with no queue.

use crate::config::Adapt;
use crate::host::Seconds;
use crate::measure::samples::Moments;
use crate::policy::Observation;
use bytemuck::{Pod, Zeroable};

/// The recent window aims at this many samples: about 6% of error on a typical service.
const RECENT_SAMPLES: f64 = 24.0;
const SHORTEST_WINDOW: Seconds = 0.08;
const TRUSTED: f64 = 50.0;
/// Below this elasticity, latency is not coming from a queue of ours.
const NO_QUEUE: f64 = 0.4;
/// When held requests are this share of all, they are the upstream's real work.
const HELD_MAJORITY: f64 = 0.85;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Latency {
    /// The mean with no queue; zero until it is known.
    pub normal: Seconds,
    pub recent: Moments,
    /// The variance of unqueued latencies, relative to their mean squared.
    variation: f64,
    /// How far `recent` is from having been reset, from 0 to 1.
    settled: f64,
    /// The samples behind `normal`, up to the few dozen that make it trustworthy.
    evidence: f64,
    /// Requests per second that were counted in the load, and then turned out to be held.
    set_aside_rate: f64,
    /// The samples that the next look at elasticity will use, and the time they cover.
    pub block: Moments,
    pub block_span: Seconds,
    /// Successes per second, over about half a latency and over several seconds.
    pub throughput_now: f64,
    pub throughput_usual: f64,
    /// The time since `normal` was first known, and since the last success.
    age: Seconds,
    pub silence: Seconds,
    /// The silence before this tick's successes.
    pub silence_ended: Seconds,
    /// The root mean square of recent latencies. It rises at once and falls slowly.
    tail: Seconds,
    outcomes: f64,
    held: f64,
    tally_span: Seconds,
}

/// Moves `rate` towards `count` per `elapsed`, with the time constant `over`.
pub fn smooth_rate(rate: &mut f64, count: f64, elapsed: Seconds, over: Seconds) {
    let keep = (-elapsed / over).exp();
    *rate = *rate * keep + count / elapsed * (1.0 - keep);
}

impl Latency {
    pub fn observe(&mut self, seen: &Observation) {
        let (served, elapsed) = (&seen.samples.served, seen.elapsed);
        // Quick requests come back first, so widely spread latencies need a longer look.
        let spread = 2.5 * self.variation * self.recent.latency().min(4.0 * self.normal);
        let shortest = spread.max(0.4 * self.normal).max(SHORTEST_WINDOW);
        let by_count = (served.count / RECENT_SAMPLES).min(elapsed / shortest);
        let by_age = elapsed / (10.0 * self.recent.latency()).max(1.0);
        self.recent.blend((-by_count.max(by_age)).exp(), served);
        self.settled = (self.settled + elapsed / shortest).min(1.0);
        smooth_rate(
            &mut self.set_aside_rate,
            seen.samples.counts.set_aside,
            elapsed,
            self.normal.max(0.2),
        );
        self.block.blend(1.0, served);
        self.block_span += elapsed;
        smooth_rate(&mut self.throughput_now, served.count, elapsed, (self.normal / 2.0).max(0.04));
        self.silence_ended = self.silence;
        self.silence = if served.count > 0.0 { 0.0 } else { self.silence + elapsed };
        self.age += if self.normal > 0.0 { elapsed } else { 0.0 };
        let usual = (30.0 / self.throughput_usual).min(20.0).max(15.0 * self.normal).max(1.0);
        smooth_rate(
            &mut self.throughput_usual,
            served.count,
            elapsed,
            usual.min(self.age + elapsed),
        );

        if self.normal == 0.0 && self.block.count >= 4.0 {
            self.normal = self.block.latency().max(1e-5);
        } else if self.is_current() {
            let plausible = self.recent.latency() + 2.5 * self.recent.latency_error();
            self.normal = self.normal.min(plausible.max(1e-5));
        }
        if self.is_current() && self.recent.latency() < 1.5 * self.normal {
            let variation =
                self.recent.latency_variance() / self.recent.latency().powi(2).max(1e-12);
            self.variation += (variation - self.variation)
                * (served.count / (self.evidence + 4.0 * served.count + 1.0)).min(elapsed);
            // Trust takes a calm spell as well as samples.
            if seen.samples.counts.shed_for_load == 0.0 {
                self.evidence = (self.evidence + served.count.min(0.75)).min(TRUSTED);
            }
        }
        let keep = (-elapsed / (3.0 * self.tail).max(0.5)).exp();
        self.tail = (self.tail * keep).max(self.recent.rms_latency()).max(self.normal);
        self.watch_held(seen);
    }

    /// Starts afresh if a few quick requests, such as pings, have made the real work look held.
    fn watch_held(&mut self, seen: &Observation) {
        self.outcomes += seen.samples.counts.outcomes;
        self.held += seen.samples.counts.held;
        self.tally_span += seen.elapsed;
        if self.outcomes >= 30.0 && self.tally_span >= 1.0 {
            if self.held > HELD_MAJORITY * self.outcomes {
                *self = Self::zeroed();
            }
            (self.outcomes, self.held, self.tally_span) = (0.0, 0.0, 0.0);
        }
    }

    pub fn forget_recent(&mut self) {
        (self.recent, self.settled) = (Moments::default(), 0.0);
    }

    /// Keeps what `recent` says, but lets the next few samples outweigh it.
    pub fn discount_recent(&mut self) {
        let weight = (2.0 / self.recent.count.max(2.0)).min(1.0);
        self.recent.blend(weight, &Moments::default());
        self.settled = 0.0;
    }

    /// Replaces `recent`, which a descent has left low, with an upstream just full at this capacity.
    pub fn assume_full(&mut self, capacity: f64) {
        let mut full = Moments::default();
        full.record(self.phantom_load() + capacity * self.normal, self.normal);
        full.blend(RECENT_SAMPLES, &Moments::default());
        (self.recent, self.settled) = (full, 0.0);
    }

    /// Whether `recent` has enough behind it to be acted on.
    pub fn is_current(&self) -> bool {
        self.recent.count >= 6.0 && self.settled >= 1.0
    }

    /// The most that the latency can plausibly be, by this tick's successes alone.
    pub fn latest(&self, seen: &Observation) -> Seconds {
        let served = &seen.samples.served;
        let doubt = 1.5
            * (self.variation.max(0.01) / served.count).sqrt()
            * served.latency().max(self.normal);
        // Where many requests are far quicker than the rest, they can hide a queue.
        let hidden = if self.variation > 0.7 { self.recent.latency() } else { 0.0 };
        (served.latency() + doubt).max(hidden)
    }

    /// A proxy that starts in an overload first sees the tail of a queue that is draining, so its
    /// `normal` has to fall as fast as the latency does.
    pub fn follow_draining(&mut self, seen: &Observation) {
        let latest = self.latest(seen).min(2.0 * seen.samples.served.latency());
        if !self.is_trusted() && latest > 0.0 && latest < self.normal {
            self.normal = latest;
            self.discount_recent();
        }
    }

    pub fn is_trusted(&self) -> bool {
        self.evidence >= TRUSTED
    }

    pub fn measured(&mut self, normal: Seconds) {
        (self.normal, self.evidence) = (normal.max(1e-5), TRUSTED);
    }

    /// Lets `normal` rise, from the load's own ups and downs, at no cost in traffic.
    pub fn relearn(&mut self) {
        // Each block is judged once: looking again and again would find a flat one by chance.
        let precise = self.block.elasticity().is_some_and(|(_, error)| error < 0.12)
            && self.block.count >= 30.0;
        let span = self.block_span / (10.0 * self.normal).max(1.0);
        if span > 1.0 && precise {
            // In small steps, as a queue of other proxies' making does not move with our load either.
            self.accept_if_unqueued(if self.is_trusted() {
                1.25 * self.normal
            } else {
                f64::INFINITY
            });
        }
        if span > 1.0 && precise || span > 10.0 {
            self.new_block();
        }
    }

    pub fn new_block(&mut self) {
        (self.block, self.block_span) = (Moments::default(), 0.0);
    }

    /// Takes the block's latency as normal if it clearly did not move with the load.
    pub fn accept_if_unqueued(&mut self, most: Seconds) -> bool {
        let unqueued = self
            .block
            .elasticity()
            .filter(|(elasticity, error)| elasticity + 2.0 * error < NO_QUEUE);
        if let Some((elasticity, error)) = unqueued {
            self.measured(
                most.min(self.block.latency() * (1.0 - (elasticity - 2.0 * error).max(0.0))),
            );
        }
        unqueued.is_some()
    }

    pub fn round_trip(&self) -> Seconds {
        self.recent.latency().max(self.normal)
    }

    /// The time that recent successes spent queueing.
    pub fn delay(&self) -> Seconds {
        (self.recent.latency() - self.normal).max(0.0)
    }

    /// The part of the load that is held requests, too young to have shown themselves.
    pub fn phantom_load(&self) -> f64 {
        if self.normal == 0.0 {
            0.0
        } else {
            (self.set_aside_rate * self.horizon()).min(0.9 * self.recent.load())
        }
    }

    /// What the upstream delivers while it is busy, by Little's law.
    pub fn capacity_of(&self, samples: &Moments) -> Option<f64> {
        let capacity =
            (samples.load() - self.phantom_load()).max(0.1 * samples.load()) / samples.latency();
        (samples.count >= 0.5 && capacity.is_finite()).then_some(capacity)
    }

    pub fn capacity(&self) -> Option<f64> {
        self.capacity_of(&self.recent)
    }

    /// The queueing that a burst may cause.
    pub fn budget(&self, adapt: &Adapt) -> Seconds {
        // A typical service's p95 is this much above its mean.
        let configured = adapt.latency_p95.map(|target| target.seconds() - 1.65 * self.normal);
        configured.unwrap_or(0.25).max(1.5 * self.normal).max(0.02)
    }

    /// Probes thin out while they go unanswered, or they alone could keep a small upstream full.
    pub fn probe_every(&self) -> Seconds {
        let least = (2.0 * self.normal).max(0.25);
        (0.5 * self.silence).max(self.recent.latency()).clamp(least, (2.0 * least).max(1.5))
    }

    /// The age past which an overtaken request counts as held.
    pub fn horizon(&self) -> Seconds {
        if self.normal == 0.0 { f64::INFINITY } else { 0.1 + 3.0 * self.tail }
    }
}
