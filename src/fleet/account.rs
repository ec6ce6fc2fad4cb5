//! One bucket, as the controller knows it.
//!
//! Redis and the local meter each hold a lower bound on what the client truly owes, and each is
//! only ever raised to the other. So a client under its quota is never refused, and a flush of
//! Redis loses little. Debt may pass the burst: that is how an overshoot is paid back.
//!
//! ```text
//! Redis   owed = max(owed, what the replica last heard, −rate × LAG) + spent
//! local   owed = max(owed, Redis's answer + spent since)
//! ```
//!
//! Where Redis may have lost a debt, the local meter gives it back. That meter also counts requests
//! that workers have yet to report, so it is read, and serves as a floor only `LAG` later.
//!
//! A window's count is a bucket that is never repaid, and an account holds one period of it.
//!
//! A metered bucket's debt can fall, as estimates are given back, so no copy of it is a lower
//! bound. While Redis is trusted it has the last word, and the local meter is lowered to it too.

use super::outbox::Spend;
use crate::admit::quota::{Debt, Reset, Table, charged_lately, markup_scope, overdraft};
use crate::units::{Seconds, TokenRate, Tokens, seconds, tokens};
use bytemuck::{Pod, Zeroable};

/// Spending normally reaches Redis within this time.
pub const LAG: Seconds = seconds(0.25);
/// A replica's share of a client is its part of the spending over about this long.
pub const MEMORY: Seconds = seconds(5.0);
/// A bucket that refills within this time is not worth telling other replicas about unasked.
pub const QUICK: Seconds = seconds(3.0);
/// A client that has been quiet this long counts as new.
const FORGET: Seconds = seconds(60.0);
/// A share starts from this many tokens spread evenly, as a few requests say little.
const PRIOR: Tokens = tokens(2.0);
/// This part of a rate is split evenly, so that no replica is left with none.
const EVEN_PART: f64 = 0.05;
/// How often a doubted debt is compared with Redis's. A busy client's moves on between looks.
const CHECKS: u32 = 3;

/// One bucket of a batch, as `buckets.lua` reads it. How an overshoot is carried follows it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Line {
    client: u64,
    scope: u32,
    /// Zero only asks.
    rate: f32,
    burst: Tokens,
    /// The most that can be owed. Zero if no request has shown these to be the client's terms.
    /// For a count, which has no such bound, the seconds until its reset.
    most: Tokens,
    spent: Tokens,
    known: Tokens,
}

/// What `buckets.lua` answers for a line.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Answer {
    /// Below zero, the credit left.
    owed: Tokens,
    /// The fleet's recent spending, before this line.
    usage: Tokens,
    rate: TokenRate,
    /// Above zero if the debt was cut to smaller terms.
    set_aside: Tokens,
}

/// How a bucket's debt is kept in step.
#[derive(Clone, Copy, PartialEq)]
pub enum Keeping {
    /// Its charges are final.
    Fixed,
    /// It is metered, and Redis has the last word.
    Followed,
    /// It is metered, but Redis may lack some of the debt.
    Restored,
}

/// Which queue the account waits in.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, PartialOrd, Pod, Zeroable)]
pub struct Turn(u32);

impl Turn {
    pub const NONE: Self = Self(0);
    pub const LATER: Self = Self(1);
    pub const SOON: Self = Self(2);
}

/// A handover stores these, so the layout is part of that record's version.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Account {
    /// What no batch has taken yet. Its burst is zero until a worker has reported a request.
    pub unsent: Spend,
    pub turn: Turn,
    checks_left: u32,
    /// What the local meter owed at `floor_at`, or zero.
    floor: Tokens,
    floor_at: Seconds,
    /// Stands in for the burst until a request shows it.
    least_burst: Tokens,
    touched: Seconds,
    /// The fleet's debt when last heard.
    known: Tokens,
    known_at: Seconds,
    own_usage: Tokens,
    last_spent: Tokens,
    fleet_usage: Tokens,
    share_published: Seconds,
    guessing_since: Seconds,
}

impl Account {
    pub fn new(client: u64, scope: u32, now: Seconds) -> Self {
        Self {
            unsent: Spend { client, scope, ..Spend::zeroed() },
            checks_left: CHECKS,
            touched: now,
            known: tokens(f64::MIN),
            share_published: -Seconds::INFINITY,
            ..Self::zeroed()
        }
    }

    pub fn add(&mut self, spend: &Spend, now: Seconds) {
        match spend.ends_after(self.unsent.rate) {
            0 => {}
            // A late report of a period that is over. A newer one means that the clock stepped back.
            ..0 if spend.since <= self.touched => return,
            _ => self.begin_period(spend.rate),
        }
        if self.unsent.guessed == Tokens::ZERO {
            self.guessing_since = now;
        }
        if (spend.rate, spend.burst) != (self.unsent.rate, self.unsent.burst) {
            (self.known, self.floor) = (self.known.min(spend.burst), self.floor.min(spend.burst));
        }
        self.unsent.merge(spend);
        self.touched = now;
    }

