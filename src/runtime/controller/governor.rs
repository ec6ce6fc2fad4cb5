//! Runs the policy for one gate, and publishes its limits.

use super::gauges::Gauges;
use super::signals::Signals;
use crate::admit::gate::{Gate, Limits};
use crate::config::{Config, Policy};
use crate::fleet::{Ceiling, Portion};
use crate::host::Seconds;
use crate::measure::samples::Samples;
use crate::measure::upstream_stats::Reading;
use crate::policy::auto::Auto;
use crate::policy::journal::{Cause, Change, Journal, Signal, rounded};
use crate::policy::shares::ShareTuning;
use crate::policy::step::Step;
use crate::policy::{Condition, Observation};
use crate::request::digest::fingerprint;
use crate::store::{Key, Kind, Record, Store};
use crate::telemetry::cluster_label;
use bytemuck::{Pod, Zeroable};

const STATE: Kind = Kind::new("state");

/// How long a gate is watched after its last traffic.
const WATCH: Seconds = 2.0;
const FOLLOW_STATS: Seconds = 30.0;
/// A watched gate with hardly any traffic is stepped this often, and an idle one that often.
/// In between, a worker wakes it when requests come again.
const QUIET_STEP: Seconds = 0.09;
const IDLE_STEP: Seconds = 5.0;
const LIMITS_LAST: Seconds = 3.0 * IDLE_STEP;
const SAVE_EVERY: Seconds = 0.25;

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
    pub fn read(store: &Store, cluster: &str) -> Self {
        store.read::<Self, u8, u8>(&Self::key(store, cluster)).head
    }

    fn key(store: &Store, cluster: &str) -> Key {
        store.key(&STATE, cluster.as_bytes())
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
    gate_key: Key,
    // Boxed, so that each tick's walk over hundreds of idle governors stays in cache.
    state: Box<State>,
    gauges: Box<Gauges>,
    watched_until: Seconds,
    followed_until: Seconds,
    due: Seconds,
    saved: Seconds,
}

impl Ceiling for Governor {
    fn id(&self) -> u64 {
        self.fingerprint
    }

    fn portion(&mut self) -> &mut Portion {
        &mut self.portion
    }

    fn is_watched(&self, now: Seconds) -> bool {
        now < self.watched_until
    }

    fn wake(&mut self) {
        self.due = 0.0;
    }
}

impl Governor {
    pub fn new(store: &Store, cluster: String) -> Self {
        Self {
            fingerprint: fingerprint(&cluster),
            portion: Portion::default(),
            gate_key: Gate::key(store, &cluster),
            state: Box::new(State::read(store, &cluster)),
            gauges: Box::new(Gauges::new(store, &cluster)),
            cluster,
            watched_until: 0.0,
            followed_until: 0.0,
            due: 0.0,
            saved: 0.0,
        }
    }

    /// Stats are followed while there is traffic, whether or not it passes the filter.
    pub fn follows_stats(&self, now: Seconds) -> bool {
        now < self.followed_until
    }

    pub fn tick(&mut self, store: &Store, config: &Config, stats: Option<Reading>, now: Seconds) {
        // Stats of an idle cluster need not wake its gate: a gateway has hundreds of those.
        let news = stats.is_some_and(|stats| {
            self.is_watched(now) || stats.completed + stats.in_flight > 0 || stats.p95.is_some()
        });
        if now < self.due && !news {
            return;
        }
        let elapsed =
            if self.state.stamp > 0.0 { (now - self.state.stamp).max(1e-3) } else { 0.025 };
        let wall_clock = store.host.wall_clock();
        let stepped = Gate::update(store, &self.gate_key, &Limits::initial(config), now, |gate| {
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
            let (limiter, cluster) = (&store.telemetry.label, cluster_label(&self.cluster));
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
            self.gauges.record(store, &state, &limits, in_flight, at_floor);
            store.update(&State::key(store, &self.cluster), |record: &mut Record<State>| {
                record.head = state
            });
        }
    }
}
