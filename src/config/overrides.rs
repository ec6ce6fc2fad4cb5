//! The list of overrides. There may be tens of thousands, every worker's VM reads them all, and a
//! VM never gives memory back: so each is made small as soon as it has been read.

use super::read::{Field, Items, Scalar, Unfit};
use super::{KeySource, Limit, Override, Rate, Terms};
use std::sync::Arc;

/// How many of the latest remainders are searched for one to share.
const REMAINDERS_SEARCHED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    entries: Vec<Overridden>,
    being_read: Option<Box<Override>>,
    remainders: Vec<Arc<Override>>,
}

/// One [`Override`]: what differs from client to client, and a remainder that many share.
#[derive(Clone, Debug, PartialEq)]
pub struct Overridden {
    /// The key, or else the digest.
    name: Box<str>,
    rate: Option<Rate>,
    burst: Option<u64>,
    windows: Option<Box<[Rate]>>,
    /// Whichever of `key` and `digest` is in `name` is empty here.
    remainder: Arc<Override>,
}

impl Overridden {
    pub fn key(&self) -> Option<&str> {
        self.remainder.key.as_ref().map(|_| &*self.name)
    }

    pub fn digest(&self) -> Option<&str> {
        let digest = self.remainder.digest.as_deref()?;
        Some(if self.remainder.key.is_some() { digest } else { &self.name })
    }

    pub fn source(&self) -> Option<&KeySource> {
        self.remainder.source.as_ref()
    }

    pub fn limit(&self) -> Option<&str> {
        self.remainder.limit.as_deref()
    }

    pub fn is_for(&self, limit: Option<&Limit>) -> bool {
        self.remainder.is_for(limit)
    }

    pub fn terms(&self) -> Terms<'_> {
        let (rate, burst, windows) = (self.rate, self.burst, self.windows.as_deref());
        Terms { rate, burst, windows, ..self.remainder.terms() }
    }
}

impl std::ops::Deref for Overrides {
    type Target = [Overridden];

    fn deref(&self) -> &[Overridden] {
        &self.entries
    }
}

impl Overrides {
    fn pack_last(&mut self) {
        let Some(mut entry) = self.being_read.take() else {
            return;
        };
        let name = entry.key.as_mut().or(entry.digest.as_mut()).map(std::mem::take);
        let (rate, burst) = (entry.rate.take(), entry.burst.take());
        let windows = entry.windows.take().map(Into::into);
        let mut latest = self.remainders.iter().rev().take(REMAINDERS_SEARCHED);
        let known = latest.find(|known| ***known == *entry).cloned();
        let remainder = known.unwrap_or_else(|| self.remainders.push_mut(entry.into()).clone());
        let name = name.unwrap_or_default().into();
        self.entries.push(Overridden { name, rate, burst, windows, remainder });
    }
}

impl Field for Overrides {
    fn expected(&mut self) -> &'static str {
        Vec::<Override>::new().expected()
    }

    fn set(&mut self, value: Scalar) -> Result<(), Unfit> {
        Vec::<Override>::new().set(value)
    }

    fn list(&mut self) -> Option<&mut dyn Items> {
        Some(self)
    }
}

impl Items for Overrides {
    fn add(&mut self) -> &mut dyn Field {
        self.pack_last();
        &mut **self.being_read.insert(Box::default())
    }

    fn close(&mut self) -> bool {
        self.pack_last();
        self.entries.shrink_to_fit();
        true
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;
    use serde_json::json;
    use std::sync::Arc;

    #[test]
    fn entries_share_only_what_is_the_same() {
        let (a, b) = (json!({"header": "a"}), json!({"header": "b"}));
        let overrides = json!([
            {"key": "ann", "source": a, "burst": 1},
            {"digest": "0123456789abcdef", "source": b, "weight": 2},
            {"key": "bob", "source": a, "burst": 3},
        ]);
        let config = json!({"client": {"key": [a, b], "rate": 1}, "overrides": overrides});
        let config = Config::parse(config.to_string().as_bytes()).unwrap();
        let read = config.overrides.iter().map(|it| {
            let header = it.source().unwrap().header.as_deref().unwrap();
            (it.key(), it.digest(), header, it.terms().burst, it.terms().weight)
        });
        let expected = [
            (Some("ann"), None, "a", Some(1), None),
            (None, Some("0123456789abcdef"), "b", None, Some(2.0)),
            (Some("bob"), None, "a", Some(3), None),
        ];
        assert_eq!(Vec::from_iter(read), expected);
        assert!(Arc::ptr_eq(&config.overrides[0].remainder, &config.overrides[2].remainder));
    }
}
