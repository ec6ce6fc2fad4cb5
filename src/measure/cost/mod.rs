//! What a request and its response show of their cost. Bodies are read as they pass, and not kept.

mod body;
mod json;
mod llm;
mod pointer;
#[cfg(test)]
mod tests;

pub use body::Body;
pub use llm::{Prompt, Usage};
pub use pointer::Pointer;

use crate::request::Headers;

/// The cost that a header states. Of several, the largest.
pub fn in_header(headers: Headers, name: &str) -> Option<f64> {
    let named = headers.0.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name.as_bytes()));
    let values = named.flat_map(|(_, value)| value.split(|byte| *byte == b','));
    values.filter_map(json::amount).reduce(f64::max)
}

/// Whether a header that lists content codings has one that hides the body.
pub fn names_a_coding(headers: Headers, name: &str) -> bool {
    let is_plain = |value: &[u8]| value.is_empty() || value.eq_ignore_ascii_case(b"identity");
    headers.all(name).any(|value| !is_plain(value.trim_ascii()))
}
