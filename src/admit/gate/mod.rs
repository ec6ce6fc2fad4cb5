//! A gate is one ceiling's record in shared data: the limits that the controller publishes, the
//! state that enforces them, and the samples that the workers send back.

pub mod fair;
pub mod lane;
mod queue;
pub mod traffic;

use crate::config::Config;
use crate::host::Seconds;
use crate::measure::samples::Samples;
use crate::store::{Key, Kind, Record, Store};
use bytemuck::{Pod, Zeroable};
use fair::{Claim, Shares, Standing};
use queue::Waiter;

const GATE: Kind = Kind::new("gate");

/// The shared list of clusters that have a gate.
pub const GATES: Kind = Kind::new("gates");
pub const MAX_GATES: usize = 2_000;

/// A worker reports on every tick while it has requests in flight; one this silent has trapped.
const LANE_EXPIRY: Seconds = 2.0;
/// The least number of requests in flight that critical traffic may add to any bound.
const CRITICAL_ROOM: f64 = 12.0;
/// The least debt at which a client counts as over its share, in requests.
pub const MIN_ALLOWANCE: f64 = 10.0;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Limits {
    /// The ceiling. Like `burst`, `load` and `horizon`, it may be infinite.
    pub rate: f64,
    pub burst: f64,
    /// The requests in flight at which clients over their share are refused.
    pub load: f64,
    /// How much further the most deserving request may go.
    pub band: f64,
    /// Whatever is in flight, one request gets through this often.
    pub probe_every: Seconds,

    /// A request this old that later ones have overtaken is held, not queued.
    pub horizon: Seconds,
    /// See [`fair`].
    pub allowance: f64,
    /// The requests per second from new ids that are ordinary here.
    pub newcomer_rate: f64,
    /// Limits that no controller renews lapse, so that a stale ceiling cannot stay in force.
    pub valid_until: Seconds,
}

impl Limits {
    /// A ceiling, and no bound on requests in flight.
    pub fn at_rate(config: &Config, rate: f64) -> Self {
        let ceiling = config.bounds();
        // Just enough that a late tick loses no tokens: any more would let clumps through.
        let smooth = config.queue.is_some() && ceiling.burst.is_none();
        let burst =
            if smooth || rate.is_infinite() { 1.0 + rate * 0.01 } else { ceiling.burst_at(rate) };
        Self {
            rate,
            burst,
            load: f64::INFINITY,
            horizon: f64::INFINITY,
            allowance: MIN_ALLOWANCE,
            ..Self::zeroed()
        }
    }

    pub fn initial(config: &Config) -> Self {
        Self::at_rate(config, config.bounds().start())
    }
}

/// What one worker has in flight. It reports totals, never steps, so nothing can leak.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Report {
    worker: u64,
    stamp: Seconds,
    /// Tokens it holds, to spend without asking.
    leased: f64,
    /// The summed age of the requests in `load`.
    ages: Seconds,
    /// Requests in flight that are not held.
    load: u32,
    in_flight: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Head {
    pub limits: Limits,
    tokens: f64,
    refilled: Seconds,
    last_admission: Seconds,
    /// The latest start of a request that has succeeded.
    frontier: Seconds,
    queue_round: f64,
    pub shares: Shares,
    pub samples: Samples,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Admit,
    Wait,
    OverCeiling { wait: Seconds },
    OverLoad,
    QueueFull,
}

pub struct Gate {
    pub head: Head,
    reports: Vec<Report>,
    waiters: Vec<Waiter>,
}

impl Head {
    fn has_room(&self, load: f64, reach: f64, now: Seconds) -> bool {
        let Limits { load: bound, band, .. } = self.limits;
        // The band narrows to push the load down, which must not reach critical requests.
        let beyond =
            if reach > 1.0 { 2.0 * (reach - 1.0) * (bound + band).max(CRITICAL_ROOM) } else { 0.0 };
        load < bound + reach.min(1.0) * band + beyond
            || now - self.last_admission >= self.limits.probe_every
    }

    fn take(&mut self, cost: f64, now: Seconds) {
        self.tokens -= cost;
        self.last_admission = now;
    }

    /// Tokens that can go to anyone without a thought for fairness.
    fn spare_tokens(&self) -> f64 {
        if self.limits.rate.is_infinite() {
            f64::INFINITY
        } else {
            self.tokens - self.limits.burst / 2.0
        }
    }

    /// Tokens kept for clients under their share. They come out of the refill, never out of the
    /// burst, and a lone client is kept from none.
    fn reserve(&self, now: Seconds) -> f64 {
        let Limits { rate, burst, .. } = self.limits;
        let wanted = (rate * 0.1 * self.shares.top_reach(now)).max(8.0);
        wanted.min((burst - 1.0) / 2.0).min(rate * self.shares.rivalry(now))
    }
}

