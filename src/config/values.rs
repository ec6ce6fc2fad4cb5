//! Values with a syntax of their own: rates, durations, lists and maps.

use crate::units::{Seconds, TokenRate, Tokens, seconds, tokens};
use serde::de::{self, Deserialize, Deserializer, Visitor};
use std::fmt;
use std::marker::PhantomData;

/// A count of requests per period.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub count: f64,
    pub period: Seconds,
}

impl Rate {
    pub fn per_second(self) -> TokenRate {
        tokens(self.count).per(self.period)
    }

    pub fn default_burst(self) -> Tokens {
        tokens(self.count.ceil())
    }

    fn checked(count: f64, period: Seconds) -> Option<Self> {
        let rate = Self { count, period };
        ((1e-9..=1e9).contains(&rate.per_second().0) && count <= 1e12).then_some(rate)
    }

    fn from_text(text: &str) -> Option<Self> {
        let (count, period) = text.split_once('/').unwrap_or((text, "s"));
        let period = period.trim();
        let implied = if period.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
        let period = humantime::parse_duration(&format!("{implied}{period}")).ok()?;
        Self::checked(serde_json::from_str(count).ok()?, seconds(period.as_secs_f64()))
    }
}

impl<'de> Deserialize<'de> for Rate {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct NumberOrText;
        impl Visitor<'_> for NumberOrText {
            type Value = Rate;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"requests per second, above 0 and up to 1e9, or text like "100/min""#)
            }
            fn visit_f64<E: de::Error>(self, count: f64) -> Result<Rate, E> {
                Rate::checked(count, seconds(1.0))
                    .ok_or_else(|| E::invalid_value(de::Unexpected::Float(count), &self))
            }
            fn visit_u64<E: de::Error>(self, count: u64) -> Result<Rate, E> {
                self.visit_f64(count as f64)
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Rate, E> {
                Rate::from_text(text)
                    .ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }
        }
        input.deserialize_any(NumberOrText)
    }
}

/// A length of time from a millisecond to a day.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Duration(pub std::time::Duration);

impl Duration {
    pub fn seconds(self) -> Seconds {
        seconds(self.0.as_secs_f64())
    }
}

impl<'de> Deserialize<'de> for Duration {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Text;
        impl Visitor<'_> for Text {
            type Value = Duration;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"a duration from "1ms" to "1day", such as "300ms" or "10s""#)
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Duration, E> {
                let parsed = humantime::parse_duration(text).ok().map(Duration);
                parsed
                    .filter(|duration| (0.001..=86_400.0).contains(&duration.seconds().0))
                    .ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }
        }
        input.deserialize_str(Text)
    }
}

/// One string, or a list of them, without the spaces around each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl<'de> Deserialize<'de> for List<String> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct OneOrMany;
        impl<'de> Visitor<'de> for OneOrMany {
            type Value = List<String>;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a list of at least one string")
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(List(vec![text.trim().into()]))
            }
            fn visit_seq<A: de::SeqAccess<'de>>(self, seq: A) -> Result<Self::Value, A::Error> {
                let items = Vec::<String>::deserialize(de::value::SeqAccessDeserializer::new(seq))?;
                // An empty condition would match every request.
                if items.is_empty() {
                    return Err(de::Error::invalid_length(0, &self));
                }
                Ok(List(items.iter().map(|item| item.trim().into()).collect()))
            }
        }
        input.deserialize_any(OneOrMany)
    }
}

/// A JSON object in its written order. Repeated names are kept, for validation to refuse.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Map<T>(pub Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Map<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Entries<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
            type Value = Map<T>;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an object")
            }
            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Map<T>, A::Error> {
                let entries = std::iter::from_fn(|| map.next_entry().transpose());
                entries.collect::<Result<_, _>>().map(Map)
            }
        }
        input.deserialize_map(Entries(PhantomData))
    }
}

#[cfg(feature = "schema")]
mod schema {
    use super::{Duration, List, Map, Rate};
    use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
    use std::borrow::Cow;

    impl JsonSchema for Rate {
        fn schema_name() -> Cow<'static, str> {
            "Rate".into()
        }
        fn json_schema(_: &mut SchemaGenerator) -> Schema {
            json_schema!({"type": ["number", "string"], "exclusiveMinimum": 0, "examples": [50, "100/min"]})
        }
    }

    impl JsonSchema for Duration {
        fn schema_name() -> Cow<'static, str> {
            "Duration".into()
        }
        fn json_schema(_: &mut SchemaGenerator) -> Schema {
            json_schema!({"type": "string", "examples": ["300ms", "10s"]})
        }
    }

    impl JsonSchema for List<String> {
        fn schema_name() -> Cow<'static, str> {
            "Strings".into()
        }
        fn json_schema(_: &mut SchemaGenerator) -> Schema {
            json_schema!({"type": ["string", "array"], "items": {"type": "string"}, "minItems": 1})
        }
    }

    impl<T: JsonSchema> JsonSchema for Map<T> {
        fn schema_name() -> Cow<'static, str> {
            format!("MapOf{}", T::schema_name()).into()
        }
        fn json_schema(generator: &mut SchemaGenerator) -> Schema {
            json_schema!({"type": "object", "additionalProperties": generator.subschema_for::<T>()})
        }
    }
}
