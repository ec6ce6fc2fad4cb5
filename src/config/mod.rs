//! The plugin JSON. Doc comments on its fields become the JSON Schema's descriptions.

/// The name of a field in the JSON.
macro_rules! json_name {
    ($field:ident) => {
        stringify!($field)
    };
    ($field:ident $name:literal) => {
        $name
    };
}

/// Declares one JSON object of the config.
macro_rules! section {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$about:meta])* pub $field:ident $(as $json:literal)?: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(default, deny_unknown_fields))]
        pub struct $name {$(
            $(#[$about])*
            $(#[cfg_attr(feature = "schema", schemars(rename = $json))])?
            pub $field: $type,
        )*}

        impl $crate::config::read::Field for $name {
            fn expected(&mut self) -> &'static str {
                "an object"
            }

            fn object(&mut self) -> Option<&mut dyn $crate::config::read::Members> {
                Some(self)
            }
        }

        impl $crate::config::read::Members for $name {
            fn names(&self) -> &'static [&'static str] {
                &[$(json_name!($field $($json)?)),*]
            }

            fn member(&mut self, name: &str) -> Option<&mut dyn $crate::config::read::Field> {
                match name {
                    $(json_name!($field $($json)?) => Some(&mut self.$field),)*
                    _ => None,
                }
            }
        }
    };
}

/// Declares a field that takes one of a few lower-case words.
macro_rules! choice {
    ($(#[$meta:meta])* $name:ident { $($(#[$($about:tt)*])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        pub enum $name {$(
            $(#[$($about)*])*
            #[cfg_attr(feature = "schema", schemars(rename = $word))]
            $variant,
        )*}

        impl $crate::config::read::Field for $name {
            fn expected(&mut self) -> &'static str {
                concat!("one of", $(" `", $word, "`,"),*).trim_end_matches(',')
            }

            fn set(
                &mut self,
                value: $crate::config::read::Scalar,
            ) -> Result<(), $crate::config::read::Unfit> {
                *self = match value {
                    $($crate::config::read::Scalar::Text($word) => Self::$variant,)*
                    _ => return Err($crate::config::read::Unfit::Word(&[$($word),*])),
                };
                Ok(())
            }
        }
    };
}

mod ceiling;
mod client;
mod cost;
mod error;
mod fleet;
mod limit;
mod overrides;
mod period;
mod read;
mod rendered;
mod response;
mod rule;
mod template;
#[cfg(test)]
mod tests;
mod validate;
mod values;

pub use ceiling::*;
pub use client::*;
pub use cost::*;
pub use error::ConfigError;
pub use fleet::*;
pub use limit::*;
pub use overrides::{Overridden, Overrides};
pub use period::Period;
pub use response::*;
pub use rule::*;
pub use template::{Segment, template};
pub use validate::{MAX_OVERRIDES, MAX_RULES, MAX_TABLE_CLIENTS, MAX_WINDOWS};
pub use values::*;

/// The largest config accepted, in bytes.
pub const MAX_CONFIG_BYTES: usize = 4 << 20;

section! {
    /// Tidegate's plugin configuration. Every field is optional.
    Config {
        /// What this copy of the module does. Default: `filter`.
        pub role: Role,
        /// Filters with one name share state. Default: Envoy's plugin name.
        pub name: Option<String>,
        /// Decide, count and record, but admit everything.
        pub shadow: bool,
        /// Exact paths, such as health checks, that are never rejected or sampled.
        pub exempt_paths: Vec<String>,
        /// Who a client is, and what each may use.
        pub client: Client,
        /// Terms chosen by a claim or header value.
        pub plans: Option<Plans>,
        /// Terms for single clients. They win over plans.
        #[cfg_attr(feature = "schema", schemars(with = "Vec<Override>"))]
        pub overrides: Overrides,
        /// Tried in order; the first that matches applies.
        pub rules: Vec<Rule>,
        /// Further quotas. Every one that matches applies.
        pub limits: Vec<Limit>,
        /// The rate allowed across all clients. Default: none until the upstream struggles.
        pub ceiling: Option<Ceiling>,
        /// How the ceiling moves.
        pub adapt: Adapt,
        /// Hold requests briefly and release them evenly at the ceiling's rate.
        pub queue: Option<Queue>,
        /// What clients are told.
        pub response: Response,
        /// The size of the client table.
        pub table: Table,
        /// Share quotas between proxies through Redis or Valkey.
        pub fleet: Option<Fleet>,
    }
}

choice! {
    Role {
        /// The HTTP filter that admits and rejects.
        #[default]
        Filter = "filter",
        /// The bootstrap service that moves every limiter's ceiling.
        Controller = "controller",
        /// An HTTP filter that answers every request with the status view.
        Status = "status",
    }
}

section! {
    Table {
        /// How many active clients have exact quotas. Default: 250000.
        pub clients: Option<u32>,
    }
}

impl Table {
    pub fn clients(&self) -> u32 {
        self.clients.unwrap_or(250_000)
    }
}

/// For the parts that are also read on their own.
macro_rules! deserialize {
    ($($type:ty),*) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                read::read(input)
            }
        }
    )*};
}

deserialize!(Config, KeySource, Rate);

impl Config {
    /// Reads and validates plugin JSON. No text at all is the default config.
    pub fn parse(text: &[u8]) -> Result<Self, ConfigError> {
        if text.len() > MAX_CONFIG_BYTES {
            let message = format!("the config is {} bytes; the limit is 4 MiB", text.len());
            return Err(ConfigError::new("", message));
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        if text.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        let mut json = serde_json::Deserializer::from_slice(text);
        let config: Self = serde_path_to_error::deserialize(&mut json)
            .map_err(|error| ConfigError::of_json(&error))?;
        json.end().map_err(|error| ConfigError::new("", error.to_string()))?;
        validate::config(&config)?;
        Ok(config)
    }

    /// The field, if any, that cannot work unless `TIDEGATE_SECRET` is set.
    pub fn needs_secret(&self) -> Option<String> {
        let by_digest = self.overrides.iter().position(|o| o.digest().is_some());
        let by_digest = by_digest.map(|index| format!("overrides[{index}].digest"));
        self.fleet.as_ref().map(|_| "fleet".into()).or(by_digest)
    }

    /// The `ceiling` section, or its defaults if there is none.
    pub fn bounds(&self) -> Ceiling {
        self.ceiling.clone().unwrap_or_default()
    }

    /// The terms of each kind of client. An override's are given as for a client with no plan.
    pub fn client_terms(&self) -> impl Iterator<Item = Terms<'_>> {
        let plans =
            self.plans.iter().flat_map(|plans| &plans.terms.0).map(|(_, plan)| plan.terms());
        let own = [Terms::default(), self.client.anonymous.terms()].into_iter().chain(plans);
        let overrides = self.overrides.iter().filter(|entry| entry.is_for(None));
        let own = own.chain(overrides.map(Overridden::terms));
        own.map(|terms| terms.over(self.client.terms()))
    }

    /// Every key source, those of `limits` included.
    pub fn key_sources(&self) -> impl Iterator<Item = &KeySource> {
        let of_limits = self.limits.iter().flat_map(|limit| limit.sources(self));
        self.client_sources().chain(of_limits)
    }

    /// The key sources of `client` and of the rules.
    pub fn client_sources(&self) -> impl Iterator<Item = &KeySource> {
        self.client.key.iter().chain(self.rules.iter().flat_map(|rule| &rule.key))
    }
}
