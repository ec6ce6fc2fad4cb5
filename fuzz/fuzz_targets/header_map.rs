//! The ABI's header map: any bytes decode, and any pairs survive a round trip.
#![no_main]

use tidegate::request::header_map;

libfuzzer_sys::fuzz_target!(|input: (Vec<(&str, &str)>, &[u8])| {
    let (pairs, noise) = input;
    assert!(header_map::decode(noise).len() <= noise.len() / 10);
    let expected: Vec<_> =
        pairs.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
    assert_eq!(header_map::decode(&header_map::encode(&pairs)), expected);
});
