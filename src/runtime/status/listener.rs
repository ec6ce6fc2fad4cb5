//! What the status listener answers: an operator's command, or else the view.

use crate::host::Host;
use crate::request::Headers;
use crate::runtime::operator::{self, COMMAND_HEADER};
use crate::units::Seconds;
use std::rc::Rc;

/// The status, headers and body of the response to `request`.
pub fn respond(
    host: &Rc<dyn Host>,
    request: Headers,
    now: Seconds,
) -> (u16, Vec<(&'static str, &'static str)>, Vec<u8>) {
    let header = |name| request.get(name).unwrap_or_default();
    let (status, mut body) = match request.get(COMMAND_HEADER) {
        Some(command) if header(":method") == b"POST" => {
            operator::respond(host, command, header("authorization"), now)
        }
        _ => (200, serde_json::to_vec(&super::collect(host, now)).unwrap_or_default()),
    };
    body.push(b'\n');
    let headers = vec![
        ("content-type", "application/json"),
        ("cache-control", "no-store"),
        ("x-content-type-options", "nosniff"),
    ];
    (status, headers, body)
}
