//! Values as templates render them. Helm writes a million as `1e+06`, protobuf makes every number a
//! float, `quote` makes it a string, and a loop over nothing leaves `null`.

use serde::de::{self, Deserialize, Deserializer, Unexpected, Visitor};
use std::fmt;
use std::marker::PhantomData;

/// Every whole number up to this is exact as a float.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;

pub trait Scalar: Sized {
    const EXPECTED: &str;

    fn from_number(_: f64) -> Option<Self> {
        None
    }

    fn from_flag(_: bool) -> Option<Self> {
        None
    }

    fn from_null() -> Option<Self> {
        None
    }
}

macro_rules! whole_numbers {
    ($($type:ty: $expected:literal),*) => {$(
        impl Scalar for $type {
            const EXPECTED: &str = $expected;

            fn from_number(number: f64) -> Option<Self> {
                (number as Self as f64 == number && number <= LARGEST_EXACT).then_some(number as Self)
            }
        }
    )*};
}

whole_numbers!(
    u8: "a whole number from 0 to 255",
    u16: "a whole number from 0 to 65535",
    u32: "a whole number from 0 to 4294967295",
    u64: "a whole number from 0 to 1e12"
);

impl Scalar for f64 {
    const EXPECTED: &str = "a number";

    fn from_number(number: f64) -> Option<Self> {
        Some(number)
    }
}

impl Scalar for bool {
    const EXPECTED: &str = "true or false";

    fn from_flag(flag: bool) -> Option<Self> {
        Some(flag)
    }
}

impl<T: Scalar> Scalar for Option<T> {
    const EXPECTED: &str = T::EXPECTED;

    fn from_number(number: f64) -> Option<Self> {
        T::from_number(number).map(Some)
    }

    fn from_flag(flag: bool) -> Option<Self> {
        T::from_flag(flag).map(Some)
    }

    fn from_null() -> Option<Self> {
        Some(None)
    }
}

struct AnyForm<T>(PhantomData<T>);

impl<T: Scalar> Visitor<'_> for AnyForm<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        T::from_number(number).ok_or_else(|| E::invalid_value(Unexpected::Other("number"), &self))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_f64(number as f64)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_f64(number as f64)
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<T, E> {
        T::from_flag(flag).ok_or_else(|| E::invalid_type(Unexpected::Bool(flag), &self))
    }

    fn visit_unit<E: de::Error>(self) -> Result<T, E> {
        T::from_null().ok_or_else(|| E::invalid_type(Unexpected::Unit, &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        let number = serde_json::from_str(text).ok().and_then(T::from_number);
        let value = number.or_else(|| T::from_flag(text.trim().parse().ok()?));
        value.ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }
}

/// Reads a number or a boolean, in quotes or not.
pub fn scalar<'de, D: Deserializer<'de>, T: Scalar>(input: D) -> Result<T, D::Error> {
    input.deserialize_any(AnyForm(PhantomData))
}

/// Reads a list, where `null` is an empty one.
pub fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}
