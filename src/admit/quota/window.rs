//! One allowance of a quota: a token bucket, or a count that is reset at the end of each period.

use super::{Client, METERED_PAYBACK, Reset, overdraft, scope};
use crate::config::{Period, Rate};
use crate::units::{Seconds, TokenRate, Tokens, seconds, tokens};

/// Absorbs rounding, so that a client who waits exactly as told is admitted.
const ROUNDING: Tokens = tokens(1e-9);

/// A worker's charge has reached the fleet's controller after this long.
const HANDOVER: Seconds = seconds(0.125);

/// Where a slot sums a metered bucket's charges in this span of [`HANDOVER`], and in the last.
fn lately(bucket: u32, now: Seconds) -> [u32; 2] {
    let span = (now / HANDOVER) as u32;
    [span, span.wrapping_sub(1)].map(|span| scope(bucket, 7 << 48 | u64::from(span)))
}

/// Where a slot keeps what a metered count's next period starts from.
pub(super) fn carry_scope(bucket: u32) -> u32 {
    scope(bucket, 8 << 48)
}

/// At least what a metered bucket has been charged that the controller has yet to hear of.
pub fn charged_lately(client: &Client, bucket: u32) -> Tokens {
    tokens(lately(bucket, client.now).into_iter().filter_map(|scope| client.value(scope)).sum())
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub scope: u32,
    /// As precisely as a slot stores it.
    pub rate: TokenRate,
    pub burst: Tokens,
    /// The period of one of `windows`; `None` for the bucket that `rate` and `burst` describe.
    pub period: Option<Seconds>,
    /// The tokens owed once the request was decided.
    pub owed: Tokens,
    /// What a token costs. Above 1 only while a fleet cannot sync, and the rate is split.
    pub markup: f64,
    /// Set if nothing is repaid, and `owed` is what was spent in the current period.
    pub cap: Option<Cap>,
    /// Its charges are estimates, which responses raise or lower.
    pub metered: bool,
}

/// A window's periods, and the one in which it was last read.
#[derive(Clone, Copy, Debug)]
pub struct Cap {
    periods: Period,
    pub reset: Reset,
    pub length: Seconds,
    /// The time until the reset.
    pub left: Seconds,
    /// The Unix time of the reset.
    end: Seconds,
}

impl Cap {
    fn at(periods: Period, unix_time: Seconds) -> Self {
        let (start, end) = periods.around(unix_time);
        let (length, left) = (seconds((end - start) as f64), seconds(end as f64) - unix_time);
        Self { periods, reset: Reset::at(end), length, left, end: seconds(end as f64) }
    }

    fn next(&self) -> Self {
        Self::at(self.periods, self.end)
    }
}

impl Window {
    pub(super) fn new(
        rule: u32,
        rate: Rate,
        burst: Tokens,
        period: Option<Seconds>,
        periods: Option<Period>,
    ) -> Self {
        let scope = scope(rule, period.map_or(0, |period| (period.0 * 1e3) as u64));
        let rate_period = rate.period;
        let rate = TokenRate::new((rate.per_second().0 as f32).into());
        let cap = periods.map(|periods| Cap {
            periods,
            reset: Reset::at(0),
            length: rate_period,
            left: rate_period,
            end: Seconds::ZERO,
        });
        Self { scope, rate, burst, period, owed: Tokens::ZERO, markup: 1.0, cap, metered: false }
    }

    /// What is stored as its rate.
    pub fn pace(&self) -> TokenRate {
        self.cap.map_or(self.rate, |cap| cap.reset.as_rate())
    }

    /// The time until `cost` tokens are there. A cost above the burst needs a full bucket.
    pub fn wait_for(&self, cost: Tokens) -> Seconds {
        let short = self.owed + cost.min(self.burst) - self.burst;
        match short > ROUNDING && cost > Tokens::ZERO {
            true => self.cap.map_or_else(
                || short.at(self.rate),
                |cap| {
                    let fills_next = self.carried() + cost.min(self.burst) > self.burst + ROUNDING;
                    if fills_next { cap.left + cap.next().length } else { cap.left }
                },
            ),
            false => Seconds::ZERO,
        }
    }

    /// The most of a metered count's overshoot that the next period pays: all it has, or a day's worth.
    pub fn most_carried(&self) -> Tokens {
        let most = self.burst.min(self.rate * METERED_PAYBACK.1);
        if self.metered && self.cap.is_some() { most } else { Tokens::ZERO }
    }

    fn carried(&self) -> Tokens {
        (self.owed - self.burst).within(Tokens::ZERO, self.most_carried())
    }

    pub fn remaining(&self) -> u64 {
        (self.burst - self.owed + ROUNDING).0 as u64
    }

