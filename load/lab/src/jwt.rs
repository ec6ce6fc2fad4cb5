//! Tokens for tests, and the `jwt_authn` filter that verifies them.

use crate::config::http_filter;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use hmac::{Hmac, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

const KEY: &[u8] = b"a signing key for the lab, and nothing else";

/// An `authorization` value that [`filter`] accepts.
pub fn bearer(claims: &Value) -> String {
    bearer_signed_with(KEY, claims)
}

pub fn bearer_signed_with(key: &[u8], claims: &Value) -> String {
    let signed = [json!({"alg": "HS256"}).to_string(), claims.to_string()]
        .map(|part| BASE64.encode(part))
        .join(".");
    let mac =
        Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes any key").chain_update(&signed);
    format!("Bearer {signed}.{}", BASE64.encode(mac.finalize().into_bytes()))
}

/// Puts verified claims under `metadata_key`. Missing and bad tokens pass through, with no claims.
pub fn filter(metadata_key: &str) -> Value {
    let keys = json!({"keys": [{"kty": "oct", "alg": "HS256", "k": BASE64.encode(KEY)}]});
    let provider = json!({
        "local_jwks": {"inline_string": keys.to_string()},
        "payload_in_metadata": metadata_key,
        "forward": true,
    });
    let rule = json!({"match": {"prefix": "/"}, "requires": {"allow_missing_or_failed": {}}});
    http_filter(
        "jwt_authn",
        "JwtAuthentication",
        json!({"providers": {"lab": provider}, "rules": [rule]}),
    )
}
