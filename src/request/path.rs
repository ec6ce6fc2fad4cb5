//! The paths that a server may take a request's path for, and the patterns they are matched against.
//!
//! Proxies and servers each tidy a path in some ways and not in others, and one may follow another.
//! So a path stands for everything that any sequence of those steps makes of it.

use super::split_once;
use crate::config::{Segment, template};
use percent_encoding::percent_decode;

/// A path with more readings than this, or with more bytes in them, may be taken for any path.
pub const MAX_READINGS: usize = 64;
const MAX_READING_BYTES: usize = 128 << 10;

/// Escapes of these change the shape of a path once they are decoded.
const DELIMITERS: &[u8] = b"/\\;%?#\0";

type Step = fn(&[u8]) -> Vec<u8>;

const STEPS: [Step; 7] = [
    |path| decode(path, |byte| !DELIMITERS.contains(&byte)),
    |path| decode(path, |_| true),
    |path| path.iter().map(|byte| if *byte == b'\\' { b'/' } else { *byte }).collect(),
    |path| path.split(|byte| b"?#\0".contains(byte)).next().unwrap_or_default().into(),
    drop_parameters,
    merge_slashes,
    resolve_dots,
];

/// Every reading of `path` in lower case, the most literal first. `None` if there are too many.
pub fn readings(path: &[u8]) -> Option<Vec<Vec<u8>>> {
    let (mut found, mut next) = (vec![literal(path)], 0..);
    while let Some(path) = next.next().and_then(|next| found.get(next)) {
        if is_tidy(path) {
            continue;
        }
        let path = path.clone();
        for step in STEPS {
            let reading = step(&path).to_ascii_lowercase();
            if !found.contains(&reading) {
                found.push(reading);
            }
        }
        if found.len() > MAX_READINGS || found.len() * path.len() > MAX_READING_BYTES {
            return None;
        }
    }
    Some(found)
}

/// The most literal reading of a path or of a part of one.
pub fn literal(path: &[u8]) -> Vec<u8> {
    // A space or an accent has no other spelling than its escape, so every server decodes it.
    let must_be_escaped = |byte: u8| {
        !(byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || DELIMITERS.contains(&byte))
    };
    let mut literal = decode(path, must_be_escaped);
    literal.make_ascii_lowercase();
    literal
}

/// A quick test that no step can change the path.
fn is_tidy(path: &[u8]) -> bool {
    !path.iter().any(|byte| *byte != b'/' && DELIMITERS.contains(byte))
        && !path.windows(2).any(|pair| pair == b"//" || pair == b"/.")
}

/// Decodes the escapes of the bytes that are `wanted`.
fn decode(path: &[u8], wanted: impl Fn(u8) -> bool) -> Vec<u8> {
    let (mut decoded, mut rest) = (Vec::with_capacity(path.len()), path);
    while let Some((byte, after)) = rest.split_first() {
        let escape =
            rest.split_at_checked(3).filter(|_| *byte == b'%').and_then(|(escape, after)| {
                let mut bytes = percent_decode(escape);
                Some((bytes.next().filter(|byte| bytes.next().is_none() && wanted(*byte))?, after))
            });
        let (byte, after) = escape.unwrap_or((*byte, after));
        decoded.push(byte);
        rest = after;
    }
    decoded
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
}

fn drop_parameters(path: &[u8]) -> Vec<u8> {
    Vec::from_iter(segments(path).map(|segment| split_once(segment, b';').0)).join(&b'/')
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let mut merged = path.to_vec();
    merged.dedup_by(|a, b| (*a, *b) == (b'/', b'/'));
    merged
}

fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let (mut kept, mut ends_in_dots) = (Vec::new(), false);
    for segment in segments(path) {
        ends_in_dots = matches!(segment, b"." | b"..");
        if !ends_in_dots {
            kept.push(segment);
        } else if segment == b".." && kept.len() > 1 {
            kept.pop();
        }
    }
    kept.extend(ends_in_dots.then_some(&b""[..]));
    kept.join(&b'/')
}

