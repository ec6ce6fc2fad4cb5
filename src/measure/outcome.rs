//! What a response says about the upstream.

use crate::host::Host;
use crate::request::{Headers, Protocol};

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
const TIMEOUTS: [&str; 5] = [
    "response_timeout",
    "upstream_response_timeout",
    "upstream_per_try",
    "upstream_max_stream_duration",
    // How Istio's inbound route ends a call at its deadline.
    "max_duration_timeout",
];
/// A timeout only before the response begins. After that a stream may rightly be idle.
const IDLE: &[u8] = b"stream_idle_timeout";

/// `None` means that the end of the response will tell.
pub fn of_headers(headers: Headers, protocol: Protocol, host: &dyn Host) -> Option<Outcome> {
    // The router adds this header, unless told not to, to what the upstream sent. Asking the
    // host instead costs several times more.
    if headers.get("x-envoy-upstream-service-time").is_none() {
        let details = code_details(host);
        if details == IDLE {
            // Envoy answers 408 if it was the client that stalled, in the middle of its request.
            let stalled =
                headers.number(":status") == Some(408) || headers.number("grpc-status") == Some(2);
            return Some(if stalled { Outcome::Unsent } else { Outcome::TimedOut });
        }
        if details != b"via_upstream" {
            return Some(of_local_reply(&details).unwrap_or(Outcome::Unsent));
        }
    }
    match headers.number(":status") {
        Some(500..) => Some(Outcome::Failed),
        Some(400..) => Some(Outcome::Declined),
        _ if protocol.ends_with_status() => of_grpc_status(headers),
        _ => Some(Outcome::Served),
    }
}

/// For a request that ended before the filter saw a response.
pub fn of_no_response(host: &dyn Host) -> Outcome {
    match code_details(host).as_slice() {
        // The router followed the upstream's answer itself.
        b"internal_redirect" => Outcome::Served,
        details => of_local_reply(details).unwrap_or(Outcome::Abandoned),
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
    headers.number("grpc-status").map(of_grpc_code)
}

pub fn of_grpc_code(status: u32) -> Outcome {
    const DEADLINE_EXCEEDED: u32 = 4;
    // UNKNOWN, RESOURCE_EXHAUSTED, INTERNAL, UNAVAILABLE, DATA_LOSS.
    const SERVER_FAULTS: [u32; 5] = [2, 8, 13, 14, 15];
    match status {
        0 => Outcome::Served,
        DEADLINE_EXCEEDED => Outcome::TimedOut,
        status if SERVER_FAULTS.contains(&status) => Outcome::Failed,
        _ => Outcome::Declined,
    }
}
