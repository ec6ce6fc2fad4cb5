//! The client that a request belongs to.

use super::digest::{ClientId, Digest};
use std::borrow::Cow;

/// Who sent a request.
pub struct Caller<'a> {
    pub id: ClientId,
    pub digest: Digest,
    pub source: &'a str,
    /// The key's text, if its source is safe to show.
    pub shown: Option<Cow<'a, [u8]>>,
    /// The clients named by further values of a repeated key.
    pub aliases: Vec<ClientId>,
}

impl Caller<'_> {
    pub fn nobody(id: ClientId, source: &'static str) -> Self {
        Self { id, digest: Digest(0), source, shown: None, aliases: Vec::new() }
    }
}
