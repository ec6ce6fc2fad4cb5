//! Limits: quotas that apply on top of the client's.

use super::{Config, KeySource, Map, Match, Override, Plan, Rate, Terms, rendered};
use serde::de::{self, Deserialize, Deserializer, Visitor};
use std::fmt;

section! {
    /// A quota that applies on top of the client's or its rule's, in buckets of its own.
    Limit {
        /// Required. Appears in metrics, rejections and rate-limit headers.
        pub name: String,
        /// Every condition given must hold. Default: every request.
        #[serde(rename = "match")]
        pub matches: Match,
        /// Whose buckets are charged. `"everyone"` is one bucket for all. Default: `client.key`.
        pub key: LimitKey,
        /// Each key's sustained rate.
        pub rate: Option<Rate>,
        /// Requests allowed at once; 0 blocks. Default: the count in `rate`.
        #[serde(deserialize_with = "rendered::scalar")]
        pub burst: Option<u64>,
        /// Caps such as `"1000/h"`: at most that count in each period, aligned to UTC.
        pub windows: Option<Vec<Rate>>,
        /// A cap on each key's requests in flight.
        #[serde(deserialize_with = "rendered::scalar")]
        pub max_in_flight: Option<u16>,
        /// Other terms by plan name, without `weight` or `priority`.
        pub plans: Map<Plan>,
        /// Tokens that one request takes from this limit. Default: its rule's `cost`, or 1.
        #[serde(deserialize_with = "rendered::scalar")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<u32>"))]
        pub cost: Option<Cost>,
        /// Count what this limit would refuse, and do not enforce it.
        #[serde(deserialize_with = "rendered::scalar")]
        pub shadow: bool,
    }
}

/// The tokens that a request takes from a limit.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Cost(pub u32);

impl rendered::Scalar for Cost {
    const EXPECTED: &str =
        "a whole number; a cost that is known only after the response is not supported";

    fn from_number(number: f64) -> Option<Self> {
        u32::from_number(number).map(Self)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum LimitKey {
    #[default]
    Client,
    Everyone,
    Sources(Vec<KeySource>),
}

impl<'de> Deserialize<'de> for LimitKey {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct WordOrList;
        impl<'de> Visitor<'de> for WordOrList {
            type Value = LimitKey;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#""everyone" or a list of at least one key source"#)
            }
            fn visit_unit<E: de::Error>(self) -> Result<LimitKey, E> {
                Ok(LimitKey::Client)
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<LimitKey, E> {
                let everyone = (text.trim() == "everyone").then_some(LimitKey::Everyone);
                everyone.ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }
            fn visit_seq<A: de::SeqAccess<'de>>(self, mut seq: A) -> Result<LimitKey, A::Error> {
                let sources = std::iter::from_fn(|| seq.next_element().transpose());
                match sources.collect::<Result<Vec<_>, _>>()? {
                    sources if sources.is_empty() => Err(de::Error::invalid_length(0, &self)),
                    sources => Ok(LimitKey::Sources(sources)),
                }
            }
        }
        input.deserialize_any(WordOrList)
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
    pub fn terms(&self) -> Terms<'_> {
        Terms {
            rate: self.rate,
            burst: self.burst,
            windows: self.windows.as_deref(),
            max_in_flight: self.max_in_flight,
            ..Terms::default()
        }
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
        let own = [Terms::default()].into_iter().chain(plans).chain(overrides.map(Override::terms));
        own.map(|terms| terms.over(self.terms()))
    }
}

impl Override {
    /// Whether it changes the terms of this limit or, with `None`, the client's own.
    pub fn is_for(&self, limit: Option<&Limit>) -> bool {
        self.limit.as_ref() == limit.map(|limit| &limit.name)
    }
}
