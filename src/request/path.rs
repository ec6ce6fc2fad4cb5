//! One spelling for all the paths that a server may treat alike.

use super::split_once;
use std::borrow::Cow;

/// Decodes escapes, merges slashes, resolves dot segments and drops `;parameters`.
pub fn normalise(path: &[u8]) -> Cow<'_, [u8]> {
    let plain = !path.iter().any(|byte| b"%\\;".contains(byte))
        && !path.windows(2).any(|pair| pair == b"//" || pair == b"/.");
    if plain {
        return path.into();
    }
    let decoded: Cow<[u8]> = percent_encoding::percent_decode(path).into();
    let mut segments = Vec::new();
    let mut is_directory = false;
    for segment in decoded.split(|byte| b"/\\".contains(byte)) {
        let segment = split_once(segment, b';').0;
        is_directory = matches!(segment, b"" | b"." | b"..");
        if segment == b".." {
            segments.pop();
        } else if !is_directory {
            segments.push(segment);
        }
    }
    segments.insert(0, b"");
    if is_directory {
        segments.push(b"");
    }
    segments.join(&b'/').into()
}

/// A small hash of the method and the path's shape. Segments with digits count as ids.
pub fn endpoint(method: &[u8], path: &[u8]) -> u8 {
    let words = path.split(|byte| *byte == b'/').take(6);
    let words = words.filter(|word| word.len() <= 32 && !word.iter().any(u8::is_ascii_digit));
    let bytes = method.iter().chain(words.flatten());
    let hash = bytes.fold(0u32, |hash, byte| {
        (hash ^ u32::from(*byte)).wrapping_mul(0x9e37_79b1).rotate_left(5)
    });
    (hash.wrapping_mul(0x9e37_79b1) >> 24) as u8
}
