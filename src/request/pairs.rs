//! The `name=value` pairs of a query or of a Cookie header.

use super::{credential, split_once};
use percent_encoding::percent_decode;

#[derive(Clone, Copy, PartialEq)]
pub enum Pairs {
    Query,
    Cookies,
}

impl Pairs {
    /// Shows `found` each value that a server may find under `name`, and whether it is whole. If
    /// not, it is only the start of a value, which clients may well have in common.
    pub fn find(self, text: &[u8], name: &str, found: &mut dyn FnMut(Vec<u8>, bool)) {
        // Some servers also part pairs at the second, and some proxies join Cookie headers with it.
        let (usual, rare) = if self == Self::Query { (b'&', b';') } else { (b';', b',') };
        let mut read = |pair: &[u8], is_whole| {
            let (key, value) = split_once(pair, b'=');
            if self.is_named(key, name) {
                found(self.decode(value), is_whole);
            }
        };
        for pair in text.split(|byte| *byte == usual) {
            read(pair, true);
            let (first, rest) = split_once(pair, rare);
            if first.len() < pair.len() {
                // Only quotes let a cookie's value hold a space.
                let ends = rest.starts_with(b" ") && !first.contains(&b'"');
                read(first, ends && credential::is_parameter(rest));
                rest.split(|byte| *byte == rare).for_each(|pair| read(pair, true));
            }
        }
    }

    fn is_named(self, key: &[u8], name: &str) -> bool {
        match self {
            Self::Query => self.decode(key) == name.as_bytes(),
            Self::Cookies => key.trim_ascii() == name.as_bytes(),
        }
    }

    /// Servers unquote and unescape cookies, so those spellings are the same key.
    fn decode(self, text: &[u8]) -> Vec<u8> {
        let mut text = text;
        let spaced: Vec<u8>;
        if self == Self::Query {
            spaced = text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
            text = &spaced;
        } else {
            text = text.trim_ascii();
            text = text.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(text);
        }
        percent_decode(text).collect()
    }
}
