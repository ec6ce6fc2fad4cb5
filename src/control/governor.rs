//! Runs the policy for one gate, and publishes its limits.

use super::Observation;
use super::auto::Auto;
use super::gauges::Gauges;
use super::journal::{Cause, Change, Journal, Signal, rounded};
use super::shares::ShareTuning;
use super::signals::Signals;
use super::step::Step;
use crate::config::{Config, Policy};
use crate::digest::fingerprint;
use crate::fleet::Portion;
use crate::gate::samples::Samples;
use crate::gate::{Gate, Limits};
use crate::host::Seconds;
use crate::shared::{Record, Shared};
use crate::telemetry::cluster_label;
use crate::upstream_stats::Reading;
use bytemuck::{Pod, Zeroable};

/// How long a gate is watched after its last traffic.
const WATCH: Seconds = 2.0;
const FOLLOW_STATS: Seconds = 30.0;
/// A watched gate with hardly any traffic is stepped this often, and an idle one that often.
/// In between, a worker wakes it when requests come again.
const QUIET_STEP: Seconds = 0.09;
const IDLE_STEP: Seconds = 5.0;
const LIMITS_LAST: Seconds = 3.0 * IDLE_STEP;
const SAVE_EVERY: Seconds = 0.25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    /// Nothing is being shed.
    Open,
    /// The ceiling's rate is refusing requests.
    AtCeiling,
    /// The upstream is queueing, and requests in flight are bounded.
    Overloaded,
    /// Errors are holding traffic back.
    Failing,
}

impl Condition {
    pub fn name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::AtCeiling => "at_ceiling",
            Self::Overloaded => "overloaded",
            Self::Failing => "failing",
        }
    }
}

/// All that is known of one upstream. It is kept in shared data for the next lease holder.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct State {
    stamp: Seconds,
    pub ceiling: f64,
    /// The configured start when the ceiling was last set. If they are equal nothing was learned.
    start: f64,
    last_refusal: Seconds,
    shares: ShareTuning,
    pub signals: Signals,
    pub journal: Journal,
    pub auto: Auto,
    step: Step,
}

impl State {
    pub fn read(shared: &Shared, cluster: &str) -> Self {
        shared.read::<Self, u8, u8>(&Self::key(shared, cluster)).head
    }

    fn key(shared: &Shared, cluster: &str) -> Vec<u8> {
        shared.key("state", cluster.as_bytes())
    }

    pub fn condition(&self) -> Condition {
        let refusing = self.last_refusal > 0.0 && self.stamp - self.last_refusal < 1.0;
        self.auto.condition().unwrap_or(if refusing {
            Condition::AtCeiling
        } else {
            Condition::Open
        })
    }

    /// The limits to publish, and the change if the ceiling has turned.
    fn advance(
        &mut self,
        config: &Config,
        seen: &Observation,
        fair_progress: f64,
        portion: &Portion,
    ) -> (Limits, Option<Change>) {
        let bounds = config.bounds();
        let policy = config.adapt.policy;
        let (first, before) = (self.stamp == 0.0, self.ceiling);
        let restart = first || self.ceiling == self.start || policy == Policy::Off;
        self.start = bounds.start();
        self.ceiling = bounds.bound(if restart { self.start } else { self.ceiling });
        self.stamp = seen.now;
        self.signals.observe(seen);
        if seen.samples.counts.shed_for_rate > 0.0 {
            self.last_refusal = seen.now;
        }

        // A fleet's ceiling is kept whole here, and the policy is shown this replica's part of it.
        let narrowed = portion.narrow(config);
        let (share, config) =
            narrowed.as_ref().map_or((1.0, config), |(share, config)| (*share, config));
        let moved: Option<(f64, Cause)> = match policy {
            Policy::Auto => self.auto.observe(config, self.ceiling * share, seen),
            Policy::Step => self.step.observe(&config.adapt, self.ceiling * share, seen),
            Policy::Off => None,
        };
        self.ceiling = moved.map_or(self.ceiling, |(ceiling, _)| bounds.bound(ceiling / share));
        let mut limits = Limits::at_rate(config, self.ceiling * share);
        match policy {
            Policy::Auto => self.auto.restrict(config, &mut limits),
            _ => self.auto = Auto::zeroed(),
        }
        portion.apply_cap(&mut limits);
        self.shares.tune(seen, fair_progress, &mut limits);
        limits.valid_until = seen.now + LIMITS_LAST;

        let cause = moved.map_or(Signal::Config.at(0.0), |(_, cause)| cause);
        let change = Change {
            at: seen.now,
            from: if first { self.start } else { before },
            to: self.ceiling,
            cause,
        };
        let turned = change.from != change.to && self.journal.record(change);
        (limits, turned.then_some(change))
    }
}

