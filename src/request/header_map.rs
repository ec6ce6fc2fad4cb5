//! The ABI's form of a header map: a count, each pair's two lengths, then the NUL-ended bytes.

/// Borrows the pairs as raw bytes. The SDK's reader copies each, and panics on a non-UTF-8 name.
pub fn decode(mut bytes: &[u8]) -> Vec<(&[u8], &[u8])> {
    let count = length(&mut bytes).unwrap_or(0);
    let mut lengths = bytes.split_off(..count.saturating_mul(8)).unwrap_or_default();
    let mut next = || {
        let text = bytes.split_off(..length(&mut lengths)?)?;
        bytes.split_off_first().map(|_| text)
    };
    let mut pairs = Vec::with_capacity(count.min(128));
    while let Some(pair) = next().zip(next()) {
        pairs.push(pair);
    }
    pairs
}

fn length(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize)
}

pub fn encode(pairs: &[(impl AsRef<str>, impl AsRef<str>)]) -> Vec<u8> {
    let texts = || pairs.iter().flat_map(|(name, value)| [name.as_ref(), value.as_ref()]);
    let mut bytes = Vec::with_capacity(512);
    bytes.extend((pairs.len() as u32).to_le_bytes());
    texts().for_each(|text| bytes.extend((text.len() as u32).to_le_bytes()));
    for text in texts() {
        bytes.extend_from_slice(text.as_bytes());
        bytes.push(0);
    }
    bytes
}