    /// Forgets the count of another period.
    fn begin_period(&mut self, rate: f32) {
        let Spend { client, scope, burst, .. } = self.unsent;
        self.unsent = Spend { client, scope, rate, burst, ..Spend::zeroed() };
        (self.known, self.floor, self.checks_left) = (tokens(f64::MIN), Tokens::ZERO, CHECKS);
    }

    /// Joins the accounts that two controllers kept of one bucket.
    pub fn join(&mut self, other: Self) {
        let turn = self.turn;
        let (earlier, later) =
            if other.touched <= self.touched { (other, *self) } else { (*self, other) };
        *self = Self { turn, ..earlier };
        if later.has_terms() {
            self.add(&later.unsent, later.touched);
        }
    }

    /// Redis may have lost this debt, which the local meter holds.
    pub fn doubt(&mut self, debt: &Debt, now: Seconds) {
        self.checks_left = CHECKS;
        // Otherwise the meter may hold guesses, and the workers' reports are the better guide.
        if !self.has_terms() {
            (self.unsent.rate, self.least_burst) = (debt.rate, debt.least_burst);
            (self.floor, self.floor_at, self.touched) = (debt.owed, now, now);
        }
    }

    pub fn has_floor(&self) -> bool {
        self.floor > Tokens::ZERO
    }

    fn has_terms(&self) -> bool {
        self.unsent.burst > Tokens::ZERO
    }

    fn rate(&self) -> TokenRate {
        TokenRate::new(self.unsent.rate.into())
    }

    fn refill_time(&self) -> Seconds {
        self.unsent.burst.at(self.rate())
    }

    fn known(&self, now: Seconds) -> Tokens {
        self.known - self.rate() * (now - self.known_at)
    }

    fn local_owed(&self, now: Seconds) -> Tokens {
        (self.unsent.owed - self.rate() * (now - self.touched)).max(Tokens::ZERO)
    }

    /// Whether there is a reason to keep the account. When room is short, a share is no reason.
    pub fn matters(&self, crowded: bool, now: Seconds) -> bool {
        let quiet = now - self.touched;
        match self.turn {
            Turn::NONE if self.checks_left > 0 || self.has_floor() => true,
            Turn::NONE => quiet < if crowded { seconds(1.0) } else { FORGET },
            _ => !self.has_terms() || quiet < QUICK + self.refill_time(),
        }
    }

    /// Whether the client sends this replica about a request a second or more.
    pub fn is_regular(&self, now: Seconds) -> bool {
        self.own_usage.per(MEMORY).0 > 1.0 && now - self.touched < MEMORY
    }

    /// Tells the workers what a token costs while Redis cannot be asked: one over this replica's share.
    pub fn publish_share(&mut self, table: &mut Table, replicas: f64, now: Seconds) {
        if self.fleet_usage > Tokens::ZERO && now - self.share_published > FORGET / 2.0 {
            self.share_published = now;
            let share = (self.own_usage.min(self.fleet_usage) + PRIOR / replicas)
                / (self.fleet_usage + PRIOR);
            let markup = 1.0 / ((1.0 - EVEN_PART) * share + EVEN_PART / replicas);
            let scope = markup_scope(self.unsent.scope);
            table.edit(now, self.unsent.client, |client| client.set_value(scope, markup, FORGET));
        }
    }

    /// Whether an outage has outlasted the bucket.
    pub fn knows_only_guesses(&self, now: Seconds) -> bool {
        self.unsent.guessed > Tokens::ZERO
            && now - self.guessing_since + QUICK >= self.refill_time()
    }

    /// Takes what is unsent, for a batch.
    pub fn take(&mut self, now: Seconds) -> Spend {
        // Starting Redis from the guess keeps a throttled client from getting a new burst. For any
        // other it may be only the chance of how requests were spread, and stays with this replica.
        if self.knows_only_guesses(now) {
            if self.unsent.owed >= self.unsent.burst - tokens(1.0) {
                (self.known, self.known_at) = (self.unsent.burst, self.touched + LAG);
            }
            (self.unsent.spent, self.unsent.guessed) = (Tokens::ZERO, Tokens::ZERO);
            (self.floor, self.checks_left) = (Tokens::ZERO, 0);
        }
        if self.has_floor() && now >= self.floor_at + LAG {
            let floor = std::mem::take(&mut self.floor) - self.rate() * (now - self.floor_at);
            (self.known, self.known_at) = (self.known(now).max(floor - self.unsent.spent), now);
        }
        let taken = self.unsent;
        (self.unsent.spent, self.unsent.guessed, self.turn) =
            (Tokens::ZERO, Tokens::ZERO, Turn::NONE);
        taken
    }

