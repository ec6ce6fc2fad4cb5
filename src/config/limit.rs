//! Limits: quotas that apply on top of the client's.

use super::client::section_with_quota;
use super::read::{Field, Items, Scalar, Unfit};
use super::{Config, Cost, KeySource, Map, Match, Metering, Overridden, Override, Plan, Terms};

section_with_quota! {
    /// A quota that applies on top of the client's or its rule's, in buckets of its own.
    Limit {
        /// Required. Appears in metrics, rejections and rate-limit headers.
        pub name: String,
        /// Every condition given must hold. Default: every request.
        pub matches as "match": Match,
        /// Whose buckets are charged. `"everyone"` is one bucket for all. Default: `client.key`.
        pub key: LimitKey,
        /// Other terms by plan name, without `weight` or `priority`.
        pub plans: Map<Plan>,
        /// Tokens that one request takes from this limit, or how its response tells. Default: its rule's `cost`, or 1.
        pub cost: Option<Cost>,
        /// Count what this limit would refuse, and do not enforce it.
        pub shadow: bool,
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum LimitKey {
    #[default]
    Client,
    Everyone,
    Sources(Vec<KeySource>),
}

impl Field for LimitKey {
    fn expected(&mut self) -> &'static str {
        r#""everyone" or a list of at least one key source"#
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        *self = match value {
            Scalar::Null => Self::Client,
            Scalar::Text(text) if text.trim() == "everyone" => Self::Everyone,
            Scalar::Text(_) => return Err(Unfit::Value),
            Scalar::Flag(_) | Scalar::Number(_) => return Err(Unfit::Type),
        };
        Ok(())
    }

    fn list(&mut self) -> Option<&mut dyn Items> {
        Some(self)
    }
}

impl Items for LimitKey {
    fn add(&mut self) -> &mut dyn Field {
        match self {
            Self::Sources(sources) => sources.add(),
            _ => {
                *self = Self::Sources(Vec::new());
                self.add()
            }
        }
    }

    fn close(&mut self) -> bool {
        matches!(self, Self::Sources(_))
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for LimitKey {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "LimitKey".into()
    }
    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let sources = generator.subschema_for::<Vec<KeySource>>();
        schemars::json_schema!({"anyOf": [sources, {"const": "everyone"}]})
    }
}

impl Limit {
    /// Set if what a request costs is known only from its response.
    pub fn metering(&self) -> Option<&Metering> {
        self.cost.as_ref().and_then(Cost::metering)
    }

    pub fn fixed_cost(&self) -> Option<u32> {
        self.cost.as_ref().and_then(Cost::fixed)
    }

    /// Empty if everyone shares one bucket.
    pub fn sources<'a>(&'a self, config: &'a Config) -> &'a [KeySource] {
        match &self.key {
            LimitKey::Client => &config.client.key,
            LimitKey::Everyone => &[],
            LimitKey::Sources(sources) => sources,
        }
    }

    /// Its own terms, then those of each plan and of each override, as for a client with no plan.
    pub fn all_terms<'a>(&'a self, config: &'a Config) -> impl Iterator<Item = Terms<'a>> {
        let plans = self.plans.0.iter().map(|(_, plan)| plan.terms());
        let overrides = config.overrides.iter().filter(|entry| entry.is_for(Some(self)));
        let own =
            [Terms::default()].into_iter().chain(plans).chain(overrides.map(Overridden::terms));
        own.map(|terms| terms.over(self.terms()))
    }
}

impl Override {
    /// Whether it changes the terms of this limit or, with `None`, the client's own.
    pub fn is_for(&self, limit: Option<&Limit>) -> bool {
        self.limit.as_ref() == limit.map(|limit| &limit.name)
    }
}
