//! The status that ends the body of a gRPC-Web call or a Connect stream.

use super::outcome::{self, Outcome};
use crate::request::{Protocol, split_once};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

/// Room for the last frame: gRPC allows its trailers 8 KiB, and base64 adds a third.
pub const TAIL_BYTES: usize = 12 << 10;

/// Connect's names for the gRPC statuses that are the upstream's doing.
const CONNECT_CODES: [(&str, u32); 6] = [
    ("unknown", 2),
    ("deadline_exceeded", 4),
    ("resource_exhausted", 8),
    ("internal", 13),
    ("unavailable", 14),
    ("data_loss", 15),
];

/// The last bytes of a response body.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn push(&mut self, chunk: &[u8]) {
        self.0.extend_from_slice(chunk);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// `None` unless the body ends with a status.
    pub fn outcome(&self, protocol: Protocol) -> Option<Outcome> {
        let flag = protocol.last_frame()?;
        // Each frame is padded apart, so base64 is decoded four letters at a time.
        let groups = self.0.rchunks_exact(4).rev().flat_map(|group| BASE64_STANDARD.decode(group));
        let decoded: Option<Vec<u8>> = protocol.is_base64().then(|| groups.flatten().collect());
        let bytes = decoded.as_ref().unwrap_or(&self.0);
        let frame = (0..bytes.len()).rev().find_map(|start| {
            let ([first, length @ ..], frame) = bytes.get(start..)?.split_first_chunk::<5>()?;
            (*first == flag && u32::from_be_bytes(*length) as usize == frame.len()).then_some(frame)
        })?;
        if let Protocol::GrpcWeb(_) = protocol {
            let mut fields = frame.split(|byte| *byte == b'\n').map(|line| split_once(line, b':'));
            let status = fields.find(|(name, _)| name.eq_ignore_ascii_case(b"grpc-status"))?.1;
            return str::from_utf8(status).ok()?.trim().parse().ok().map(outcome::of_grpc_code);
        }
        let end: Value = serde_json::from_slice(frame).ok()?;
        let Some(error) = end.get("error").filter(|error| !error.is_null()) else {
            return Some(Outcome::Served);
        };
        let code = error.get("code").and_then(Value::as_str);
        let known = CONNECT_CODES.iter().find(|(name, _)| Some(*name) == code);
        Some(known.map_or(Outcome::Declined, |(_, number)| outcome::of_grpc_code(*number)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{for_all, test};

    fn frame(flag: u8, content: &[u8]) -> Vec<u8> {
        [&[flag], &(content.len() as u32).to_be_bytes()[..], content].concat()
    }

    #[test]
    fn the_last_frame_decides_however_the_body_is_cut() {
        let (web, connect) =
            (Protocol::GrpcWeb("application/grpc-web"), Protocol::ConnectStream(""));
        let text = Protocol::GrpcWeb("application/grpc-web-text");
        let cases = [
            (web, "grpc-message: a\r\nGrpc-Status: 14\r\n", Outcome::Failed),
            (text, "grpc-status:4\r\n", Outcome::TimedOut),
            (text, "grpc-status:0\r\n", Outcome::Served),
            (connect, r#"{"error": {"code": "unavailable"}}"#, Outcome::Failed),
            (connect, r#"{"error": {"code": "not_found"}}"#, Outcome::Declined),
            (connect, "{}", Outcome::Served),
        ];
        for_all(40, (0..2 * TAIL_BYTES, 1..3000usize), |(length, chunk)| {
            for (protocol, end, outcome) in cases {
                let message = [&b"grpc-status:13\r\n"[..], &vec![b' '; length]].concat();
                let frames =
                    [frame(0, &message), frame(protocol.last_frame().unwrap(), end.as_bytes())];
                let mut tail = Tail::default();
                let outcomes = frames.map(|frame| {
                    let sent = if protocol.is_base64() {
                        BASE64_STANDARD.encode(frame).into()
                    } else {
                        frame
                    };
                    sent.chunks(chunk).for_each(|chunk| tail.push(chunk));
                    tail.outcome(protocol)
                });
                assert_eq!(outcomes, [None, Some(outcome)]);
            }
        });
    }
}
