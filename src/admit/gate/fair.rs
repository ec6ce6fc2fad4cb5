//! Max-min fair shares, by virtual time.
//!
//! Each admission moves a client's tag ahead by cost / weight. Its lead over virtual time is its
//! debt, and the more it owes, the emptier the gate must be to let it in. A client whose debt has
//! reached the allowance is let in only when there is room to spare, and then virtual time moves
//! with it, which credits everyone else as much. So nobody is refused who has had less than the
//! best-served client, no capacity is held back, and no rate has to be estimated.

use super::Limits;
use crate::config::Priority;
use crate::host::Seconds;
use crate::request::digest::ClientId;
use bytemuck::{Pod, Zeroable};

/// An id with this many attempts is a client. A flood uses each id a few times at most.
pub const ESTABLISHED: u16 = 24;
/// Just after a start every id is new, so none is held against its owner.
const GRACE: Seconds = 1.5;
/// New ids may be established at their third attempt, as long as there are few of them.
const PROMOTIONS: f64 = 64.0;
const PROMOTIONS_PER_SECOND: f64 = 4.0;
/// A pause this long in contention wipes all debts.
const EPISODE_GAP: Seconds = 2.0;
/// When contention starts, a client owes what it used in this much time.
const OPENING_DEBT: Seconds = 0.1;

/// A request, as fair shares see it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    pub client: ClientId,
    pub cost: f64,
    pub weight: f64,
    pub priority: Priority,
    pub retry: bool,
    pub tag: Option<f64>,
    pub recent_use: f64,
    /// This one included.
    pub attempts: u16,
    /// Since the client's last attempt.
    pub idle_for: Seconds,
}

/// A client's count of attempts after one more. Those made while there was room for everyone count
/// for more, as do those after a long pause: neither is how a flood gets in.
pub fn count_attempt(attempts: u16, contended: bool, idle_for: Seconds) -> u16 {
    let worth = if contended { 1 } else { 5 } * if idle_for > 2.5 { 4 } else { 1 };
    ESTABLISHED.min(attempts.saturating_add(worth))
}

impl Claim {
    pub fn step(&self) -> f64 {
        self.cost / self.weight
    }
}

/// A claim's place in the order of shedding.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    /// How far into the gate's reserve it may go: 0 not at all, 1 to the end, 2 for critical traffic.
    pub reach: f64,
    /// The client's tag, before this request.
    pub tag: f64,
    pub established: bool,
    /// Whether it shares one tag with all other new ids.
    pooled: bool,
}

/// Each priority has its own, so that a busy critical client does not credit normal ones.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Clock {
    time: f64,
    /// Tags below this are from an earlier episode.
    floor: f64,
    /// The tag of all new ids together.
    newcomers: f64,
    first_attempt_seen: Seconds,
    retry_seen: Seconds,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Shares {
    sheddable: Clock,
    normal: Clock,
    critical: Clock,
    pub born: Seconds,
    episode_start: Seconds,
    last_claim: Seconds,
    last_refusal: Seconds,
    last_claimant: u64,
    /// When two different clients, or priorities, last followed each other.
    last_rivalry: Seconds,
    largest_step: f64,
    promotions_used: f64,
    visitors_used: f64,
}

fn lately(then: Seconds, now: Seconds) -> bool {
    then > 0.0 && now - then < EPISODE_GAP
}

impl Shares {
    fn clock(&mut self, priority: Priority) -> &mut Clock {
        match priority {
            Priority::Sheddable => &mut self.sheddable,
            Priority::Normal => &mut self.normal,
            Priority::Critical => &mut self.critical,
        }
    }

    /// Its rate is the fair share.
    pub fn progress(&self) -> f64 {
        [self.sheddable, self.normal, self.critical]
            .iter()
            .map(|clock| clock.time - clock.floor)
            .sum()
    }

    pub fn contended(&self, now: Seconds) -> bool {
        lately(self.last_refusal, now)
    }

    /// How long there has been contention, if more than one party is in it.
    pub fn rivalry(&self, now: Seconds) -> Seconds {
        if lately(self.last_rivalry, now) { now - self.episode_start } else { 0.0 }
    }

    /// The reach of the most deserving request there may be.
    pub fn top_reach(&self, now: Seconds) -> f64 {
        if lately(self.critical.first_attempt_seen, now) { 2.0 } else { 1.0 }
    }

    fn allowance(&self, published: f64) -> f64 {
        published.max((3.0 * self.largest_step).min(300.0))
    }