/// Whether a condition holds for a request, however a server reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holds {
    No,
    Maybe,
    Yes,
}

impl From<bool> for Holds {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

/// A compiled `match.path`.
#[derive(PartialEq)]
pub struct Template {
    /// `None` is any one segment. The first is the nothing before the first slash.
    segments: Vec<Option<Vec<u8>>>,
    /// Whether any number of further segments may follow.
    open: bool,
    /// The places of the segments that have a name.
    named: Vec<usize>,
}

impl Template {
    /// `spell` gives the form in which literal segments are compared.
    pub fn new(text: &str, spell: impl Fn(&[u8]) -> Vec<u8>) -> Option<Self> {
        let mut compiled =
            Self { segments: vec![Some(Vec::new())], open: false, named: Vec::new() };
        for segment in template(text)? {
            match segment {
                Segment::Literal(text) => compiled.segments.push(Some(spell(text.as_bytes()))),
                Segment::One => compiled.segments.push(None),
                Segment::Named => {
                    compiled.named.push(compiled.segments.len());
                    compiled.segments.push(None);
                }
                Segment::Rest => compiled.open = true,
            }
        }
        Some(compiled)
    }

    /// Many servers ignore a final slash, so a path that differs only by one may be this.
    pub fn holds_for(&self, path: &[u8]) -> Holds {
        if self.takes(segments(path)) {
            return Holds::Yes;
        }
        let near = match path.strip_suffix(b"/") {
            Some(path) => self.takes(segments(path)),
            None => self.takes(segments(path).chain([&b""[..]])),
        };
        Holds::from(near).min(Holds::Maybe)
    }

    /// The keys in the `readings` of a path: the named segments of each that it may take or, if it
    /// names none, the tidiest as a whole.
    pub fn keys(&self, readings: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let taken = readings.iter().filter(|path| self.holds_for(path) != Holds::No);
        if self.named.is_empty() {
            let bare = |path: &[u8]| {
                path.strip_suffix(b"/").filter(|rest| !rest.is_empty()).unwrap_or(path).to_vec()
            };
            return Vec::from_iter(taken.min_by_key(|path| path.len()).map(|path| bare(path)));
        }
        let key = |path: &Vec<u8>| {
            let named = self.named.iter().filter_map(|place| segments(path).nth(*place));
            Vec::from_iter(named).join(&b'/')
        };
        taken.map(key).collect()
    }

    fn takes<'a>(&self, mut path: impl Iterator<Item = &'a [u8]>) -> bool {
        let fits = |wanted: &Option<Vec<u8>>| {
            path.next().is_some_and(|sent| wanted.as_ref().map_or(!sent.is_empty(), |w| w == sent))
        };
        self.segments.iter().all(fits) && (self.open || path.next().is_none())
    }

    /// Whether it takes every path that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let (own, theirs) = (self.segments.len(), other.segments.len());
        let mut pairs = self.segments.iter().zip(&other.segments);
        (if self.open { own <= theirs } else { own == theirs && !other.open })
            && pairs
                .all(|(own, theirs)| own == theirs || own.is_none() && *theirs != Some(Vec::new()))
    }

    /// Whether it takes every path that starts with `prefix`.
    pub fn covers_prefix(&self, prefix: &[u8]) -> bool {
        // The prefix's last segment may go on.
        let whole = segments(prefix).take(segments(prefix).count() - 1);
        self.open && self.takes(whole)
    }

    /// What every path that it takes starts with.
    pub fn prefix(&self) -> Vec<u8> {
        let mut fixed = Vec::from_iter(self.segments.iter().map_while(Option::as_deref));
        if fixed.len() < self.segments.len() || fixed.len() == 1 {
            fixed.push(b"");
        }
        fixed.join(&b'/')
    }
}
