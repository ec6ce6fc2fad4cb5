//! Reads JSON into the config through one visitor. Serde's derive would make a parser for each
//! section, and those would take a tenth of the module.

use serde::de::{self, DeserializeSeed, Deserializer, Unexpected, Visitor};
use std::fmt;

#[derive(Clone, Copy)]
pub enum Scalar<'a> {
    Null,
    Flag(bool),
    Number(f64),
    Text(&'a str),
}

/// Why a field does not take a scalar.
pub enum Unfit {
    Type,
    Value,
    /// It takes only these words.
    Word(&'static [&'static str]),
}

/// A place in the config that is filled from JSON. Each method is one shape that it may take.
pub trait Field {
    fn expected(&mut self) -> &'static str;

    fn set(&mut self, _: Scalar) -> Result<(), Unfit> {
        Err(Unfit::Type)
    }

    fn list(&mut self) -> Option<&mut dyn Items> {
        None
    }

    fn object(&mut self) -> Option<&mut dyn Members> {
        None
    }
}

pub trait Items {
    fn add(&mut self) -> &mut dyn Field;

    /// Called after the last item. False if there are too few.
    fn close(&mut self) -> bool {
        true
    }
}

pub trait Members {
    /// Empty if any name is allowed, and may be repeated.
    fn names(&self) -> &'static [&'static str];

    fn member(&mut self, name: &str) -> Option<&mut dyn Field>;
}

pub fn read<'de, D: Deserializer<'de>, T: Field + Default>(input: D) -> Result<T, D::Error> {
    let mut value = T::default();
    Into(&mut value).deserialize(input).map(|()| value)
}

struct Into<'a>(&'a mut dyn Field);

impl Into<'_> {
    /// `kind` stands for the value in an error, since the value may be a misplaced key.
    fn scalar<E: de::Error>(self, value: Scalar, kind: &str) -> Result<(), E> {
        self.0.set(value).map_err(|unfit| match (unfit, value) {
            (Unfit::Word(words), Scalar::Text(text)) => E::unknown_variant(text, words),
            (Unfit::Value, _) => E::invalid_value(Unexpected::Other(kind), &self.0.expected()),
            _ => E::invalid_type(Unexpected::Other(kind), &self.0.expected()),
        })
    }
}

impl<'de> DeserializeSeed<'de> for Into<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Into<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.scalar(Scalar::Null, "null")
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<(), E> {
        self.scalar(Scalar::Flag(flag), "boolean")
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<(), E> {
        self.scalar(Scalar::Number(number as f64), "integer")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<(), E> {
        self.scalar(Scalar::Number(number as f64), "integer")
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<(), E> {
        self.scalar(Scalar::Number(number), "floating point")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.scalar(Scalar::Text(text), "string")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut seq: A) -> Result<(), A::Error> {
        let Some(items) = self.0.list() else {
            return Err(de::Error::invalid_type(Unexpected::Seq, &self.0.expected()));
        };
        while seq.next_element_seed(Item(items))?.is_some() {}
        if items.close() { Ok(()) } else { Err(de::Error::invalid_length(0, &self.0.expected())) }
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Some(members) = self.0.object() else {
            return Err(de::Error::invalid_type(Unexpected::Map, &self.0.expected()));
        };
        let mut seen = Vec::new();
        while let Some(field) = map.next_key_seed(Name { members, seen: &mut seen })? {
            map.next_value_seed(Into(field))?;
        }
        Ok(())
    }
}

struct Item<'a>(&'a mut dyn Items);

impl<'de> DeserializeSeed<'de> for Item<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        Into(self.0.add()).deserialize(input)
    }
}

/// Finds the member that a key names.
struct Name<'a> {
    members: &'a mut dyn Members,
    seen: &'a mut Vec<&'static str>,
}

impl<'de, 'a> DeserializeSeed<'de> for Name<'a> {
    type Value = &'a mut dyn Field;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Self::Value, D::Error> {
        input.deserialize_str(self)
    }
}

impl<'a> Visitor<'_> for Name<'a> {
    type Value = &'a mut dyn Field;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Self::Value, E> {
        let names = self.members.names();
        if let Some(known) = names.iter().find(|known| **known == name) {
            if self.seen.contains(known) {
                return Err(E::duplicate_field(known));
            }
            self.seen.push(known);
        }
        self.members.member(name).ok_or_else(|| E::unknown_field(name, names))
    }
}

impl<T: Field + Default> Field for Option<T> {
    fn expected(&mut self) -> &'static str {
        self.get_or_insert_default().expected()
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        if let Scalar::Null = value { Ok(()) } else { self.get_or_insert_default().set(value) }
    }

    fn list(&mut self) -> Option<&mut dyn Items> {
        self.get_or_insert_default().list()
    }

    fn object(&mut self) -> Option<&mut dyn Members> {
        self.get_or_insert_default().object()
    }
}

impl<T: Field + Default> Items for Vec<T> {
    fn add(&mut self) -> &mut dyn Field {
        self.push_mut(T::default())
    }
}

impl Field for String {
    fn expected(&mut self) -> &'static str {
        "a string"
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        let Scalar::Text(text) = value else {
            return Err(Unfit::Type);
        };
        *self = text.into();
        Ok(())
    }
}