    fn observe(&mut self, claim: &Claim, now: Seconds) {
        if !lately(self.last_claim, now) {
            self.episode_start = now;
            self.largest_step = 0.0;
            for clock in [&mut self.sheddable, &mut self.normal, &mut self.critical] {
                clock.time += 1e6;
                clock.floor = clock.time;
            }
        }
        let refilled = (now - self.last_claim).max(0.0) * PROMOTIONS_PER_SECOND;
        self.promotions_used = (self.promotions_used - refilled).max(0.0);
        self.last_claim = now;
        self.largest_step = self.largest_step.max(claim.step());
        let claimant = claim.client ^ (claim.priority as u64 * 2 + u64::from(claim.retry) + 1);
        if ![0, claimant].contains(&self.last_claimant) {
            self.last_rivalry = now;
        }
        self.last_claimant = claimant;
        let clock = self.clock(claim.priority);
        *(if claim.retry { &mut clock.retry_seen } else { &mut clock.first_attempt_seen }) = now;
    }

    pub fn standing(&mut self, claim: &Claim, limits: &Limits, now: Seconds) -> Standing {
        let ordinary = 2.0 * limits.newcomer_rate;
        self.visitors_used =
            (self.visitors_used - (now - self.last_claim).max(0.0) * ordinary).max(0.0);
        self.observe(claim, now);
        let allowance = self.allowance(limits.allowance);
        let mut established = claim.attempts >= ESTABLISHED || now - self.born < GRACE;
        // Where most clients are occasional visitors, new ids at about their usual rate are no flood.
        let visitor =
            !established && self.visitors_used + 1.0 <= ordinary.min(4.0 + 0.5 * ordinary);
        self.visitors_used += f64::from(visitor);
        let clock = *self.clock(claim.priority);
        let debt = match claim.tag.filter(|tag| *tag >= clock.floor) {
            Some(tag) => tag - clock.time,
            None if established || visitor => {
                (claim.recent_use - 1.0) * OPENING_DEBT * claim.step()
            }
            None => allowance,
        };
        let debt = debt.min(allowance + claim.step()).max(0.0);
        let credit = (1.0 - debt / allowance).max(0.0);
        if !established && claim.attempts >= 3 && self.promotions_used + 1.0 <= PROMOTIONS {
            self.promotions_used += 1.0;
            established = true;
        }
        // Among new ids, a real client is one that waits and tries again.
        let persistence =
            0.2 * claim.idle_for.min(1.0).sqrt() + if claim.attempts == 3 { 0.2 } else { 0.0 };
        let merit = match (claim.attempts >= ESTABLISHED, established || visitor) {
            (true, _) => credit * credit,
            (false, true) => (0.8 * credit * credit).max(persistence),
            (false, false) => persistence,
        };
        Standing {
            reach: self.reach(claim, merit, now),
            tag: clock.time + debt,
            established,
            pooled: !established && !visitor,
        }
    }

    /// Stacks the kinds of traffic that are present, the first to be shed lowest.
    fn reach(&self, claim: &Claim, merit: f64, now: Seconds) -> f64 {
        let above = |seen: Seconds, gap: f64| if lately(seen, now) { gap } else { 0.0 };
        let sheddable = above(self.sheddable.retry_seen, 0.1);
        let retry = sheddable + above(self.sheddable.first_attempt_seen, 0.3);
        let normal = retry + above(self.normal.retry_seen, 0.2);
        match (claim.priority, claim.retry) {
            (Priority::Sheddable, true) => 0.0,
            (Priority::Sheddable, false) => sheddable + 0.15 * merit,
            (Priority::Normal, true) => retry + 0.1 * merit,
            (Priority::Normal, false) => normal + (1.0 - normal) * merit,
            (Priority::Critical, true) => 1.3,
            (Priority::Critical, false) => 1.5 + 0.5 * merit,
        }
    }

    pub fn admitted(&mut self, claim: &Claim, standing: &Standing, allowance: f64) {
        let allowance = self.allowance(allowance);
        let clock = self.clock(claim.priority);
        let mut tag = standing.tag;
        if standing.pooled {
            tag = clock.newcomers.max(clock.time);
            clock.newcomers = tag + claim.step();
        }
        clock.time = clock.time.max(tag - allowance);
    }

    pub fn refused(&mut self, now: Seconds) {
        self.last_refusal = now;
    }
}
