//! Which clients and endpoints take most and are refused most, in fixed memory.
//!
//! Each worker keeps a majority vote in each of a few hundred cells, and once a second adds its
//! winners to shared lists whose counts fade: over seconds, an hour and a day.

use crate::request::Caller;
use crate::store::{Kind, Record, Store};
use crate::units::{Requests, Seconds, requests, seconds};
use bytemuck::{Pod, Zeroable};

pub const CLIENTS: Kind = Kind { name: "ranking", upgrades: &[add_time] };
pub const ENDPOINTS: Kind = Kind::new("endpoints");

const CELLS: u64 = 512;
/// How many each ranking shows. The shared list keeps three times as many.
pub const RANKED: usize = 10;
/// A rejection outvotes this many admissions, so that a slow but throttled client is seen.
const REJECTION_VOTES: f64 = 8.0;
/// So does this much time in flight for each one.
const TIME_A_VOTE: Seconds = seconds(0.02);
/// What has faded below this is dropped.
const FADED: Requests = requests(0.05);

/// A list of hitters, and the time in which its counts fade to about a third.
pub struct Period {
    id: &'static [u8],
    fade: Seconds,
}

pub const RECENT: Period = Period { id: b"", fade: seconds(10.0) };
pub const HOUR: Period = Period { id: b"hour", fade: seconds(3600.0) };
pub const DAY: Period = Period { id: b"day", fade: seconds(86_400.0) };
const PERIODS: [Period; 3] = [RECENT, HOUR, DAY];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Hitter {
    pub id: u64,
    pub digest: u64,
    pub requests: Requests,
    pub rejected: Requests,
    /// A client's key source and key, or an endpoint's cluster and template.
    source: [u8; 64],
    key: [u8; 128],
    /// In flight.
    pub time: Seconds,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Totals {
    stamp: Seconds,
    /// The time that the faded counts stand for.
    pub span: Seconds,
    pub requests: Requests,
}

pub type Ranking = Record<Totals, Hitter>;

/// Version 1 had no `time`.
fn add_time(bytes: &[u8]) -> Option<Vec<u8>> {
    let Record::<Totals, [u64; 28]> { head, first, .. } = Record::decode(bytes)?;
    let hitter = |old: &[u64; 28]| {
        let mut new = [0; 29];
        new.iter_mut().zip(old).for_each(|(new, old)| *new = *old);
        bytemuck::cast(new)
    };
    Some(Ranking { head, first: first.iter().map(hitter).collect(), second: Vec::new() }.encode())
}

fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field).trim_end_matches('\0').into()
}

impl Hitter {
    pub fn label(&mut self, source: &[u8], key: &[u8]) {
        for (field, text) in [(&mut self.source[..], source), (&mut self.key[..], key)] {
            field.fill(0);
            field.iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
        }
    }

    pub fn source(&self) -> String {
        text(&self.source)
    }

    pub fn key(&self) -> Option<String> {
        Some(text(&self.key)).filter(|key| !key.is_empty())
    }

    fn is_labelled(&self) -> bool {
        self.source[0] != 0 || self.key[0] != 0
    }

    fn is_empty(&self) -> bool {
        self.requests + self.rejected < FADED && self.time < TIME_A_VOTE
    }

    fn scale(&mut self, keep: f64) {
        (self.requests, self.rejected, self.time) =
            (self.requests * keep, self.rejected * keep, self.time * keep);
    }
}

#[derive(Clone, Copy)]
pub enum By {
    Time,
    Requests,
    Rejections,
}

impl By {
    fn score(self, hitter: &Hitter) -> (f64, f64) {
        match self {
            Self::Time => (hitter.time.0, hitter.requests.0),
            Self::Requests => (hitter.requests.0, 0.0),
            Self::Rejections => (hitter.rejected.0, 0.0),
        }
    }

    /// The highest `count` hitters, highest first.
    pub fn top(self, hitters: &[Hitter], count: usize) -> Vec<Hitter> {
        let mut best: Vec<Hitter> = Vec::new();
        let ranks = |hitter: &&Hitter| {
            !hitter.is_empty() && (!matches!(self, Self::Rejections) || hitter.rejected >= FADED)
        };
        for hitter in hitters.iter().filter(ranks) {
            let place = best.partition_point(|other| self.score(other) >= self.score(hitter));
            if place < count {
                best.insert(place, *hitter);
                best.truncate(count);
            }
        }
        best
    }
}

fn add(hitters: &mut Vec<Hitter>, new: &Hitter) {
    match hitters.iter_mut().find(|known| known.id == new.id) {
        Some(known) => {
            *known = Hitter {
                requests: known.requests + new.requests,
                rejected: known.rejected + new.rejected,
                time: known.time + new.time,
                ..*new
            }
        }
        None => hitters.push(*new),
    }
}

fn keep_top(hitters: &mut Vec<Hitter>, also: &[u64]) {
    let tops = [By::Time, By::Requests, By::Rejections].map(|by| by.top(hitters, 3 * RANKED));
    hitters.retain(|hitter| {
        also.contains(&hitter.id) || tops.iter().flatten().any(|top| top.id == hitter.id)
    });
}

