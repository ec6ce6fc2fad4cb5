//! Decisions, their reasons, and their counters.

use crate::host::MetricId;
use crate::store::Store;
use hashbrown::HashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Decision {
    Admitted,
    Rejected,
    /// Admitted only because of shadow mode.
    Shadowed,
    Exempt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Ok,
    Queued,
    Quota,
    ClientInFlight,
    Blocked,
    MissingKey,
    AmbiguousKey,
    AmbiguousRule,
    Ceiling,
    UpstreamInFlight,
    QueueFull,
    Contention,
}

impl Decision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Admitted => "admitted",
            Self::Rejected => "rejected",
            Self::Shadowed => "shadowed",
            Self::Exempt => "exempt",
        }
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Queued => "queued",
            Self::Quota => "quota",
            Self::ClientInFlight => "client_in_flight",
            Self::Blocked => "blocked",
            Self::MissingKey => "missing_key",
            Self::AmbiguousKey => "ambiguous_key",
            Self::AmbiguousRule => "ambiguous_rule",
            Self::Ceiling => "ceiling",
            Self::UpstreamInFlight => "upstream_in_flight",
            Self::QueueFull => "queue_full",
            Self::Contention => "contention",
        }
    }
}

/// The part of the config that a quota or a decision belongs to, by index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Owner {
    #[default]
    Default,
    Rule(usize),
    Limit(usize),
}

impl Owner {
    pub fn of_rule(index: Option<usize>) -> Self {
        index.map_or(Self::Default, Self::Rule)
    }

    pub fn is_limit(self) -> bool {
        matches!(self, Self::Limit(_))
    }
}

/// A decision as the access log shows it, such as `tidegate_rejected_quota`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ruling(pub Decision, pub Reason);

impl Ruling {
    pub const PLAIN: Self = Self(Decision::Admitted, Reason::Ok);

    pub fn text(self) -> String {
        ["tidegate", self.0.name(), self.1.name()].join("_")
    }
}

/// This many counts in one tick go to the host at once. Beyond that they wait for the tick.
const COUNTED_AT_ONCE: u32 = 32;

/// Each counter is defined when it first counts: most combinations never occur.
#[derive(Default)]
pub struct Counters {
    /// Each counter, and what has yet to be added to it.
    counters: HashMap<(Owner, Ruling), (MetricId, i64)>,
    this_tick: u32,
}

impl Counters {
    pub fn count(&mut self, store: &Store, owner: Owner, owner_name: &str, ruling: Ruling) {
        let (counter, pending) = self.counters.entry((owner, ruling)).or_insert_with(|| {
            let (decision, reason) = (ruling.0.name(), ruling.1.name());
            let name = format!("rule.{owner_name}.decision.{decision}.reason.{reason}.requests");
            (store.telemetry.counter(&name), 0)
        });
        self.this_tick = self.this_tick.saturating_add(1);
        if self.this_tick <= COUNTED_AT_ONCE {
            store.host.add(*counter, 1);
        } else {
            *pending += 1;
        }
    }

    pub fn flush(&mut self, store: &Store) {
        if std::mem::take(&mut self.this_tick) > COUNTED_AT_ONCE {
            for (counter, pending) in self.counters.values_mut().filter(|(_, pending)| *pending > 0)
            {
                store.host.add(*counter, std::mem::take(pending));
            }
        }
    }
}
