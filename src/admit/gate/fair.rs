//! Max-min fair shares, by virtual time.
//!
//! Each admission moves its client's *tag* ahead by what the request uses, over the client's weight:
//! tokens at the ceiling, and time in flight under a bound. The lowest tag goes first. Virtual time
//! follows the tags that are served, a little behind, and no tag counts as earlier than it. So a
//! client under its share always goes first, an idle one saves up little, and no rate is estimated.

use super::newcomers::Familiarity;
use crate::config::Priority;
use crate::request::digest::ClientId;
use crate::units::{Seconds, seconds};
use bytemuck::{Pod, Zeroable};

/// A pause this long in contention wipes all debts.
pub const EPISODE_GAP: Seconds = seconds(2.0);
/// Virtual time jumps by this between episodes, which leaves every old tag behind.
const EPISODE_STEP: f64 = 1e6;
/// When contention starts, a client owes what it used in this much time.
const OPENING_DEBT: Seconds = seconds(0.1);
/// A client may run ahead by this much time's worth of a fair share, or by this many requests.
const ALLOWANCE: (Seconds, f64) = (seconds(1.0), 10.0);

/// Who asks, as fair shares see it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Applicant {
    pub client: ClientId,
    pub weight: f64,
    pub priority: Priority,
    pub retry: bool,
    /// Roughly its requests of the last second.
    pub recent_use: f64,
    /// This one included.
    pub attempts: u16,
    /// Since its last attempt.
    pub idle_for: Seconds,
}

impl Applicant {
    /// Its place in the order of shedding: 0 for a critical first attempt, 5 for a sheddable retry.
    pub fn class(&self) -> u8 {
        2 * (Priority::Critical as u8 - self.priority as u8) + u8::from(self.retry)
    }
}

/// The lowest goes first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct Rank {
    pub class: u64,
    pub tag: f64,
}

/// Virtual time for one priority. Each has its own, so that a busy critical client credits no normal one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Clock {
    pub time: f64,
    /// Tags below this are from an earlier episode.
    floor: f64,
    /// The one tag of all strangers.
    strangers: f64,
    /// How far time has lately come in one [`ALLOWANCE`]; that is, the fair share.
    pace: f64,
    /// The mean step of a tag.
    step: f64,
    stamp: Seconds,
}

/// A clock for each priority.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Clocks {
    sheddable: Clock,
    normal: Clock,
    critical: Clock,
}

impl Clocks {
    pub fn of(&mut self, priority: Priority) -> &mut Clock {
        match priority {
            Priority::Sheddable => &mut self.sheddable,
            Priority::Normal => &mut self.normal,
            Priority::Critical => &mut self.critical,
        }
    }

    /// There is contention now.
    pub fn advance(&mut self, now: Seconds) {
        for clock in [&mut self.sheddable, &mut self.normal, &mut self.critical] {
            let elapsed = (now - clock.stamp).max(Seconds::ZERO);
            if elapsed >= EPISODE_GAP {
                let time = clock.time + EPISODE_STEP;
                *clock = Clock { time, floor: time, ..Clock::default() };
            }
            clock.pace /= 1.0 + elapsed / ALLOWANCE.0;
            clock.stamp = clock.stamp.max(now);
        }
    }
}

impl Clock {
    /// How far a tag may lead before its client is over its share.
    pub fn allowance(&self) -> f64 {
        self.pace.max(ALLOWANCE.1 * self.step)
    }

    /// The applicant's tag, given the one in its slot and the `step` that its request would add.
    pub fn tag(&self, applicant: &Applicant, stored: Option<f64>, step: f64) -> f64 {
        let opening = (applicant.recent_use - 1.0) * OPENING_DEBT.0 * step;
        stored.filter(|tag| *tag >= self.floor).unwrap_or(self.time + opening).max(self.time)
    }

    /// The tag that a request is ranked by: a stranger's own counts for nothing.
    pub fn effective(&self, familiarity: Familiarity, tag: f64) -> f64 {
        if familiarity == Familiarity::Stranger { self.strangers } else { tag }.max(self.time)
    }

    /// A request with this tag has been let in.
    pub fn serve(&mut self, familiarity: Familiarity, tag: f64, step: f64) {
        let tag = self.effective(familiarity, tag);
        self.charge(familiarity, step);
        self.step += (step - self.step) / if self.step > 0.0 { 16.0 } else { 1.0 };
        let moved = (tag - self.allowance() - self.time).max(0.0);
        self.time += moved;
        self.pace += moved;
    }

    /// Others' tags are in their slots.
    pub fn charge(&mut self, familiarity: Familiarity, step: f64) {
        if familiarity == Familiarity::Stranger {
            self.strangers = self.strangers.max(self.time) + step;
        }
    }
}