impl Gate {
    pub fn key(store: &Store, cluster: &str) -> Key {
        store.key(&GATE, cluster.as_bytes())
    }

    pub fn read(store: &Store, key: &Key) -> Self {
        let Record { head, first, second } = store.read(key);
        Self { head, reports: first, waiters: second }
    }

    /// Brings the gate up to `now` and applies `change`. `initial` stands in for lapsed limits.
    pub fn update<R>(
        store: &Store,
        key: &Key,
        initial: &Limits,
        now: Seconds,
        mut change: impl FnMut(&mut Self) -> R,
    ) -> Option<R> {
        let mut result = None;
        Self::update_record(store, key, initial, now, &mut |gate| result = Some(change(gate)))?;
        result
    }

    fn update_record(
        store: &Store,
        key: &Key,
        initial: &Limits,
        now: Seconds,
        change: &mut dyn FnMut(&mut Self),
    ) -> Option<()> {
        store.update(key, |record: &mut Record<Head, Report, Waiter>| {
            let Record { head, first, second } = std::mem::replace(record, Record::empty());
            let mut gate = Self { head, reports: first, waiters: second };
            gate.advance(initial, now);
            change(&mut gate);
            *record = Record { head: gate.head, first: gate.reports, second: gate.waiters };
        })
    }

    fn advance(&mut self, initial: &Limits, now: Seconds) {
        self.reports.retain(|report| now - report.stamp < LANE_EXPIRY);
        let head = &mut self.head;
        if now > head.limits.valid_until {
            head.limits = *initial;
        }
        if head.refilled == 0.0 || head.limits.rate.is_infinite() {
            head.tokens = head.limits.burst;
        } else {
            head.tokens += (now - head.refilled).max(0.0) * head.limits.rate;
        }
        head.refilled = head.refilled.max(now);
        self.cap_tokens();
    }

    /// Leased tokens still count towards the burst.
    fn cap_tokens(&mut self) {
        self.head.tokens = self.head.tokens.min((self.head.limits.burst - self.leased()).max(0.0));
    }

    pub fn publish(&mut self, limits: Limits) {
        // A higher ceiling keeps a larger reserve, and must not refuse anyone while that fills.
        let reserve = self.head.reserve(self.head.refilled);
        self.head.limits = limits;
        self.head.tokens += (self.head.reserve(self.head.refilled) - reserve).max(0.0);
        self.cap_tokens();
    }

    pub fn load(&self) -> f64 {
        self.reports.iter().map(|report| f64::from(report.load)).sum()
    }

    pub fn in_flight(&self) -> u32 {
        self.reports.iter().map(|report| report.in_flight).fold(0, u32::saturating_add)
    }

    pub fn mean_age(&self) -> Seconds {
        self.reports.iter().map(|report| report.ages).sum::<f64>() / self.load().max(1.0)
    }

    pub fn burst_used(&self) -> f64 {
        let left = (self.head.tokens + self.leased()) / self.head.limits.burst;
        if left.is_nan() { 0.0 } else { 1.0 - left }
    }

    fn leased(&self) -> f64 {
        self.reports.iter().map(|report| report.leased).sum()
    }

    fn is_calm(&self, now: Seconds) -> bool {
        self.head.limits.load.is_infinite()
            && self.waiters.is_empty()
            && !self.head.shares.contended(now)
    }

    /// Admits the claim if there is so much room that shares do not matter.
    fn admit_freely(&mut self, claim: &Claim, now: Seconds) -> bool {
        let free = self.is_calm(now) && self.head.spare_tokens() >= claim.cost;
        if free {
            self.head.take(claim.cost, now);
        }
        free
    }

    fn admit_fairly(&mut self, claim: &Claim, now: Seconds) -> (Verdict, Standing) {
        let load = self.load();
        let head = &mut self.head;
        let Limits { rate, burst, allowance, .. } = head.limits;
        let standing = head.shares.standing(claim, &head.limits, now);
        let kept = head.reserve(now) * (1.0 - standing.reach / head.shares.top_reach(now)).max(0.0);
        let short = (claim.cost + kept).min(burst) - head.tokens;
        let verdict = if short > 1e-9 {
            Verdict::OverCeiling { wait: short / rate }
        } else if head.has_room(load, standing.reach, now) {
            Verdict::Admit
        } else {
            Verdict::OverLoad
        };
        if verdict == Verdict::Admit {
            head.take(claim.cost, now);
            head.shares.admitted(claim, &standing, allowance);
        } else {
            head.shares.refused(now);
        }
        (verdict, standing)
    }
}
