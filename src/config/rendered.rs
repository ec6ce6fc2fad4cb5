//! Values as templates render them. Helm writes a million as `1e+06`, protobuf makes every number a
//! float, `quote` makes it a string, and a loop over nothing leaves `null`.

use super::read::{Field, Items, Scalar, Unfit};

/// Every whole number up to this is exact as a float.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;

/// A number, in quotes or not.
fn number(value: Scalar) -> Result<f64, Unfit> {
    match value {
        Scalar::Number(number) => Ok(number),
        Scalar::Text(text) => serde_json::from_str(text).or(Err(Unfit::Value)),
        Scalar::Null | Scalar::Flag(_) => Err(Unfit::Type),
    }
}

macro_rules! whole_numbers {
    ($($type:ty: $expected:literal),*) => {$(
        impl Field for $type {
            fn expected(&mut self) -> &'static str {
                $expected
            }

            fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
                let number = number(value)?;
                *self = number as Self;
                (*self as f64 == number && number <= LARGEST_EXACT).then_some(()).ok_or(Unfit::Value)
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

impl Field for f64 {
    fn expected(&mut self) -> &'static str {
        "a number"
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        number(value).map(|number| *self = number)
    }
}

impl Field for bool {
    fn expected(&mut self) -> &'static str {
        "true or false"
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        *self = match value {
            Scalar::Flag(flag) => flag,
            Scalar::Text(text) => text.trim().parse().or(Err(Unfit::Value))?,
            Scalar::Null | Scalar::Number(_) => return Err(Unfit::Type),
        };
        Ok(())
    }
}

impl<T: Field + Default> Field for Vec<T> {
    fn expected(&mut self) -> &'static str {
        "a sequence"
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        matches!(value, Scalar::Null).then_some(()).ok_or(Unfit::Type)
    }

    fn list(&mut self) -> Option<&mut dyn Items> {
        Some(self)
    }
}