    /// The line for `taken`, as of now: a batch may be sent long after it was made.
    pub fn line(&self, taken: &Spend, keeping: Keeping, unix_time: Seconds, now: Seconds) -> Line {
        // Aged by a further LAG, so that the time on the wire cannot ratchet the debt up.
        let known = self.known(now) - self.rate() * LAG;
        // Spending that is reported late was repaid meanwhile, unless the bucket was in debt anyway.
        let late = self.rate() * (now - taken.since - LAG * 0.8);
        let repaid = late.min(-self.known(now) - self.rate() * LAG).max(Tokens::ZERO);
        let has_terms = taken.burst > Tokens::ZERO;
        Line {
            client: taken.client,
            scope: taken.scope,
            rate: taken.rate,
            burst: if has_terms { taken.burst } else { self.least_burst },
            most: match Reset::in_rate(taken.rate) {
                Some(reset) => tokens(reset.left(unix_time).0),
                None if has_terms => {
                    let rate = TokenRate::new(taken.rate.into());
                    taken.burst + overdraft(rate, taken.burst, keeping != Keeping::Fixed)
                }
                None => Tokens::ZERO,
            },
            spent: (taken.spent - repaid).max(taken.spent.min(Tokens::ZERO)),
            known: if known > Tokens::ZERO
                && keeping != Keeping::Followed
                && taken.ends_after(self.unsent.rate) == 0
            {
                known
            } else {
                -Tokens::INFINITY
            },
        }
    }

    /// Takes Redis's answer to the line for `taken`, which was sent at `sent`. Says whether the
    /// local meter is left above it, and should be compared again.
    pub fn settle(
        &mut self,
        taken: &Spend,
        mut answer: Answer,
        keeping: Keeping,
        table: &mut Table,
        sent: Seconds,
        now: Seconds,
    ) -> bool {
        let follows = keeping == Keeping::Followed;
        if follows && answer.owed == -Tokens::INFINITY {
            answer.owed = Tokens::ZERO;
        }
        if !(answer.owed.is_finite() && answer.rate > TokenRate::ZERO) {
            self.check(self.unsent.spent, now);
            return false;
        }
        let answered = answer.rate.0 as f32;
        match self.unsent.ends_after(answered) {
            0 => {}
            ..0 => self.begin_period(answered),
            _ => return false,
        }
        let guessed = if taken.ends_after(answered) == 0 { taken.guessed } else { Tokens::ZERO };
        if !self.has_terms() {
            self.unsent.rate = answer.rate.0 as f32;
        }
        // Both usages leave out the latest line, which would favour whoever reported last.
        let kept = ((self.known_at - sent) / MEMORY).min(0.0).exp();
        self.own_usage =
            (self.own_usage + std::mem::replace(&mut self.last_spent, taken.spent)) * kept;
        self.fleet_usage = answer.usage;
        (self.known, self.known_at, self.share_published) = (answer.owed, sent, -Seconds::INFINITY);

        self.unsent.owed -= guessed;
        let Spend { client, scope, rate, spent, .. } = self.unsent;
        let fleet_owed = self.known(now) + spent;
        // A worker cannot tell a smaller burst from an overdraft, so Redis's cut is passed on.
        let most = match answer.set_aside > Tokens::ZERO && self.has_terms() {
            true => self.unsent.burst + self.unsent.guessed,
            false => Tokens::INFINITY,
        };
        let too_high = self.local_owed(now) > most;
        self.unsent.owed = self.unsent.owed.min(most);
        match follows {
            true => (self.floor, self.checks_left) = (Tokens::ZERO, 0),
            false => self.check(fleet_owed, now),
        }
        let mut ahead = false;
        if follows || fleet_owed > self.local_owed(now) || guessed > Tokens::ZERO || too_high {
            let rate = TokenRate::new(rate.into());
            table.edit(now, client, |client| {
                let stored = client.rate(scope).unwrap_or(rate);
                let certain = match self.unsent.ends_after(stored.0 as f32) {
                    0 => client.owed(scope, rate, Seconds::INFINITY) - guessed,
                    // The workers have begun the next period.
                    ..0 => return,
                    _ => Tokens::ZERO,
                };
                let followed = fleet_owed.max(Tokens::ZERO) + charged_lately(client, scope);
                let owed = certain.min(if follows { most.min(followed) } else { most });
                ahead = follows && owed > fleet_owed.max(Tokens::ZERO);
                client.set_owed(scope, rate, owed.max(fleet_owed));
            });
        }
        ahead
    }

    /// Sets a floor if Redis holds clearly less of a slow bucket's debt than the workers reported.
    fn check(&mut self, fleet_owed: Tokens, now: Seconds) {
        let local_owed = self.local_owed(now) - self.unsent.guessed;
        let short = local_owed - fleet_owed > tokens(0.5) + self.rate() * LAG * 2.0;
        if !(short && self.has_terms() && self.refill_time() > QUICK) {
            self.checks_left = 0;
        } else if self.checks_left > 0 && !self.has_floor() {
            (self.floor, self.floor_at, self.checks_left) = (local_owed, now, self.checks_left - 1);
        }
    }
}
