//! One client's slot: a head, and a meter for each thing that is counted for it.

use super::debts::Debt;
use super::reset::{Reset, WallClock};
use super::sizes::Sizes;
use crate::request::digest::ClientId;
use crate::store::{put, take};
use crate::units::{Seconds, TokenRate, Tokens, tokens};
use bytemuck::{Pod, Zeroable};
use std::ops::Range;
use std::rc::Rc;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    id: ClientId,
    stamp: Seconds,
    /// Roughly the requests of the last second.
    recent_use: f32,
    attempts: u16,
    meters: u16,
}

/// A bucket, a count, or a value that lapses.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Meter {
    pub scope: u32,
    /// Positive: a bucket's tokens repaid per second. Negative: minus the seconds until it lapses.
    /// A count has its [`Reset`] here.
    pace: f32,
    /// For a bucket, the tokens owed.
    pub value: f64,
}

impl Meter {
    fn rate(self) -> TokenRate {
        TokenRate::new(self.pace.into())
    }

    fn after(self, elapsed: Seconds) -> Option<Self> {
        if self.pace > 0.0 {
            let value = self.value - (self.rate() * elapsed).0;
            (value > 0.0).then_some(Self { value, ..self })
        } else {
            let pace = self.pace + elapsed.0 as f32;
            (pace < 0.0).then_some(Self { pace, ..self })
        }
    }

    /// Whether it is the count of a period that has ended.
    fn is_over(self, clock: &WallClock, now: Seconds) -> bool {
        Reset::in_rate(self.pace).is_some_and(|reset| clock.has_passed(reset, now))
    }

    /// The share of a bucket that is used up.
    fn share(self, sizes: &Sizes) -> f64 {
        if self.pace > 0.0 { sizes.share(self.rate(), tokens(self.value)) } else { 0.0 }
    }
}

pub struct Entry<'a> {
    head: Head,
    meters: &'a [u8],
    pub place: Range<usize>,
}

pub fn entries(set: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    let mut rest = set;
    std::iter::from_fn(move || {
        let start = set.len() - rest.len();
        let head: Head = take(&mut rest)?;
        let meters = rest.split_off(..usize::from(head.meters) * size_of::<Meter>())?;
        Some(Entry { head, meters, place: start..set.len() - rest.len() })
    })
}

/// Where the client is, or an empty range where it would go. `None` if the set is corrupt.
pub fn locate(set: &[u8], id: ClientId) -> Option<Range<usize>> {
    let mut end = 0;
    for entry in entries(set) {
        if entry.head.id == id {
            return Some(entry.place);
        }
        end = entry.place.end;
    }
    (end == set.len()).then_some(end..end)
}

impl Entry<'_> {
    pub fn id(&self) -> ClientId {
        self.head.id
    }

    pub fn idle_for(&self, now: Seconds) -> Seconds {
        // Another worker may have read the clock later and written first.
        (now - self.head.stamp).max(Seconds::ZERO)
    }

    fn meters(&self) -> impl Iterator<Item = Meter> {
        let mut rest = self.meters;
        std::iter::from_fn(move || take(&mut rest))
    }

    fn recent_use(&self, now: Seconds) -> f64 {
        f64::from(self.head.recent_use) / (1.0 + self.idle_for(now).0)
    }

    fn live_meters(&self, clock: &WallClock, now: Seconds) -> impl Iterator<Item = Meter> {
        let meters = self.meters().filter(move |meter| !meter.is_over(clock, now));
        meters.filter_map(move |meter| meter.after(self.idle_for(now)))
    }

    pub(super) fn debts(&self, sizes: &Sizes, clock: &WallClock, now: Seconds) -> Vec<Debt> {
        let meters = self.live_meters(clock, now);
        let debt = |Meter { scope, pace: rate, value: owed }| {
            let owed = tokens(owed);
            let least_burst = sizes.holding(TokenRate::new(rate.into()), owed).unwrap_or(owed);
            Debt { client: self.id(), scope, rate, owed, least_burst }
        };
        meters.filter(|meter| meter.pace > 0.0).map(debt).collect()
    }

    /// The largest share of a bucket that the client has used up, and its recent use.
    pub(super) fn stake(&self, sizes: &Sizes, clock: &WallClock, now: Seconds) -> (f64, f64) {
        let meters = self.live_meters(clock, now);
        (meters.map(|meter| meter.share(sizes)).fold(0.0, f64::max), self.recent_use(now))
    }
}

