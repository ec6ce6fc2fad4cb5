//! What the status listener answers: an operator's command, a browser's page, or else the view.

use crate::host::Host;
use crate::request::Headers;
use crate::runtime::operator::{self, COMMAND_HEADER};
use crate::units::Seconds;
use std::rc::Rc;

const PAGE: &str =
    concat!(include_str!("page/head.html"), include_str!("page/page.js"), "</script>");
/// The page loads nothing but the view.
const POLICY: &str = "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; require-trusted-types-for 'script'";

/// The status, headers and body of the response to `request`.
pub fn respond(
    host: &Rc<dyn Host>,
    request: Headers,
    now: Seconds,
) -> (u16, [(&'static str, &'static str); 4], Vec<u8>) {
    let header = |name| request.get(name).unwrap_or_default();
    let mut content_type = "application/json";
    let (status, mut body) = match request.get(COMMAND_HEADER) {
        Some(command) if header(":method") == b"POST" => {
            operator::respond(host, command, header("authorization"), now)
        }
        // The second is the default of Java's own client, which is no browser.
        _ if header("accept").starts_with(b"text/html")
            && !header("accept").starts_with(b"text/html, image/gif") =>
        {
            content_type = "text/html";
            (200, PAGE.into())
        }
        _ => {
            let view = super::collect(host, header(":path").ends_with(b"?history"), now);
            (200, serde_json::to_vec(&view).unwrap_or_default())
        }
    };
    body.push(b'\n');
    let headers = [
        ("content-type", content_type),
        ("cache-control", "no-store"),
        ("x-content-type-options", "nosniff"),
        ("content-security-policy", POLICY),
    ];
    (status, headers, body)
}
