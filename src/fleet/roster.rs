//! Who is in the fleet, how much each wants of each ceiling, and the operator's cap.

use super::portion::{self, Ceiling};
use super::view::View;
use super::wire::{Pipeline, Problem};
use super::{IDLE_PERIOD, MAX_SHARED_CEILINGS};
use crate::config::{Config, Fleet};
use crate::store::take;
use crate::units::{Seconds, TokenRate, seconds};
use bytemuck::bytes_of;

/// When Redis comes back empty the others are missing from it too, for up to this long.
const SETTLE: Seconds = seconds(1.0);
/// A cap of zero would leave no wait to tell a client.
const LEAST_CAP: f64 = 0.01;

/// A ceiling that the last call asked about.
struct Group {
    gate: u64,
    demand: f64,
    share: Option<f64>,
}

pub struct Roster {
    prefix: String,
    groups: Vec<Group>,
    /// Whether `groups` has shares that the ceilings have not had.
    answered: bool,
    settled: Seconds,
    pub bad_cap: bool,
    pub other_secrets: bool,
}

impl Roster {
    pub fn new(prefix: String) -> Self {
        Self {
            prefix,
            groups: Vec::new(),
            answered: false,
            settled: Seconds::ZERO,
            bad_cap: false,
            other_secrets: false,
        }
    }

    /// Whether a ceiling is being divided, which needs frequent syncs.
    pub fn is_dividing(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn send(
        &mut self,
        pipeline: &mut Pipeline,
        config: &Config,
        view: &View,
        secret_mark: u32,
        ceilings: &mut [impl Ceiling],
        now: Seconds,
    ) {
        let prefix = &self.prefix;
        let lapse = IDLE_PERIOD
            + seconds(0.3)
            + config.fleet.as_ref().map_or(Seconds::ZERO, |fleet| fleet.timeout());
        let mut keys = vec![format!("{prefix}cap"), format!("{prefix}replicas")];
        let mut argument =
            [bytes_of(&view.replica), bytes_of(&[lapse.0, secret_mark.into(), 0.0, 0.0])].concat();
        self.groups.clear();
        let divided = portion::is_shared(config) || view.cap(now).is_some();
        for ceiling in ceilings
            .iter_mut()
            .filter(|ceiling| divided && ceiling.is_watched(now))
            .take(MAX_SHARED_CEILINGS)
        {
            let (gate, portion) = (ceiling.id(), *ceiling.portion());
            self.groups.push(Group { gate, demand: portion.demand.0, share: None });
            keys.push(format!("{prefix}ceiling:{gate:016x}"));
            argument.extend_from_slice(bytes_of(&[portion.demand, portion.rate]));
        }
        pipeline.eval(include_str!("roster.lua"), &keys, &argument);
    }

    pub fn receive(
        &mut self,
        mut reply: &[u8],
        view: &mut View,
        now: Seconds,
    ) -> Result<(), Problem> {
        let [cap, milliseconds, other_secrets, joined, members, _, _]: [f64; 7] =
            take(&mut reply).ok_or(Problem::UNEXPECTED)?;
        if joined > 0.0 || view.failing != 0 {
            self.settled = now + SETTLE;
        }
        let least = if now < self.settled { view.replicas } else { 1 };
        view.replicas = (members as u32).max(least);
        self.other_secrets = other_secrets > 0.0;
        self.bad_cap = cap < 0.0 || cap.is_nan();
        view.cap = TokenRate::new(cap.max(LEAST_CAP));
        view.cap_until = match milliseconds {
            _ if self.bad_cap || cap.is_infinite() => Seconds::ZERO,
            0.0.. => now + seconds(milliseconds / 1e3),
            _ => Seconds::INFINITY,
        };
        for group in &mut self.groups {
            let sums: Option<[f64; 4]> = take(&mut reply);
            let share = sums.map(|[_, members, demand, rate]| {
                portion::share(group.demand, members, demand, rate)
            });
            group.share = share.filter(|share| share.is_finite());
        }
        self.answered = true;
        Ok(())
    }

    /// Gives each ceiling its share and the cap. With no new answer the shares stand.
    pub fn divide(
        &mut self,
        fleet: &Fleet,
        view: &View,
        ceilings: &mut [impl Ceiling],
        now: Seconds,
    ) {
        let answered = std::mem::take(&mut self.answered);
        let (even, cap) = (1.0 / f64::from(view.replicas(fleet)), view.cap(now));
        for ceiling in ceilings {
            let old = ceiling.portion().share.unwrap_or(even);
            let group = || self.groups.iter().find(|group| group.gate == ceiling.id());
            let share =
                match answered.then(|| group().and_then(|group| group.share).unwrap_or(even)) {
                    Some(share) if now < self.settled => share.min(old),
                    share => share.unwrap_or(old),
                };
            if ceiling.portion().cap != cap || share != old {
                ceiling.wake();
            }
            (ceiling.portion().share, ceiling.portion().cap) = (Some(share), cap);
        }
    }
}
