//! Only a request names a client's plan, so its slot keeps a note of it for an operator to read.

use crate::admit::quota::{Client, Note};
use crate::config::Config;
use crate::request::Request;
use crate::request::digest::{Secret, fingerprint};
use crate::request::key::{self, Key, Source};

/// The values of a note that stand for no plan's name.
const NONE: u64 = 1;
const SEVERAL: u64 = 2;

pub struct PlanNames {
    sources: Vec<Source>,
    secret: Secret,
    /// It follows the sources, so that a note from other sources is not believed.
    scope: u32,
    /// The value of each plan's note, with the plan's name, in the order of the values.
    listed: Vec<(u64, String)>,
}

impl PlanNames {
    /// `None` if the config has no plans.
    pub fn new(config: &Config, secret: Secret) -> Option<Self> {
        let plans = config.plans.as_ref()?;
        let sources = Source::list(&plans.from);
        let labels = String::from_iter(sources.iter().map(|source| source.label.as_str()));
        let scope = fingerprint(format!("plan:{labels}")) as u32;
        let mut names = Self { sources, secret, scope, listed: Vec::new() };
        let of_limits = config.limits.iter().flat_map(|limit| &limit.plans.0);
        for (name, _) in plans.terms.0.iter().chain(of_limits) {
            for key in names.sources.iter().flat_map(|source| source.keys_named(name)) {
                let value = names.value(&key);
                if let Err(place) = names.find(value) {
                    names.listed.insert(place, (value, name.clone()));
                }
            }
        }
        Some(names)
    }

    /// A slot holds 52 bits exactly.
    fn value(&self, key: &Key) -> u64 {
        self.secret.digest(&key.text).0 >> 12 | 4
    }

    fn find(&self, value: u64) -> Result<usize, usize> {
        self.listed.binary_search_by_key(&value, |(listed, _)| *listed)
    }

    pub fn note(&self, request: &Request) -> Note {
        let mut named = NONE;
        let (mut sources, mut invented) = (self.sources.as_slice(), false);
        while let Some((source, keys, later)) = key::find(sources, request) {
            for value in keys.all().map(|key| self.value(key)) {
                if !keys.is_list || self.find(value).is_ok() {
                    named = if named == NONE || named == value { value } else { SEVERAL };
                }
            }
            // A name that the caller may have made up does not hide those of later sources.
            invented |= source.can_be_invented;
            sources = if invented { later } else { &[] };
        }
        Note { scope: self.scope, value: named as f64 }
    }

    /// The plan of the client's last request, which is `Some(None)` if that had none.
    pub fn read(&self, client: &Client) -> Option<Option<&str>> {
        let value =
            client.value(self.scope).map(|value| value as u64).filter(|it| *it != SEVERAL)?;
        Some(self.find(value).ok().and_then(|place| Some(self.listed.get(place)?.1.as_str())))
    }
}
