//! The credentials in an Authorization header, as RFC 9110 defines them.

use super::split_once;
use std::borrow::Cow;

/// Schemes that are usually written otherwise than with one capital.
const SCHEMES: &str = "ApiKey Api-Key AWS AWS4-HMAC-SHA256 AWS4-ECDSA-P256-SHA256 DPoP GNAP HMAC \
    HMAC-SHA256 HOBA JWT MAC NTLM OAuth PrivateToken SCRAM-SHA-1 SCRAM-SHA-256 SharedKey \
    SharedKeyLite SSWS vapid";

pub fn is_in(header: &str) -> bool {
    matches!(header, "authorization" | "proxy-authorization")
}

/// Envoy joins repeated headers with commas, which also stand between one credential's parameters.
pub fn split(mut line: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        if line.is_empty() {
            return None;
        }
        let mut end = item_length(line);
        let first = line.get(..end)?.trim_ascii();
        if is_parameter(first) || is_parameter(split_once(first, b' ').1) {
            while let Some(rest) = line.get(end + 1..).filter(|rest| is_parameter(rest)) {
                end += 1 + item_length(rest);
            }
        }
        let credential = line.split_off(..end)?;
        line.split_off_first();
        Some(credential.trim_ascii())
    })
}

/// The length up to the first comma outside quotes.
fn item_length(text: &[u8]) -> usize {
    let (mut quoted, mut previous) = (false, 0);
    let comma = text.iter().position(|byte| {
        let escaped = quoted && previous == b'\\';
        if *byte == b'"' && !escaped {
            quoted = !quoted && previous == b'=';
        }
        if escaped || !byte.is_ascii_whitespace() {
            previous = if escaped { 0 } else { *byte };
        }
        *byte == b',' && !quoted
    });
    comma.unwrap_or(text.len())
}

/// Whether `text` starts with `name=value`. The padding at the end of base64 has no value.
pub fn is_parameter(text: &[u8]) -> bool {
    let text = text.trim_ascii_start();
    let name = text.iter().take_while(|byte| !b"=, \t".contains(byte)).count();
    let rest = text.get(name..).unwrap_or_default().trim_ascii_start();
    name > 0 && matches!(rest, [b'=', first, ..] if !b"=,".contains(first))
}

/// The credential with its scheme in the usual case, and one space after it. Servers ignore both.
pub fn usual(credential: &[u8]) -> Cow<'_, [u8]> {
    let name =
        credential.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
    let (scheme, rest) = credential.split_at(name.count());
    let token = rest.trim_ascii_start();
    if token.len() == rest.len() || scheme == b"Bearer" && rest.strip_prefix(b" ") == Some(token) {
        return credential.into();
    }
    let known = SCHEMES.split(' ').find(|known| scheme.eq_ignore_ascii_case(known.as_bytes()));
    let mut text = known.map_or_else(|| scheme.to_ascii_lowercase(), Vec::from);
    if let (Some(first), None) = (text.first_mut(), known) {
        first.make_ascii_uppercase();
    }
    [&text, &b" "[..], token].concat().into()
}

/// Parameters that differ on every request, and so show that a credential is signed.
const SIGNATURES: [&str; 4] = ["Signature", "oauth_signature", "response", "mac"];
/// Parameters that say who signed. The last names an application, so it counts only on its own.
const SIGNERS: [&str; 7] =
    ["Credential", "Access", "keyId", "username", "id", "oauth_token", "oauth_consumer_key"];
/// Schemes whose credential is `signer:signature`.
const WITH_COLON: [&[u8]; 3] = [b"AWS", b"SharedKey", b"SharedKeyLite"];

/// Who signed a credential in its [`usual`] spelling, as in `Digest username=ann`. Empty if it is
/// not signed. A server may believe any of several, so each is given, up to `most`.
pub fn signers(credential: &[u8], most: usize) -> Vec<Vec<u8>> {
    let (scheme, mut rest) = split_once(credential, b' ');
    if WITH_COLON.contains(&scheme) {
        return vec![[scheme, b" ", split_once(rest, b':').0].concat()];
    }
    let (mut signers, mut application, mut is_signed) = (Vec::new(), Vec::new(), false);
    while scheme != b"Bearer" && is_parameter(rest) {
        let item = rest.split_off(..item_length(rest)).unwrap_or_default();
        rest.split_off_first();
        // Some schemes part their parameters as a query does.
        let is_quoted = item.contains(&b'"');
        for parameter in item.split(|byte| *byte == b'&' && !is_quoted) {
            let (name, value) = split_once(parameter, b'=');
            let is_named = |known: &&str| name.trim_ascii().eq_ignore_ascii_case(known.as_bytes());
            is_signed |= SIGNATURES.iter().any(is_named);
            let Some(name) = SIGNERS.into_iter().find(is_named) else {
                continue;
            };
            let value = value.trim_ascii();
            let value =
                value.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(value);
            // What follows an access key is the day and the region that it signed for.
            let value = if name == "Credential" { split_once(value, b'/').0 } else { value };
            let list = if name == "oauth_consumer_key" { &mut application } else { &mut signers };
            if !value.is_empty() && list.len() < most {
                let mut signer = [scheme, b" ", name.as_bytes(), b"="].concat();
                let mut bytes = value.iter();
                while let Some(byte) = bytes.next() {
                    signer.extend(if is_quoted && *byte == b'\\' {
                        bytes.next()
                    } else {
                        Some(byte)
                    });
                }
                list.extend((!list.contains(&signer)).then_some(signer));
            }
        }
    }
    match (is_signed, signers.is_empty()) {
        (false, _) => Vec::new(),
        (_, true) => application,
        _ => signers,
    }
}
