//! Tells new clients from a flood of made-up ids, each of which would otherwise get a full share.

use super::fair::Applicant;
use crate::units::{RequestRate, Requests, Seconds, requests, seconds};
use bytemuck::{Pod, Zeroable};

/// An id with this many attempts is a regular. A flood uses each id a few times at most.
pub const REGULAR: u16 = 24;
/// Just after a start every id is new, so none is held against its owner.
const GRACE: Seconds = seconds(1.5);
/// A new id becomes a regular at its third attempt, as long as few do: so many at once, at this rate.
const PROMOTED_AT: u16 = 3;
const PROMOTIONS: (Requests, RequestRate) = (requests(64.0), RequestRate::new(4.0));
/// New ids at up to this many times their usual rate are no flood.
const ORDINARY: f64 = 2.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Familiarity {
    #[default]
    Regular,
    /// A regular from this request on.
    Promoted,
    /// New, at a time when new ids are ordinary.
    Visitor,
    /// Strangers share one client's share between them.
    Stranger,
}

/// A client's count of attempts after one more. Those made while there was room for everyone count
/// for more, as do those after a long pause: neither is how a flood gets in.
pub fn count_attempt(attempts: u16, contended: bool, idle_for: Seconds) -> u16 {
    let worth = if contended { 1 } else { 5 } * if idle_for > seconds(2.5) { 4 } else { 1 };
    REGULAR.min(attempts.saturating_add(worth))
}

/// From 0 to 1. Among strangers, a real client is one that waits and tries again.
pub fn persistence(applicant: &Applicant) -> f64 {
    (applicant.idle_for.0.min(1.0).sqrt() + f64::from(applicant.attempts == PROMOTED_AT)) / 2.0
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Newcomers {
    born: Seconds,
    stamp: Seconds,
    promotions: Requests,
    visitors: Requests,
}

impl Newcomers {
    pub fn start(&mut self, now: Seconds) {
        if self.born == Seconds::ZERO {
            self.born = now;
        }
    }

    pub fn classify(
        &mut self,
        applicant: &Applicant,
        usual: RequestRate,
        now: Seconds,
    ) -> Familiarity {
        if applicant.attempts >= REGULAR {
            return Familiarity::Regular;
        }
        let elapsed = (now - std::mem::replace(&mut self.stamp, now)).max(Seconds::ZERO);
        let ordinary = usual * ORDINARY;
        self.promotions = (self.promotions - PROMOTIONS.1 * elapsed).max(Requests::ZERO);
        self.visitors = (self.visitors - ordinary * elapsed).max(Requests::ZERO);
        let one = requests(1.0);
        let visitors_at_once = (ordinary * seconds(1.0)).min(one * 4.0 + ordinary * seconds(0.5));
        if now - self.born < GRACE {
            Familiarity::Promoted
        } else if applicant.attempts >= PROMOTED_AT && self.promotions + one <= PROMOTIONS.0 {
            self.promotions += one;
            Familiarity::Promoted
        } else if self.visitors + one <= visitors_at_once {
            self.visitors += one;
            Familiarity::Visitor
        } else {
            Familiarity::Stranger
        }
    }
}
