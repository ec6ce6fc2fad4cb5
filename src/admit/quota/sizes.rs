//! The buckets that a config has. A slot stores a bucket's rate, and this finds its size.

use super::Reset;
use crate::config::{Config, Rule, Terms};
use crate::store::take;
use crate::units::{TokenRate, Tokens};
use std::collections::BinaryHeap;

pub struct Sizes {
    /// The bits of each rate with each size, in order.
    buckets: Vec<(u32, u64)>,
}

/// What counts are listed under: a slot stores their reset, which says nothing of their size.
const COUNT: u32 = 0;
/// What the most meters in a slot are listed under, which comes after every rate.
const MOST_METERS: u32 = u32::MAX;
/// A request falls under few rules, so a slot need not hold the buckets of all.
const METERS_OF_RULES: usize = 64;
/// Every limit can apply at once, with five buckets, what goes with each, a cap and habits.
const METERS_OF_A_LIMIT: usize = 32;

/// A rate as precisely as a slot stores it.
fn bits(rate: TokenRate) -> u32 {
    Reset::in_rate(rate.0 as f32).map_or((rate.0 as f32).to_bits(), |_| COUNT)
}

impl Sizes {
    pub fn new(config: &Config) -> Self {
        let all = config.client_terms().chain(config.rules.iter().map(Rule::terms));
        let all = all.chain(config.limits.iter().flat_map(|limit| limit.all_terms(config)));
        let meters = METERS_OF_RULES + METERS_OF_A_LIMIT * config.limits.len();
        let mut buckets = vec![(MOST_METERS, meters as u64)];
        for terms in all.filter(|terms| !Terms::blocks(terms)) {
            for ((rate, size), periods) in terms.buckets().zip(terms.periods()) {
                buckets.push((bits(rate.per_second()), size.0 as u64));
                buckets.extend(periods.map(|_| (COUNT, size.0 as u64)));
            }
        }
        // A heap sorts in far less code than a slice does.
        let mut buckets = BinaryHeap::from(buckets).into_sorted_vec();
        buckets.dedup();
        Self { buckets }
    }

    pub fn encode(&self) -> Vec<u8> {
        let pair = |&(rate, size): &(u32, u64)| bytemuck::cast::<_, [u8; 16]>([rate.into(), size]);
        self.buckets.iter().flat_map(pair).collect()
    }

    pub fn decode(mut bytes: &[u8]) -> Self {
        let pairs = std::iter::from_fn(|| take::<[u64; 2]>(&mut bytes));
        Self { buckets: pairs.map(|[rate, size]| (rate as u32, size)).collect() }
    }

    /// The smallest bucket of this rate that holds `tokens`.
    pub fn holding(&self, rate: TokenRate, tokens: Tokens) -> Option<Tokens> {
        let wanted = (bits(rate), tokens.0.ceil() as u64);
        let found = self.buckets.get(self.buckets.partition_point(|bucket| *bucket < wanted))?;
        (found.0 == wanted.0).then_some(Tokens::new(found.1 as f64))
    }

    /// Past this many meters in a slot, the one that is least used goes.
    pub fn most_meters(&self) -> usize {
        let listed = self.buckets.last().filter(|(rate, _)| *rate == MOST_METERS);
        listed.map_or(METERS_OF_RULES, |(_, meters)| *meters as usize)
    }

    pub fn has_rate(&self, rate: TokenRate) -> bool {
        self.holding(rate, Tokens::ZERO).is_some()
    }

    /// The share of a bucket of this rate that `owed` tokens are.
    pub fn share(&self, rate: TokenRate, owed: Tokens) -> f64 {
        match self.holding(rate, owed) {
            Some(size) => owed / size,
            None if self.has_rate(rate) => 1.0,
            // The config has changed since. The size is lost, but a larger debt is likelier to matter.
            None => owed.0 / (owed.0 + 2.0) / 2.0,
        }
    }
}
