//! What the controller tells the workers. Only it writes this record, so no flood can starve it.

use crate::config::Config;
use crate::measure::endpoints::EndpointId;
use crate::measure::flights::{MAX_BOUNDS, Profile};
use crate::store::{Key, Kind, Record, Store};
use crate::units::{RequestRate, Requests, Seconds, TokenRate, Tokens, seconds, tokens};
use bytemuck::{Pod, Zeroable};

const LIMITS: Kind = Kind::new("limits");

/// With a `queue` the burst is this much of the rate: just enough that a late tick loses no tokens.
const SMOOTH_BURST: Seconds = seconds(0.01);

/// A limit on the requests in flight to a set of endpoints. Those over it wait in the proxy.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Bound {
    /// Zero if the bound is not in use. A fraction is kept to on average.
    pub limit: Requests,
    /// How long a request holds its place, on average.
    pub turn: Seconds,
    /// A request that has waited longer is late already, so those that need not be go first.
    pub in_time: Seconds,
    pub max_wait: Seconds,
    pub max_waiting: u32,
    /// Zero until overload has been shown: a request that cannot wait any longer is then let through.
    pub refuses: u32,
}

impl Bound {
    pub fn is_in_use(&self) -> bool {
        self.limit > Requests::ZERO
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Limits {
    /// The ceiling. Both may be infinite.
    pub rate: TokenRate,
    pub burst: Tokens,
    /// The requests from new ids that are ordinary here.
    pub newcomers: RequestRate,
    /// Limits that no controller renews lapse, so that stale ones cannot stay in force.
    pub valid_until: Seconds,
    pub bounds: [Bound; MAX_BOUNDS],
    /// For an endpoint with no profile of its own.
    pub unknown: Profile,
}

impl Limits {
    /// A ceiling, and no bound.
    pub fn at_rate(config: &Config, rate: TokenRate) -> Self {
        let ceiling = config.bounds();
        let smooth = config.queue.is_some() && ceiling.burst.is_none();
        let burst = match smooth || !rate.is_finite() {
            true => tokens(1.0) + rate * SMOOTH_BURST,
            false => ceiling.burst_at(rate),
        };
        Self { rate, burst, ..Self::zeroed() }
    }

    pub fn initial(config: &Config) -> Self {
        Self::at_rate(config, config.bounds().start())
    }

    /// The sum of the bounds; infinite if there is none.
    pub fn in_flight(&self) -> Requests {
        if self.has_bounds() {
            self.bounds.iter().map(|bound| bound.limit).sum()
        } else {
            Requests::INFINITY
        }
    }

    pub fn has_bounds(&self) -> bool {
        self.bounds.iter().any(Bound::is_in_use)
    }
}

/// The limits, with a profile for each endpoint that the controller knows.
#[derive(Clone, PartialEq)]
pub struct Published {
    pub limits: Limits,
    pub profiles: Vec<Profile>,
}

impl From<Limits> for Published {
    fn from(limits: Limits) -> Self {
        Self { limits, profiles: Vec::new() }
    }
}

impl Published {
    pub fn key(store: &Store, cluster: &str) -> Key {
        store.key(&LIMITS, cluster.as_bytes())
    }

    /// `None` if they have lapsed.
    pub fn read(store: &Store, key: &Key, now: Seconds) -> Option<Self> {
        let record: Record<Limits, Profile> = store.read(key);
        (now <= record.head.valid_until)
            .then_some(Self { limits: record.head, profiles: record.first })
    }

    pub fn write(&self, store: &Store, key: &Key) {
        store.update(key, |record: &mut Record<Limits, Profile>| {
            record.head = self.limits;
            record.first.clone_from(&self.profiles);
        });
    }

    pub fn profile(&self, endpoint: EndpointId) -> Profile {
        let known = self.profiles.iter().find(|profile| profile.endpoint == endpoint);
        known.copied().unwrap_or(Profile { endpoint, ..self.limits.unknown })
    }
}
