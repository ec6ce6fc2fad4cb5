//! The protocols that have their own way of saying that a call failed.

use super::{Request, split_once};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Protocol {
    #[default]
    Http,
    /// Also what Envoy's `grpc_web` and Connect filters make of their calls.
    Grpc,
    /// With its content type. The status is in the headers or in the body's last frame.
    GrpcWeb(&'static str),
    /// A unary Connect call.
    Connect,
    /// With its content type. An error is in the body's last frame.
    ConnectStream(&'static str),
}

/// The first of each family also stands for its unknown codecs.
const FRAMED: [Protocol; 7] = [
    Protocol::GrpcWeb("application/grpc-web+proto"),
    Protocol::GrpcWeb("application/grpc-web+json"),
    Protocol::GrpcWeb("application/grpc-web-text+proto"),
    Protocol::GrpcWeb("application/grpc-web-text+json"),
    Protocol::ConnectStream("application/connect+proto"),
    Protocol::ConnectStream("application/connect+json"),
    Protocol::Grpc,
];

impl Protocol {
    pub fn of(request: &Request) -> Self {
        let media = request.headers.get("content-type").unwrap_or_default();
        let media = split_once(media, b';').0.trim_ascii();
        let named = |name: fn(&[u8]) -> &[u8]| {
            let is = |protocol: &Self| {
                name(protocol.content_type().as_bytes()).eq_ignore_ascii_case(name(media))
            };
            FRAMED.into_iter().find(is)
        };
        // Most requests have no body, or one of another type.
        let may_be_framed =
            matches!(media.get("application/".len()), Some(b'g' | b'G' | b'c' | b'C'));
        if may_be_framed
            && let Some(protocol) =
                named(|media| media).or_else(|| named(|media| split_once(media, b'+').0))
        {
            return protocol;
        }
        let is_connect = request.headers.get("connect-protocol-version").is_some()
            || media == b"application/proto"
            || request.query.split(|byte| *byte == b'&').any(|pair| pair == b"connect=v1");
        if is_connect { Self::Connect } else { Self::Http }
    }

    /// The type of a reply that refuses the call.
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Http => "application/problem+json",
            Self::Grpc => "application/grpc",
            Self::Connect => "application/json",
            Self::GrpcWeb(media) | Self::ConnectStream(media) => media,
        }
    }

    /// Whether a call can fail after its response headers said 200.
    pub fn ends_with_status(self) -> bool {
        !matches!(self, Self::Http | Self::Connect)
    }

    /// The flag of the frame that ends a body with the call's status, if the protocol has one.
    pub fn last_frame(self) -> Option<u8> {
        match self {
            Self::GrpcWeb(_) => Some(0x80),
            Self::ConnectStream(_) => Some(0x02),
            _ => None,
        }
    }

    pub fn is_base64(self) -> bool {
        matches!(self, Self::GrpcWeb(media) if media.contains("-text"))
    }
}
