//! A rejection as gRPC, gRPC-Web and Connect clients read it.

use super::Reply;
use crate::request::Protocol;
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const RESOURCE_EXHAUSTED: (u32, &str) = (8, "resource_exhausted");
const UNAVAILABLE: (u32, &str) = (14, "unavailable");

const ESCAPED_IN_MESSAGES: &AsciiSet = &CONTROLS.add(b'%');

/// Puts `message` into a reply that has its status and headers, in the form that `protocol` has.
pub fn finish(reply: &mut Reply, protocol: Protocol, message: &str) {
    // Outlier detection counts UNAVAILABLE as it does 503, which is why an operator chooses 503.
    let (number, name) = if reply.status == 503 { UNAVAILABLE } else { RESOURCE_EXHAUSTED };
    reply.headers.retain(|(name, _)| name != "content-type");
    reply.headers.push(("content-type".into(), protocol.content_type().into()));
    let body = if matches!(protocol, Protocol::Connect | Protocol::ConnectStream(_)) {
        let message = serde_json::to_string(message).unwrap_or_default();
        let error = format!(r#"{{"code":"{name}","message":{message}}}"#);
        if protocol == Protocol::Connect { error } else { format!(r#"{{"error":{error}}}"#) }
    } else {
        // Envoy makes a gRPC reply only for a call that reached it as gRPC, so this is one already.
        let message = utf8_percent_encode(message, ESCAPED_IN_MESSAGES).to_string();
        let trailers = format!("grpc-status:{number}\r\ngrpc-message:{message}\r\n");
        reply.headers.push(("grpc-status".into(), number.to_string().into()));
        reply.headers.push(("grpc-message".into(), message.into()));
        reply.grpc_status = Some(number);
        // Envoy drops the content type of a reply with no body, and gRPC-Web clients need it.
        if protocol == Protocol::Grpc { String::new() } else { trailers }
    };
    reply.body = match protocol.last_frame() {
        Some(flag) => [&[flag], &(body.len() as u32).to_be_bytes()[..], body.as_bytes()].concat(),
        None => body.into(),
    };
    if protocol.is_base64() {
        reply.body = BASE64_STANDARD.encode(&reply.body).into();
    }
    if protocol.ends_with_status() {
        reply.status = 200;
    }
}
