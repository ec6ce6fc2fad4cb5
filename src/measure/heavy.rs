//! Who sends most and who is refused most, in fixed memory.
//!
//! Each worker keeps a majority vote in each of a few hundred cells, and once a second adds its
//! winners to a shared list whose counts fade.

use crate::host::Seconds;
use crate::request::Caller;
use crate::request::digest::ClientId;
use crate::store::{Kind, Record, Store};
use bytemuck::{Pod, Zeroable};

const RANKING: Kind = Kind::new("ranking");

const CELLS: u64 = 512;
/// How many clients each of the two rankings keeps.
pub const RANKED: usize = 10;
const FADE: Seconds = 10.0;
/// A rejection outvotes this many admissions, so that a slow but throttled client is seen.
const REJECTION_VOTES: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Hitter {
    id: ClientId,
    pub digest: u64,
    pub requests: f64,
    pub rejected: f64,
    source: [u8; 64],
    key: [u8; 128],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Totals {
    stamp: Seconds,
    /// The time that the faded counts stand for.
    pub span: Seconds,
    pub requests: f64,
}

pub type Ranking = Record<Totals, Hitter>;

fn fill(field: &mut [u8], text: &[u8]) {
    field.fill(0);
    field.iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
}

fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field).trim_end_matches('\0').into()
}

impl Hitter {
    pub fn source(&self) -> String {
        text(&self.source)
    }

    pub fn key(&self) -> Option<String> {
        Some(text(&self.key)).filter(|key| !key.is_empty())
    }
}

/// The highest `count` hitters by `score`, highest first.
pub fn top(hitters: &[Hitter], count: usize, score: fn(&Hitter) -> f64) -> Vec<Hitter> {
    let mut best: Vec<Hitter> = Vec::new();
    for hitter in hitters.iter().filter(|hitter| score(hitter) >= 0.05) {
        let place = best.partition_point(|other| score(other) >= score(hitter));
        if place < count {
            best.insert(place, *hitter);
            best.truncate(count);
        }
    }
    best
}

fn keep_top(hitters: &mut Vec<Hitter>, count: usize) {
    let rejected = top(hitters, count, |hitter| hitter.rejected);
    *hitters = top(hitters, count, |hitter| hitter.requests);
    for hitter in rejected {
        if hitters.iter().all(|other| other.id != hitter.id) {
            hitters.push(hitter);
        }
    }
}

fn fade(ranking: &mut Ranking, now: Seconds) {
    let totals = &mut ranking.head;
    let elapsed = if totals.stamp > 0.0 { (now - totals.stamp).max(0.0) } else { 1.0 };
    let keep = (-elapsed / FADE).exp();
    *totals = Totals {
        stamp: now.max(totals.stamp),
        span: totals.span * keep + FADE * (1.0 - keep),
        requests: totals.requests * keep,
    };
    for hitter in &mut ranking.first {
        hitter.requests *= keep;
        hitter.rejected *= keep;
    }
}

pub fn ranking(store: &Store, now: Seconds) -> Ranking {
    let mut ranking = store.read(&store.key(&RANKING, b""));
    fade(&mut ranking, now);
    ranking
}

#[derive(Default)]
pub struct Sketch {
    /// Empty until the first request, so that an idle root costs no memory.
    cells: Vec<(u32, Hitter)>,
    requests: f64,
}

impl Sketch {
    pub fn record(&mut self, caller: &Caller, rejected: bool) {
        if self.cells.is_empty() {
            self.cells.resize(CELLS as usize, (0, Hitter::zeroed()));
        }
        self.requests += 1.0;
        let Some((votes, hitter)) = self.cells.get_mut((caller.id % CELLS) as usize) else {
            return;
        };
        let weight = if rejected { REJECTION_VOTES } else { 1 };
        if hitter.id != caller.id {
            if *votes >= weight {
                *votes -= weight;
                return;
            }
            (*votes, hitter.id, hitter.digest, hitter.requests, hitter.rejected) =
                (0, caller.id, caller.digest.0, 0.0, 0.0);
            fill(&mut hitter.source, caller.source.as_bytes());
            fill(&mut hitter.key, caller.shown.as_deref().unwrap_or_default());
        }
        *votes = votes.saturating_add(weight);
        hitter.requests += 1.0;
        hitter.rejected += f64::from(rejected);
    }

    pub fn flush(&mut self, store: &Store, now: Seconds) {
        if self.requests == 0.0 {
            return;
        }
        let mut winners = Vec::new();
        for (votes, hitter) in self.cells.iter_mut().filter(|(_, hitter)| hitter.requests > 0.0) {
            winners.push(*hitter);
            (*votes, hitter.requests, hitter.rejected) = (0, 0.0, 0.0);
        }
        keep_top(&mut winners, 3 * RANKED);
        store.update(&store.key(&RANKING, b""), |ranking: &mut Ranking| {
            fade(ranking, now);
            ranking.head.requests += self.requests;
            for winner in &winners {
                match ranking.first.iter_mut().find(|known| known.id == winner.id) {
                    Some(known) => {
                        *known = Hitter {
                            requests: known.requests + winner.requests,
                            rejected: known.rejected + winner.rejected,
                            ..*winner
                        }
                    }
                    None => ranking.first.push(*winner),
                }
            }
            keep_top(&mut ranking.first, 3 * RANKED);
        });
        self.requests = 0.0;
    }
}
