//! Runs the policy for one upstream: it drains the samples, decides, and publishes the limits.

use super::gauges::Gauges;
use super::signals::Signals;
use crate::admit::gate::Gate;
use crate::admit::gate::limits::{Limits, Published};
use crate::config::{self, Config};
use crate::fleet::{Ceiling, Portion};
use crate::measure::samples::Samples;
use crate::measure::upstream_stats::Reading;
use crate::policy::journal::{Cause, Change, Signal, rounded};
use crate::policy::newcomers::UsualNewcomers;
use crate::policy::{self, Condition, Observation, Policy, Report};
use crate::request::digest::fingerprint;
use crate::runtime::checkpoint::{self, Checkpoint, Summary};
use crate::runtime::gate_list::Listing;
use crate::runtime::history::Recorder;
use crate::runtime::tick;
use crate::store::{Key, Store};
use crate::telemetry::cluster_label;
use crate::units::{Requests, Seconds, TokenRate, requests, seconds};

/// How long an upstream is watched after its last traffic, and its stats followed.
const WATCH: Seconds = seconds(2.0);
const FOLLOW_STATS: Seconds = seconds(30.0);
/// A watched upstream with hardly any traffic is stepped this often, and an idle one that often.
/// In between, a worker wakes it when requests come again.
const QUIET_STEP: Seconds = seconds(0.09);
const IDLE_STEP: Seconds = seconds(5.0);
const LIMITS_LAST: Seconds = seconds(15.0);
const SAVE_EVERY: Seconds = seconds(0.25);
/// A ceiling that has refused a request this lately binds.
const AT_CEILING: Seconds = seconds(1.0);
/// A target that is exceeded for this long with nothing held back needs explaining.
const UNRELIEVED_AFTER: Seconds = seconds(3.0);

pub struct Governor {
    pub listing: Listing,
    pub fingerprint: u64,
    pub portion: Portion,
    created: Seconds,
    watched_until: Seconds,
    followed_until: Seconds,
    due: Seconds,
    // Boxed, so that each tick's walk over hundreds of idle governors stays in cache.
    upstream: Box<Upstream>,
}

struct Upstream {
    keys: Keys,
    summary: Summary,
    /// Made at the first step, and again if the config names another.
    policy: Option<(config::Policy, Box<dyn Policy>)>,
    published: Option<Published>,
    signals: Signals,
    newcomers: UsualNewcomers,
    gauges: Gauges,
    history: Recorder,
    at_ceiling_until: Seconds,
    /// When every target was last met, or something was being done about it.
    relieved: Seconds,
    saved: Seconds,
}

struct Keys {
    gate: Key,
    limits: Key,
    samples: Key,
    checkpoint: Key,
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
        self.due = Seconds::ZERO;
    }
}

impl Governor {
    pub fn new(store: &Store, listing: Listing, now: Seconds) -> Self {
        let name = listing.name();
        let keys = Keys {
            gate: Gate::key(store, name),
            limits: Published::key(store, name),
            samples: Samples::key(store, name),
            checkpoint: checkpoint::key(store, name),
        };
        let saved: Checkpoint = store.read(&keys.checkpoint);
        let upstream = Upstream {
            keys,
            summary: saved.head,
            policy: None,
            published: None,
            signals: Signals::default(),
            newcomers: UsualNewcomers::default(),
            gauges: Gauges::new(store, name),
            history: Recorder::default(),
            at_ceiling_until: Seconds::ZERO,
            relieved: Seconds::INFINITY,
            saved: Seconds::ZERO,
        };
        Self {
            fingerprint: fingerprint(&listing.cluster),
            listing,
            created: now,
            portion: Portion::default(),
            watched_until: Seconds::ZERO,
            followed_until: Seconds::ZERO,
            due: Seconds::ZERO,
            upstream: Box::new(upstream),
        }
    }

    /// When it was last watched, as far as this leader knows.
    pub fn idle_since(&self) -> Seconds {
        self.watched_until.max(self.created)
    }

    /// Stats are followed while there is traffic, whether or not it passes the filter.
    pub fn follows_stats(&self, now: Seconds) -> bool {
        now < self.followed_until
    }

