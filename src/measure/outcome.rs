//! What a response says about the upstream.

use crate::host::Host;
use crate::request::Headers;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Served,
    /// A 4xx: the upstream answered, but probably did none of the usual work.
    Declined,
    Failed,
    TimedOut,
    /// Its client gave up.
    Abandoned,
    /// It never reached the upstream.
    Unsent,
}

/// Envoy's own replies that mean the upstream failed, by the start of their response code details.
const FAILURES: [&str; 3] = ["upstream_reset", "no_healthy_upstream", "cluster_overflow"];
const TIMEOUTS: [&str; 4] = [
    "response_timeout",
    "upstream_response_timeout",
    "upstream_per_try",
    "upstream_max_stream_duration",
];

/// `None` means that a gRPC call's trailers will tell.
pub fn of_headers(headers: Headers, grpc: bool, host: &dyn Host) -> Option<Outcome> {
    // The router adds this header, unless told not to, to what the upstream sent. Asking the
    // host instead costs several times more.
    if headers.get("x-envoy-upstream-service-time").is_none() {
        let details = code_details(host);
        if details != b"via_upstream" {
            return Some(of_local_reply(&details).unwrap_or(Outcome::Unsent));
        }
    }
    match headers.number(":status") {
        Some(500..) => Some(Outcome::Failed),
        Some(400..) => Some(Outcome::Declined),
        _ if grpc => of_grpc_status(headers),
        _ => Some(Outcome::Served),
    }
}

/// For a gRPC call that ended between its response headers and its trailers. Clients cancel
/// streams that are running well, so only the upstream's doing is a failure.
pub fn of_unfinished_response(host: &dyn Host) -> Outcome {
    of_local_reply(&code_details(host)).unwrap_or(Outcome::Declined)
}

fn code_details(host: &dyn Host) -> Vec<u8> {
    host.property(b"response\0code_details").unwrap_or_default()
}

fn of_local_reply(details: &[u8]) -> Option<Outcome> {
    let among = |starts: &[&str]| starts.iter().any(|start| details.starts_with(start.as_bytes()));
    (among(&TIMEOUTS).then_some(Outcome::TimedOut)).or(among(&FAILURES).then_some(Outcome::Failed))
}

pub fn of_grpc_status(headers: Headers) -> Option<Outcome> {
    const DEADLINE_EXCEEDED: u32 = 4;
    // UNKNOWN, RESOURCE_EXHAUSTED, INTERNAL, UNAVAILABLE, DATA_LOSS.
    const SERVER_FAULTS: [u32; 5] = [2, 8, 13, 14, 15];
    Some(match headers.number("grpc-status")? {
        0 => Outcome::Served,
        DEADLINE_EXCEEDED => Outcome::TimedOut,
        status if SERVER_FAULTS.contains(&status) => Outcome::Failed,
        _ => Outcome::Declined,
    })
}
