//! The ceiling's token bucket. With no `queue` it decides at once, so it is fair by keeping a reserve:
//! the more a client owes, the fuller the bucket must be to let it in.

use super::fair::{Applicant, Clocks, EPISODE_GAP};
use super::limits::Limits;
use super::newcomers::{Familiarity, persistence};
use crate::config::Priority;
use crate::units::{Seconds, TokenRate, Tokens, seconds, tokens};
use bytemuck::{Pod, Zeroable};

/// The reserve is this much time's worth of the rate, and at least this many tokens.
const RESERVE: (Seconds, Tokens) = (seconds(0.1), tokens(8.0));
/// Absorbs rounding, so that a client who waits exactly as told is admitted.
const ROUNDING: Tokens = tokens(1e-9);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Bucket {
    pub tokens: Tokens,
    pub refilled: Seconds,
    /// The rate that the reserve was last sized for.
    rate: TokenRate,
    /// When each of [`Applicant::class`] last asked.
    seen: [Seconds; 6],
    last_applicant: u64,
    /// When two different clients or classes began to follow each other, and when they last did.
    rivalry: [Seconds; 2],
    last_refusal: Seconds,
}

fn lately(then: Seconds, now: Seconds) -> bool {
    then > Seconds::ZERO && now - then < EPISODE_GAP
}

impl Bucket {
    /// Tokens that workers hold as `prepaid` still count towards the burst.
    pub fn refill(&mut self, limits: &Limits, prepaid: Tokens, now: Seconds) {
        if self.refilled == Seconds::ZERO || !limits.rate.is_finite() {
            self.tokens = limits.burst;
        } else {
            self.tokens += limits.rate * (now - self.refilled).max(Seconds::ZERO);
            // A higher ceiling keeps a larger reserve, and must not refuse anyone while that fills.
            let before = self.reserve(&Limits { rate: self.rate, ..*limits }, now);
            self.tokens += (self.reserve(limits, now) - before).max(Tokens::ZERO);
        }
        self.rate = limits.rate;
        self.refilled = self.refilled.max(now);
        self.tokens = self.tokens.min((limits.burst - prepaid).max(Tokens::ZERO));
    }

    pub fn is_contended(&self, now: Seconds) -> bool {
        lately(self.last_refusal, now)
    }

    /// Tokens that can go to anyone without a thought for fairness.
    pub fn spare(&self, limits: &Limits, now: Seconds) -> Tokens {
        match limits.rate.is_finite() {
            false => Tokens::INFINITY,
            true if self.is_contended(now) => Tokens::ZERO,
            true => self.tokens - limits.burst / 2.0,
        }
    }

    /// A cost above the burst needs a full bucket.
    pub fn holds(&self, cost: Tokens, limits: &Limits) -> bool {
        self.tokens + ROUNDING >= cost.min(limits.burst)
    }

    /// Checks that there are tokens for a client with this tag, or says how long until there are.
    pub fn check(
        &mut self,
        applicant: &Applicant,
        merit: f64,
        cost: Tokens,
        limits: &Limits,
        now: Seconds,
    ) -> Result<(), Seconds> {
        self.note(applicant, now);
        let kept = (1.0 - self.depth(applicant, merit, now) / self.deepest(now)).max(0.0);
        let short = (cost + self.reserve(limits, now) * kept).min(limits.burst) - self.tokens;
        if short > ROUNDING {
            self.last_refusal = now;
            return Err(short.at(limits.rate));
        }
        Ok(())
    }

    fn note(&mut self, applicant: &Applicant, now: Seconds) {
        let id = applicant.client ^ (u64::from(applicant.class()) + 1);
        let after_pause = !self.seen.iter().any(|seen| lately(*seen, now));
        let [began, last] = &mut self.rivalry;
        if after_pause {
            *began = now;
        }
        if ![0, id].contains(&self.last_applicant) {
            *last = now;
        }
        self.last_applicant = id;
        if let Some(seen) = self.seen.get_mut(usize::from(applicant.class())) {
            *seen = now;
        }
    }

    /// Tokens kept for clients under their share. They come out of the refill, never out of the
    /// burst, and a lone client is kept from none.
    fn reserve(&self, limits: &Limits, now: Seconds) -> Tokens {
        let [began, last] = self.rivalry;
        let rivalry = if lately(last, now) { now - began } else { Seconds::ZERO };
        let wanted = (limits.rate * RESERVE.0 * self.deepest(now)).max(RESERVE.1);
        wanted.min((limits.burst - tokens(1.0)) / 2.0).min(limits.rate * rivalry)
    }

    fn deepest(&self, now: Seconds) -> f64 {
        if lately(self.seen[0], now) { 2.0 } else { 1.0 }
    }

    /// How far into the reserve a request may go: 0 not at all, 1 to the end of the usual one, 2 for
    /// critical traffic. The classes that are present are stacked, the first to be shed lowest.
    fn depth(&self, applicant: &Applicant, merit: f64, now: Seconds) -> f64 {
        let [.., normal_retry, sheddable_first, sheddable_retry] = self.seen;
        let above = |seen: Seconds, gap: f64| if lately(seen, now) { gap } else { 0.0 };
        let sheddable = above(sheddable_retry, 0.1);
        let retry = sheddable + above(sheddable_first, 0.3);
        let normal = retry + above(normal_retry, 0.2);
        match (applicant.priority, applicant.retry) {
            (Priority::Sheddable, true) => 0.0,
            (Priority::Sheddable, false) => sheddable + 0.15 * merit,
            (Priority::Normal, true) => retry + 0.1 * merit,
            (Priority::Normal, false) => normal + (1.0 - normal) * merit,
            (Priority::Critical, true) => 1.3,
            (Priority::Critical, false) => 1.5 + 0.5 * merit,
        }
    }
}

/// From 1 for a regular that owes nothing, to 0 for a client at the end of its allowance.
pub fn merit(
    applicant: &Applicant,
    familiarity: Familiarity,
    tag: f64,
    clocks: &mut Clocks,
) -> f64 {
    let clock = clocks.of(applicant.priority);
    let credit = (1.0 - (tag - clock.time) / clock.allowance().max(f64::MIN_POSITIVE)).max(0.0);
    let persistence = 0.4 * persistence(applicant);
    match familiarity {
        Familiarity::Regular => credit * credit,
        Familiarity::Promoted | Familiarity::Visitor => (0.8 * credit * credit).max(persistence),
        Familiarity::Stranger => persistence,
    }
}