    pub fn tick(&mut self, store: &Store, config: &Config, stats: Option<Reading>, now: Seconds) {
        // Stats of an idle cluster need not wake it: a gateway has hundreds of those.
        let news = stats.is_some_and(|stats| {
            now < self.watched_until || stats.completed + stats.in_flight > 0 || stats.p95.is_some()
        });
        if now < self.due && !news {
            return;
        }
        let upstream = &mut *self.upstream;
        upstream.adopt(store, config, now);
        let Some(seen) = upstream.observe(store, stats, now) else {
            return;
        };
        let before = upstream.summary;
        let (published, report, cause) = upstream.decide(config, &seen, &self.portion);
        let (limits, counts) = (published.limits, &seen.seen.totals.counts);
        upstream.publish(store, published, now);
        upstream.summarise(config, &seen, &report);
        upstream.note_change(store, &self.listing.cluster, &before, cause);
        upstream.history.add(store, self.listing.name(), counts, seen.elapsed, &upstream.summary);
        self.portion.observe(counts, &limits, seen.elapsed);

        let in_flight = requests(seen.seen.unanswered().into());
        let active = !counts.is_empty() || in_flight > Requests::ZERO;
        if active || report.pending {
            self.watched_until = now + WATCH;
        }
        let watched = now < self.watched_until;
        if watched || stats.is_some_and(|stats| stats.completed > 0) {
            self.followed_until = now + FOLLOW_STATS;
        }
        self.due = now
            + match (watched, active || report.pending) {
                (false, _) => IDLE_STEP,
                (true, false) => WATCH / 2.0,
                _ if limits.has_bounds() || counts.outcomes + in_flight >= requests(4.0) => {
                    Seconds::ZERO
                }
                _ => QUIET_STEP,
            };
        if upstream.summary.ceiling != before.ceiling
            || now - upstream.saved >= SAVE_EVERY
            || !watched
        {
            upstream.save(store, config, &limits, now);
        }
    }
}

impl Upstream {
    /// Starts the policy that the config names, from where the last leader left off.
    fn adopt(&mut self, store: &Store, config: &Config, now: Seconds) {
        let name = config.adapt.policy;
        if self.policy.as_ref().is_none_or(|(running, _)| *running != name) {
            let saved: Checkpoint = store.read(&self.keys.checkpoint);
            self.published = Published::read(store, &self.keys.limits, now);
            let newcomers = self.published.as_ref().map(|published| published.limits.newcomers);
            self.newcomers = UsualNewcomers::starting_from(newcomers.unwrap_or_default());
            self.policy =
                Some((name, policy::resume(name, &saved.first, self.published.as_ref(), now)));
        }
    }

    fn observe(
        &mut self,
        store: &Store,
        stats: Option<Reading>,
        now: Seconds,
    ) -> Option<Observation> {
        let seen = Samples::receive(store, &self.keys.samples, now)?;
        let started = self.summary.stamp > Seconds::ZERO;
        let elapsed =
            if started { (now - self.summary.stamp).max(seconds(1e-3)) } else { tick::BUSY };
        self.signals.observe(&seen.totals, stats, elapsed);
        let mut seen = Observation {
            now,
            wall_clock: store.host.wall_clock(),
            elapsed,
            seen,
            stats,
            latency_p95: self.signals.latency_p95(),
            error_rate: self.signals.error_rate(),
            ..Observation::default()
        };
        let limits = self.published.as_ref().map(|published| &published.limits);
        if let Some(limits) = limits.filter(|limits| limits.rate.is_finite() || limits.has_bounds())
        {
            let gate = Gate::read(store, &self.keys.gate, limits, now);
            seen.waiting = std::array::from_fn(|queue| gate.waiting(queue));
            seen.burst_used = gate.burst_used(limits);
        }
        Some(seen)
    }

    /// Steps the policy. Returns what to publish, and why the ceiling moved if it has.
    fn decide(
        &mut self,
        config: &Config,
        seen: &Observation,
        portion: &Portion,
    ) -> (Published, Report, Option<Cause>) {
        let (bounds, summary) = (config.bounds(), &mut self.summary);
        let within_bounds = |rate: TokenRate| bounds.bound(rate);
        let has_learned =
            summary.rate != summary.start && config.adapt.policy != config::Policy::Off;
        summary.start = bounds.start();
        summary.rate = within_bounds(if has_learned { summary.rate } else { summary.start });
        let Some((_, policy)) = &mut self.policy else {
            return (Limits::initial(config).into(), Report::default(), None);
        };

        // A fleet's ceiling is kept whole here, and the policy is shown this replica's part of it.
        let narrowed = portion.narrow(config);
        let (share, config) =
            narrowed.as_ref().map_or((1.0, config), |(share, config)| (*share, config));
        let moved = policy.step(config, summary.rate * share, seen);
        summary.rate = moved.map_or(summary.rate, |(rate, _)| within_bounds(rate / share));
        let mut published = Published::from(Limits::at_rate(config, summary.rate * share));
        policy.restrict(config, &mut published);
        portion.apply_cap(&mut published.limits);
        published.limits.newcomers = self.newcomers.observe(seen);

        let report = policy.report();
        let capacity = report.capacity.map(|(rate, cause)| (within_bounds(rate / share), cause));
        let held = capacity.filter(|(capacity, _)| *capacity < summary.rate);
        let was_held = summary.ceiling < summary.rate && report.normal_latency.is_some();
        summary.ceiling = held.map_or(summary.rate, |(capacity, _)| capacity);
        summary.own_ceiling = (summary.ceiling * share).min(published.limits.rate);
        let recovered =
            was_held.then(|| Signal::Healthy.at(seen.latency_p95.unwrap_or_default().0));
        (published, report, held.or(moved).map(|(_, cause)| cause).or(recovered))
    }