    /// Whether the client's last request may have been charged to it, on these terms.
    pub fn fits(&self, client: &Client) -> bool {
        let holds = || client.owed(self.scope, self.rate, Seconds::INFINITY) <= self.burst;
        client
            .rate(self.scope)
            .is_some_and(|rate| rate == self.rate || self.cap.is_some() && holds())
    }

    /// The most that one request is charged. A fixed cost above its size takes all of it, and no more.
    pub fn most(&self) -> Tokens {
        match self.metered {
            true => self.burst + overdraft(self.rate, self.burst, true),
            false => self.burst,
        }
    }

    pub(super) fn add(&mut self, client: &mut Client, cost: Tokens, in_fleet: bool) {
        let most = self.most();
        let cost = cost.within(-most, most) * self.markup;
        self.owed = (self.owed + cost).max(Tokens::ZERO);
        client.set_owed(self.scope, self.pace(), self.owed);
        // In a fleet Redis carries it, since only Redis knows the whole count.
        if let Some(cap) = self.cap.filter(|_| self.metered && !in_fleet) {
            client.set_owed(carry_scope(self.scope), cap.next().reset.as_rate(), self.carried());
        }
        if self.metered && in_fleet && cost > Tokens::ZERO {
            let [scope, _] = lately(self.scope, client.now);
            client.set_value(scope, client.value(scope).unwrap_or(0.0) + cost.0, HANDOVER * 2.0);
        }
    }

    /// Reads what is owed, and says whether it must be stored anew.
    pub(super) fn read(&mut self, client: &mut Client, since: Seconds, in_fleet: bool) -> bool {
        match self.cap {
            Some(cap) => self.read_count(cap.periods, client, since),
            None => self.read_debt(client, since, in_fleet),
        }
    }

    /// A debt from when the window was a bucket counts as spent in this period.
    fn read_count(&mut self, periods: Period, client: &Client, since: Seconds) -> bool {
        let stored_rate = client.rate(self.scope);
        let stored = stored_rate.and_then(|rate| Reset::in_rate(rate.0 as f32));
        let mut cap = Cap::at(periods, client.clock.estimate(client.now));
        if stored != Some(cap.reset) {
            cap = Cap::at(periods, client.clock.read(client.now));
        }
        // A count of a later period means that the clock has stepped back, and it stays. After a
        // small step it keeps its reset. After a large one that would lock the client out.
        let ahead = stored.map_or(0, |stored| stored.seconds_after(cap.reset));
        if let Some(stored) = stored.filter(|_| ahead > 0)
            && stored
                == Cap::at(periods, client.clock.read(client.now) + cap.left + seconds(0.5)).reset
        {
            (cap.reset, cap.left) = (stored, cap.left + seconds(ahead as f64));
        }
        self.cap = Some(cap);
        self.owed =
            if ahead < 0 { Tokens::ZERO } else { client.owed(self.scope, self.rate, since) };
        if self.metered && client.rate(carry_scope(self.scope)) == Some(self.pace()) {
            self.owed = self.owed.max(client.owed(carry_scope(self.scope), self.rate, since));
        }
        ahead >= 0 && stored_rate.is_some_and(|rate| rate != self.pace())
    }

    /// A debt from larger terms is cut to this bucket's size. The whole of it is set aside and
    /// returns with larger terms, or one request on a small plan would refill a large one.
    fn read_debt(&mut self, client: &mut Client, since: Seconds, in_fleet: bool) -> bool {
        let (aside, cut_to) = (scope(self.scope, 4 << 48), scope(self.scope, 5 << 48));
        let stored_rate = client.rate(self.scope).unwrap_or(self.rate);
        let own = client.owed(self.scope, self.rate, since);
        let set_aside = client.owed(aside, self.rate, Seconds::INFINITY);
        let last_cut = client.value(cut_to);
        let grown = last_cut.is_some_and(|burst| self.burst > tokens(burst));
        let owed = if grown { own.max(set_aside) } else { own };

        let overdraft = match (in_fleet || self.metered) && stored_rate == self.rate && !grown {
            true => overdraft(self.rate, self.burst, self.metered).max(tokens(self.markup)),
            false => Tokens::ZERO,
        };
        self.owed = owed.min(self.burst + overdraft);
        let cut = owed > self.owed + ROUNDING;
        if cut && overdraft == Tokens::ZERO {
            let rate = client.rate(aside).filter(|_| set_aside > own).unwrap_or(stored_rate);
            let whole = own.max(set_aside);
            client.set_owed(aside, rate, whole);
            client.set_value(cut_to, self.burst.0, whole.at(rate));
        } else if grown {
            client.set_owed(aside, self.rate, Tokens::ZERO);
            client.set_value(cut_to, 0.0, Seconds::ZERO);
        }
        cut || grown || stored_rate != self.rate
    }
}