pub struct Governor {
    pub cluster: String,
    pub fingerprint: u64,
    pub portion: Portion,
    gate_key: Vec<u8>,
    // Boxed, so that each tick's walk over hundreds of idle governors stays in cache.
    state: Box<State>,
    gauges: Box<Gauges>,
    watched_until: Seconds,
    followed_until: Seconds,
    due: Seconds,
    saved: Seconds,
}

impl Governor {
    pub fn new(shared: &Shared, cluster: String) -> Self {
        Self {
            fingerprint: fingerprint(&cluster),
            portion: Portion::default(),
            gate_key: Gate::key(shared, &cluster),
            state: Box::new(State::read(shared, &cluster)),
            gauges: Box::new(Gauges::new(shared, &cluster)),
            cluster,
            watched_until: 0.0,
            followed_until: 0.0,
            due: 0.0,
            saved: 0.0,
        }
    }

    /// Makes the next tick step this gate.
    pub fn wake(&mut self) {
        self.due = 0.0;
    }

    pub fn is_watched(&self, now: Seconds) -> bool {
        now < self.watched_until
    }

    /// Stats are followed while there is traffic, whether or not it passes the filter.
    pub fn follows_stats(&self, now: Seconds) -> bool {
        now < self.followed_until
    }

    pub fn tick(&mut self, shared: &Shared, config: &Config, stats: Option<Reading>, now: Seconds) {
        // Stats of an idle cluster need not wake its gate: a gateway has hundreds of those.
        let news = stats.is_some_and(|stats| {
            self.is_watched(now) || stats.completed + stats.in_flight > 0 || stats.p95.is_some()
        });
        if now < self.due && !news {
            return;
        }
        let elapsed =
            if self.state.stamp > 0.0 { (now - self.state.stamp).max(1e-3) } else { 0.025 };
        let wall_clock = shared.host.wall_clock();
        let stepped = Gate::update(shared, &self.gate_key, &Limits::initial(config), now, |gate| {
            let samples = std::mem::replace(&mut gate.head.samples, Samples::zeroed());
            let seen = Observation {
                now,
                wall_clock,
                elapsed,
                samples,
                in_flight: gate.in_flight(),
                load: gate.load(),
                mean_age: gate.mean_age(),
                burst_used: gate.burst_used(),
                stats,
            };
            let mut state = *self.state;
            let (limits, turn) =
                state.advance(config, &seen, gate.head.shares.progress(), &self.portion);
            gate.publish(limits);
            (state, limits, turn, gate.in_flight(), samples.counts, seen.load)
        });
        let Some((state, limits, turn, in_flight, counts, load)) = stepped else {
            return;
        };
        let moved = state.ceiling != self.state.ceiling;
        *self.state = state;
        self.portion.observe(&counts, &limits, elapsed);

        let traffic =
            counts.admitted + counts.outcomes + counts.shed_for_rate + counts.shed_for_load;
        if traffic > 0.0
            || in_flight > 0
            || state.step.is_pending() && config.adapt.policy == Policy::Step
        {
            self.watched_until = now + WATCH;
        }
        if self.is_watched(now) || stats.is_some_and(|stats| stats.completed > 0) {
            self.followed_until = now + FOLLOW_STATS;
        }
        let unbounded = limits.load.is_infinite();
        let empty = traffic == 0.0 && in_flight == 0 && config.adapt.policy != Policy::Step;
        self.due = now
            + match self.is_watched(now) {
                false => IDLE_STEP,
                true if unbounded && empty => WATCH / 2.0,
                true if unbounded && traffic + load < 4.0 => QUIET_STEP,
                true => 0.0,
            };
        if let Some(Change { from, to, cause, .. }) = turn {
            let rate = |rate: f64| {
                if rate.is_finite() { format!("{}/s", rounded(rate)) } else { "none".into() }
            };
            let (limiter, cluster) = (&shared.telemetry.label, cluster_label(&self.cluster));
            log::info!(
                "tidegate {limiter}: ceiling of {cluster} {} -> {}: {cause}",
                rate(from),
                rate(to)
            );
        }
        if moved || now - self.saved >= SAVE_EVERY || !self.is_watched(now) {
            self.saved = now;
            let bounds = config.bounds();
            let at_floor = state.ceiling <= bounds.min() && bounds.min() < bounds.start();
            self.gauges.record(shared, &state, &limits, in_flight, at_floor);
            shared.update(&State::key(shared, &self.cluster), |record: &mut Record<State>| {
                record.head = state
            });
        }
    }
}