    /// Writes the limits if they have changed, or would soon lapse.
    fn publish(&mut self, store: &Store, mut new: Published, now: Seconds) {
        new.limits.valid_until =
            self.published.as_ref().map_or(Seconds::ZERO, |old| old.limits.valid_until);
        let is_fresh = new.limits.valid_until - now > LIMITS_LAST - SAVE_EVERY * 4.0;
        if !is_fresh || self.published.as_ref() != Some(&new) {
            new.limits.valid_until = now + LIMITS_LAST;
            new.write(store, &self.keys.limits);
            self.published = Some(new);
        }
    }

    fn summarise(&mut self, config: &Config, seen: &Observation, report: &Report) {
        let (now, adapt) = (seen.now, &config.adapt);
        if seen.seen.totals.counts.refused_by_ceiling > Requests::ZERO {
            self.at_ceiling_until = now + AT_CEILING;
        }
        let condition = match report.condition {
            Condition::Open if now < self.at_ceiling_until => Condition::AtCeiling,
            condition => condition,
        };
        let slow =
            adapt.latency_p95.is_some_and(|target| seen.latency_p95 > Some(target.seconds()));
        let exceeded = slow || seen.error_rate > Some(adapt.error_rate());
        let acting = report.condition != Condition::Open && !config.shadow;
        self.relieved = if exceeded && !acting { self.relieved.min(now) } else { now };
        let unrelieved = report.excuse.filter(|_| now - self.relieved > UNRELIEVED_AFTER);
        self.summary = Summary {
            stamp: now,
            latency_p95: seen.latency_p95.map(|p95| p95.0).into(),
            normal_latency: report.normal_latency.map(|normal| normal.0).into(),
            error_rate: seen.error_rate.into(),
            saturation: self.signals.saturation().into(),
            condition: condition as u32,
            unrelieved: unrelieved.map_or(0, |why| why as u32),
            in_flight: seen.seen.unanswered().into(),
            ..self.summary
        };
    }

    /// Enters a move of the ceiling in the journal, and logs it if it is a change of direction.
    fn note_change(
        &mut self,
        store: &Store,
        cluster: &str,
        before: &Summary,
        cause: Option<Cause>,
    ) {
        let summary = &mut self.summary;
        let from = if before.stamp > Seconds::ZERO { before.ceiling } else { summary.start };
        let (to, cause) = (summary.ceiling, cause.unwrap_or(Signal::Config.at(0.0)));
        if from != to && summary.journal.record(Change { at: summary.stamp, from, to, cause }) {
            let text = |rate: TokenRate| {
                if rate.is_finite() { format!("{}/s", rounded(rate.0)) } else { "none".into() }
            };
            let (limiter, cluster) = (&store.telemetry.label, cluster_label(cluster));
            log::info!(
                "tidegate {limiter}: ceiling of {cluster} {} -> {}: {cause}",
                text(from),
                text(to)
            );
        }
    }

    fn save(&mut self, store: &Store, config: &Config, limits: &Limits, now: Seconds) {
        self.saved = now;
        let bounds = config.bounds();
        let at_floor = self.summary.ceiling <= bounds.min() && bounds.min() < bounds.start();
        self.gauges.record(store, &self.summary, limits, at_floor);
        let learned = self.policy.as_ref().map(|(_, policy)| policy.learned()).unwrap_or_default();
        store.update(&self.keys.checkpoint, |checkpoint: &mut Checkpoint| {
            checkpoint.head = self.summary;
            checkpoint.first.clone_from(&learned);
        });
    }
}
