//! Keys from the claims of a JWT.

use super::key::{Key, Keys, MAX_VALUES};
use super::{header_map, split_once};
use base64::Engine;
use serde_json::Value;

/// From here on a double no longer holds every whole number.
const FIRST_INEXACT: f64 = (1u64 << 53) as f64;

/// Adds the keys in a claim as Envoy hands it over. A list comes as a map with no values.
pub fn add_verified(keys: &mut Keys, value: Vec<u8>) {
    // No text has the high bytes of a count.
    let is_map = value.len() != size_of::<f64>() && value.get(2..4) == Some(&[0, 0]);
    let pairs = if is_map { header_map::decode(&value) } else { Vec::new() };
    if is_map && pairs.iter().all(|(_, value)| value.is_empty()) {
        let items = pairs.iter().map(|(item, _)| scalar(item.to_vec())).collect();
        add_list(keys, items, value);
    } else {
        keys.add(scalar(value));
    }
}

/// Each item of a short list is a key. A longer one, such as a user's groups, is one key as a whole.
fn add_list<'r>(keys: &mut Keys<'r>, items: Vec<Key<'r>>, whole: Vec<u8>) {
    keys.is_list = true;
    if items.len() <= MAX_VALUES {
        items.into_iter().for_each(|item| keys.add(item));
    } else {
        keys.add(Key::new(whole));
        keys.parts.extend(items);
    }
}

/// Envoy hands over a number as a raw double and a boolean as one byte, with no type.
pub fn scalar(value: Vec<u8>) -> Key<'static> {
    let is_text = str::from_utf8(&value).is_ok_and(|text| !text.contains(char::is_control));
    match (value.as_slice(), <[u8; 8]>::try_from(value.as_slice()).map(f64::from_le_bytes)) {
        ([flag @ (0 | 1)], _) => Key::new((*flag == 1).to_string().into_bytes()),
        (_, Ok(number)) if !is_text => Key {
            rounded: number.abs() >= FIRST_INEXACT,
            ..Key::new(number.to_string().into_bytes())
        },
        _ => Key::new(value),
    }
}

/// Adds the keys at `path` in a token that nobody checked.
pub fn add_unverified(keys: &mut Keys, token: &[u8], path: &[String]) {
    let key = |value: &Value| match value {
        Value::String(text) => Some(Key::new(text.as_bytes().to_vec())),
        Value::Number(number) => Some(Key::new(number.to_string().into_bytes())),
        Value::Bool(flag) => Some(Key::new(flag.to_string().into_bytes())),
        _ => None,
    };
    let claims = claims(token).unwrap_or_default();
    match path.iter().try_fold(&claims, |value, name| value.get(name)) {
        Some(Value::Array(items)) => {
            let (items, mut whole) = (Vec::from_iter(items.iter().filter_map(key)), Vec::new());
            for item in &items {
                whole.extend_from_slice(&item.text);
                whole.push(0);
            }
            add_list(keys, items, whole)
        }
        value => value.and_then(key).into_iter().for_each(|key| keys.add(key)),
    }
}

fn claims(token: &[u8]) -> Option<Value> {
    let payload = split_once(token.split(|byte| *byte == b'.').nth(1)?, b'=').0;
    let json = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(payload).ok()?;
    serde_json::from_slice(&json).ok()
}