fn fade(ranking: &mut Ranking, period: &Period, now: Seconds) {
    let totals = &mut ranking.head;
    let started = totals.stamp > Seconds::ZERO;
    let elapsed = if started { (now - totals.stamp).max(Seconds::ZERO) } else { seconds(1.0) };
    let keep = (-(elapsed / period.fade)).exp();
    *totals = Totals {
        stamp: now.max(totals.stamp),
        span: totals.span * keep + period.fade * (1.0 - keep),
        requests: totals.requests * keep,
    };
    ranking.first.iter_mut().for_each(|hitter| hitter.scale(keep));
}

pub fn ranking(store: &Store, kind: &'static Kind, period: &Period, now: Seconds) -> Ranking {
    let mut ranking = store.read(&store.key(kind, period.id));
    fade(&mut ranking, period, now);
    ranking
}

pub fn erase(store: &Store) {
    for period in &PERIODS {
        for kind in [&CLIENTS, &ENDPOINTS] {
            store.erase(&store.key(kind, period.id));
        }
    }
}

pub struct Sketch {
    kind: &'static Kind,
    /// Each with its votes. Empty until the first request, so that an idle root costs no memory.
    cells: Vec<[(f64, Hitter); 2]>,
    requests: Requests,
    changed: bool,
}

impl Sketch {
    pub fn new(kind: &'static Kind) -> Self {
        Self { kind, cells: Vec::new(), requests: Requests::ZERO, changed: false }
    }

    /// The hitter, if it holds one of its two cells after this vote.
    fn vote(&mut self, id: u64, weight: f64) -> Option<&mut Hitter> {
        if self.cells.is_empty() {
            self.cells.resize(CELLS as usize / 2, [(0.0, Hitter::zeroed()); 2]);
        }
        self.changed = true;
        let [first, second] = self.cells.get_mut((id % (CELLS / 2)) as usize)?;
        let weakness = |(votes, hitter): &(f64, Hitter)| (hitter.id != id, *votes, hitter.id != 0);
        let (votes, hitter) = if weakness(first) <= weakness(second) { first } else { second };
        if hitter.id != id {
            if *votes >= weight {
                *votes -= weight;
                return None;
            }
            (*votes, *hitter) = (0.0, Hitter { id, ..Hitter::zeroed() });
        }
        *votes += weight;
        Some(hitter)
    }

    /// Counts a request. `label` is called about once a second for each hitter.
    pub fn count(&mut self, id: u64, rejected: bool, label: &mut dyn FnMut(&mut Hitter)) {
        self.requests += requests(1.0);
        if let Some(hitter) = self.vote(id, if rejected { REJECTION_VOTES } else { 1.0 }) {
            // Again as the count doubles, since a template fills in as it is learned.
            if (hitter.requests.0 as u64 + 1).is_power_of_two() && hitter.requests.0 < 16.0 {
                label(hitter);
            }
            hitter.requests += requests(1.0);
            hitter.rejected += requests(rejected.into());
        }
    }

    pub fn count_client(&mut self, caller: &Caller, rejected: bool) {
        self.count(caller.id, rejected, &mut |hitter| {
            hitter.digest = caller.digest.0;
            hitter.label(caller.source.as_bytes(), caller.shown.as_deref().unwrap_or_default());
        });
    }

    /// For a request that was counted when it came, and has been rejected since.
    pub fn count_rejection(&mut self, id: u64) {
        if let Some(hitter) = self.vote(id, REJECTION_VOTES) {
            hitter.rejected += requests(1.0);
        }
    }

    pub fn count_time(&mut self, id: u64, time: Seconds) {
        if let Some(hitter) = self.vote(id, time / TIME_A_VOTE) {
            hitter.time += time;
        }
    }

    pub fn flush(&mut self, store: &Store, now: Seconds) {
        if !std::mem::take(&mut self.changed) {
            return;
        }
        let mut winners = Vec::new();
        for (votes, hitter) in self.cells.iter_mut().flatten().filter(|(_, it)| it.is_labelled()) {
            winners.extend((!hitter.is_empty()).then_some(*hitter));
            hitter.scale(0.0);
            *votes = 0.0;
        }
        keep_top(&mut winners, &[]);
        let requests = std::mem::take(&mut self.requests);
        // A newcomer keeps its place in a longer list for as long as it is in the shorter one, or
        // it could never catch up with those who have been counted for hours.
        let mut shorter = Vec::new();
        for period in &PERIODS {
            let kept = store.update(&store.key(self.kind, period.id), |ranking: &mut Ranking| {
                fade(ranking, period, now);
                ranking.head.requests += requests;
                winners.iter().for_each(|winner| add(&mut ranking.first, winner));
                keep_top(&mut ranking.first, &shorter);
                Vec::from_iter(ranking.first.iter().map(|hitter| hitter.id))
            });
            shorter = kept.unwrap_or_default();
        }
    }
}
