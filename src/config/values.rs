//! Values with a syntax of their own: rates, durations, lists and maps.

use super::read::{Field, Items, Members, Scalar, Unfit};
use crate::units::{Seconds, TokenRate, Tokens, seconds, tokens};

/// A count of requests per period.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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

impl Field for Rate {
    fn expected(&mut self) -> &'static str {
        r#"requests per second, above 0 and up to 1e9, or text like "100/min""#
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        let rate = match value {
            Scalar::Number(count) => Self::checked(count, seconds(1.0)),
            Scalar::Text(text) => Self::from_text(text),
            Scalar::Null | Scalar::Flag(_) => return Err(Unfit::Type),
        };
        rate.map(|rate| *self = rate).ok_or(Unfit::Value)
    }
}

/// A length of time from a millisecond to a day.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Duration(pub std::time::Duration);

impl Duration {
    pub fn seconds(self) -> Seconds {
        seconds(self.0.as_secs_f64())
    }
}

impl Field for Duration {
    fn expected(&mut self) -> &'static str {
        r#"a duration from "1ms" to "1day", such as "300ms" or "10s""#
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        let Scalar::Text(text) = value else {
            return Err(Unfit::Type);
        };
        self.0 = humantime::parse_duration(text).or(Err(Unfit::Value))?;
        (0.001..=86_400.0).contains(&self.seconds().0).then_some(()).ok_or(Unfit::Value)
    }
}

/// One string, or a list of them, without the spaces around each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl Field for List<String> {
    fn expected(&mut self) -> &'static str {
        "a string or a list of at least one string"
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        self.add().set(value).map(|()| _ = self.close())
    }

    fn list(&mut self) -> Option<&mut dyn Items> {
        Some(self)
    }
}

impl Items for List<String> {
    fn add(&mut self) -> &mut dyn Field {
        self.0.add()
    }

    fn close(&mut self) -> bool {
        self.0.iter_mut().for_each(|item| *item = item.trim().into());
        // An empty condition would match every request.
        !self.0.is_empty()
    }
}

/// A JSON object in its written order. Repeated names are kept, for validation to refuse.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Map<T>(pub Vec<(String, T)>);

impl<T: Field + Default> Field for Map<T> {
    fn expected(&mut self) -> &'static str {
        "an object"
    }

    fn object(&mut self) -> Option<&mut dyn Members> {
        Some(self)
    }
}

impl<T: Field + Default> Members for Map<T> {
    fn names(&self) -> &'static [&'static str] {
        &[]
    }

    fn member(&mut self, name: &str) -> Option<&mut dyn Field> {
        Some(&mut self.0.push_mut((name.into(), T::default())).1)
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