/// A client as of now. Meters are brought up to date as they are read or stored.
pub struct Client {
    id: ClientId,
    pub now: Seconds,
    /// The time since the client was last stored.
    pub idle_for: Seconds,
    pub recent_use: f64,
    pub attempts: u16,
    /// Each meter, and the time since it was last brought up to date.
    meters: Vec<(Meter, Seconds)>,
    sizes: Rc<Sizes>,
    pub(super) clock: Rc<WallClock>,
}

impl Client {
    pub(super) fn load(
        slot: &[u8],
        id: ClientId,
        sizes: &Rc<Sizes>,
        clock: &Rc<WallClock>,
        now: Seconds,
    ) -> Self {
        let mut client = Self {
            id,
            now,
            idle_for: Seconds::ZERO,
            recent_use: 0.0,
            attempts: 0,
            meters: Vec::with_capacity(4),
            sizes: sizes.clone(),
            clock: clock.clone(),
        };
        if let Some(entry) = entries(slot).next() {
            client.now = now.max(entry.head.stamp);
            client.idle_for = entry.idle_for(now);
            client.recent_use = entry.recent_use(now);
            client.attempts = entry.head.attempts;
            let age = client.idle_for;
            client.meters.extend(entry.meters().map(|meter| (meter, age)));
        }
        client
    }

    pub(super) fn store(self, set: &mut Vec<u8>, place: Range<usize>) {
        let mut meters = self.meters;
        meters.retain_mut(|(meter, age)| {
            meter.after(*age).inspect(|now| *meter = *now).is_some_and(|now| now.value > 0.0)
                && !meter.is_over(&self.clock, self.now)
        });
        while meters.len() > self.sizes.most_meters() {
            let shares = meters.iter().map(|(meter, _)| meter.share(&self.sizes));
            let least = shares.enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
            meters.swap_remove(least.map_or(0, |(index, _)| index));
        }
        let head = Head {
            id: self.id,
            stamp: self.now,
            recent_use: self.recent_use as f32,
            attempts: self.attempts,
            meters: meters.len() as u16,
        };
        let length = size_of::<Head>() + meters.len() * size_of::<Meter>();
        let mut start = place.start;
        if place.len() != length {
            set.drain(place);
            start = set.len();
            set.resize(start + length, 0);
        }
        let mut slot = set.get_mut(start..).unwrap_or_default();
        put(&mut slot, &head);
        meters.iter().for_each(|(meter, _)| put(&mut slot, meter));
    }

    fn find(&self, scope: u32) -> Option<(Meter, Seconds)> {
        self.meters.iter().copied().find(|(meter, _)| meter.scope == scope)
    }

    fn put(&mut self, meter: Meter) {
        match self.meters.iter_mut().find(|(old, _)| old.scope == meter.scope) {
            Some(old) => *old = (meter, Seconds::ZERO),
            None => self.meters.push((meter, Seconds::ZERO)),
        }
    }

    /// The tokens owed to a bucket whose rate is now `rate`, under a config loaded at `since`.
    /// It is repaid at the rate it was stored with for as long as the config has such a rate,
    /// since a client's change of plan is known only from its next request.
    pub fn owed(&self, scope: u32, rate: TokenRate, since: Seconds) -> Tokens {
        let Some((meter, age)) = self.find(scope) else {
            return Tokens::ZERO;
        };
        if Reset::in_rate(meter.pace).is_some() {
            return tokens(meter.value);
        }
        let withdrawn = meter.rate() != rate && !self.sizes.has_rate(meter.rate());
        let at_new_rate =
            if withdrawn { (self.now - since).within(Seconds::ZERO, age) } else { Seconds::ZERO };
        let repaid = meter.rate() * (age - at_new_rate) + rate * at_new_rate;
        (tokens(meter.value) - repaid).max(Tokens::ZERO)
    }

    /// The rate that a bucket was stored with.
    pub fn rate(&self, scope: u32) -> Option<TokenRate> {
        self.find(scope).map(|(meter, _)| meter.rate())
    }

    pub fn set_owed(&mut self, scope: u32, rate: TokenRate, owed: Tokens) {
        self.put(Meter { scope, pace: rate.0 as f32, value: owed.0 });
    }

    /// A value that has not lapsed.
    pub fn value(&self, scope: u32) -> Option<f64> {
        self.find(scope).and_then(|(meter, age)| meter.after(age)).map(|meter| meter.value)
    }

    /// A value of zero or less is not kept.
    pub fn set_value(&mut self, scope: u32, value: f64, lasts: Seconds) {
        self.put(Meter { scope, pace: -lasts.0 as f32, value });
    }
}
