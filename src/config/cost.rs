//! What a request takes from a limit.

use super::read::{Field, Members, Scalar, Unfit};

/// How deep a JSON pointer may reach, and the longest name in it.
pub const MAX_POINTER_DEPTH: usize = 16;
pub const MAX_POINTER_NAME: usize = 100;

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(untagged))]
pub enum Cost {
    Fixed(u32),
    Metered(Metering),
}

section! {
    /// A cost that the response tells. A request reserves an estimate, which is then settled.
    Metering {
        /// Where the cost is. Default: the rule's `cost`, or 1.
        pub from: Option<CostSource>,
        /// What a request reserves until its client's usual cost is learned. Default: with `from`, 1% of the smallest bucket.
        pub estimate: Option<u32>,
        /// Only responses with one of these statuses are charged.
        pub only_status: Option<Vec<u16>>,
        /// The most that one response is charged.
        pub max: Option<u64>,
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum CostSource {
    #[default]
    LlmUsage,
    ResponseBytes,
    Place(CostPlace),
}

section! {
    /// Where a response states its cost.
    CostPlace {
        /// A response header, or else a trailer.
        pub header: Option<String>,
        /// A number in a JSON body, such as `/extensions/cost/actual`. In a stream, the last one.
        pub json_pointer: Option<String>,
    }
}

impl Cost {
    pub fn fixed(&self) -> Option<u32> {
        if let Self::Fixed(cost) = self { Some(*cost) } else { None }
    }

    pub fn metering(&self) -> Option<&Metering> {
        if let Self::Metered(metering) = self { Some(metering) } else { None }
    }
}

/// The names in a JSON pointer. `None` if it is not one, or is too large.
pub fn pointer(text: &str) -> Option<Vec<String>> {
    let name = |name: &str| {
        let escapes = name.split('~').skip(1).all(|rest| rest.starts_with(['0', '1']));
        let plain = name.replace("~1", "/").replace("~0", "~");
        (escapes && plain.len() <= MAX_POINTER_NAME).then_some(plain)
    };
    let names: Vec<_> =
        text.trim().strip_prefix('/')?.split('/').map(name).collect::<Option<_>>()?;
    (names.len() <= MAX_POINTER_DEPTH).then_some(names)
}

impl Default for Cost {
    fn default() -> Self {
        Self::Fixed(1)
    }
}

impl Field for Cost {
    fn expected(&mut self) -> &'static str {
        r#"a whole number, or an object such as {"from": "llm_usage"}"#
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        let mut cost = 0;
        u32::set(&mut cost, value).map(|()| *self = Self::Fixed(cost))
    }

    fn object(&mut self) -> Option<&mut dyn Members> {
        *self = Self::Metered(Metering::default());
        if let Self::Metered(metering) = self { Some(metering) } else { None }
    }
}

impl Field for CostSource {
    fn expected(&mut self) -> &'static str {
        "`llm_usage`, `response_bytes`, or an object with `header` or `json_pointer`"
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        *self = match value {
            Scalar::Text("llm_usage") => Self::LlmUsage,
            Scalar::Text("response_bytes") => Self::ResponseBytes,
            _ => return Err(Unfit::Word(&["llm_usage", "response_bytes"])),
        };
        Ok(())
    }

    fn object(&mut self) -> Option<&mut dyn Members> {
        *self = Self::Place(CostPlace::default());
        if let Self::Place(place) = self { Some(place) } else { None }
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for CostSource {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "CostSource".into()
    }
    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let place = generator.subschema_for::<CostPlace>();
        schemars::json_schema!({"anyOf": [place, {"enum": ["llm_usage", "response_bytes"]}]})
    }
}
