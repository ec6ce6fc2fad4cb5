//! The config in force, as the filters publish it for the leader and the status view.
//!
//! Any plugin with the same `vm_id` can read shared data, and under Istio that is every plugin.
//! So only the [`SECTIONS`] that the controller needs are published. The others can hold secrets:
//! the keys of overrides, header values in rules, plan names and paths.

use crate::config::Config;
use crate::request::digest::Secret;
use crate::store::{Kind, Store};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::collections::BTreeMap;

/// The first release stored the whole config here. The version stays 1, so that its controller
/// service finds the text, fails to parse it, and leaves the lease to the newer filters.
const CONFIG: Kind = Kind::new("config");

const SECTIONS: [&str; 6] = ["adapt", "ceiling", "fleet", "queue", "shadow", "table"];

#[derive(Deserialize, Serialize)]
struct Envelope<'a> {
    release: &'a str,
    /// Tells apart configs that differ only in what is left out.
    digest: &'a str,
    has_keys: bool,
    #[serde(borrow)]
    config: &'a RawValue,
}

#[derive(Default)]
pub struct PublicConfig {
    /// Sections other than [`SECTIONS`] may be missing.
    pub config: Config,
    /// Whether the limiter tells clients apart.
    pub has_keys: bool,
    /// Releases differ in what they store, so a controller leads only filters of its own.
    pub by_this_release: bool,
}

impl PublicConfig {
    /// What to publish for `config`, which was parsed from `text`.
    pub fn encode(config: &Config, text: &[u8], secret: Secret) -> serde_json::Result<Vec<u8>> {
        let json = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        let mut sections: BTreeMap<String, &RawValue> =
            if json.is_empty() { BTreeMap::new() } else { serde_json::from_slice(json)? };
        sections.retain(|name, _| SECTIONS.contains(&name.as_str()));
        serde_json::to_vec(&Envelope {
            release: crate::VERSION,
            digest: &secret.digest(text).to_string(),
            has_keys: config.key_sources().next().is_some(),
            config: &serde_json::value::to_raw_value(&sections)?,
        })
    }

    pub fn decode(text: &[u8]) -> Option<Self> {
        let Ok(envelope) = serde_json::from_slice::<Envelope>(text) else {
            return Some(Self { config: Config::parse(text).ok()?, ..Self::default() });
        };
        Some(Self {
            config: Config::parse(envelope.config.get().as_bytes()).ok()?,
            has_keys: envelope.has_keys,
            by_this_release: envelope.release == crate::VERSION,
        })
    }

    pub fn read(store: &Store) -> Option<Self> {
        Self::decode(&Self::read_text(store))
    }

    pub fn read_text(store: &Store) -> Vec<u8> {
        store.read_bytes(&store.key(&CONFIG, b""))
    }

    pub fn write_text(store: &Store, text: &[u8]) {
        store.write_bytes(&store.key(&CONFIG, b""), text);
    }
}
