//! Request headers that tell the upstream how to answer that one request.

use crate::model::{Job, grpc_status};
use anyhow::{Context, Result};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use std::time::Duration;

/// Answer with this status, using no worker.
pub const STATUS: &str = "x-lab-status";
/// Wait this many milliseconds before the response headers, using no worker.
pub const HOLD_MS: &str = "x-lab-hold-ms";
/// Send the response headers, then end the body this many milliseconds later.
pub const STREAM_MS: &str = "x-lab-stream-ms";
/// Stop before the `headers` or the `body` until [`super::Upstream::release`].
pub const PAUSE: &str = "x-lab-pause";
/// Reset the stream in place of the `headers` or the `body`.
pub const RESET: &str = "x-lab-reset";
/// A response header, as `name: value`. Repeatable.
pub const HEADER: &str = "x-lab-header";
/// A response trailer, as `name: value`. Repeatable.
pub const TRAILER: &str = "x-lab-trailer";
/// With any value: the body is the request's headers, one `name: value` a line.
pub const ECHO: &str = "x-lab-echo";
/// With any value: the body is one empty gRPC message.
pub const MESSAGE: &str = "x-lab-message";
/// What the workers do with the request: a [`Job`] as JSON.
pub const JOB: &str = "x-lab-job";

pub const EMPTY_GRPC_MESSAGE: &[u8] = &[0; 5];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Headers,
    Body,
}

pub(super) struct Script {
    pub job: Option<Job>,
    pub status: Option<StatusCode>,
    pub hold: Option<Duration>,
    pub stream: Option<Duration>,
    pub pause: Option<Phase>,
    pub reset: Option<Phase>,
    pub headers: HeaderMap,
    pub trailers: HeaderMap,
    pub body: Vec<u8>,
}

impl Script {
    pub fn read(request: &HeaderMap) -> Result<Self> {
        Ok(Self {
            job: field(request, JOB, job)?,
            status: field(request, STATUS, |text| text.parse().ok())?,
            hold: field(request, HOLD_MS, milliseconds)?,
            stream: field(request, STREAM_MS, milliseconds)?,
            pause: field(request, PAUSE, phase)?,
            reset: field(request, RESET, phase)?,
            headers: pairs(request, HEADER)?,
            trailers: pairs(request, TRAILER)?,
            body: if request.contains_key(ECHO) {
                echo(request)
            } else if request.contains_key(MESSAGE) {
                vec![0; 5]
            } else {
                b"ok\n".to_vec()
            },
        })
    }

    pub fn needs_worker(&self) -> bool {
        self.status.is_none() && self.hold.is_none()
    }

    pub fn is_grpc(&self) -> bool {
        self.headers.get(CONTENT_TYPE).is_some_and(|value| value == "application/grpc")
    }

    /// Gives `status` as gRPC does: in the trailers after one empty message, or alone if it failed.
    pub fn end_grpc(&mut self, status: StatusCode) {
        let (fields, body) = match status {
            StatusCode::OK => (&mut self.trailers, EMPTY_GRPC_MESSAGE),
            _ => (&mut self.headers, &[][..]),
        };
        fields.insert("grpc-status", HeaderValue::from_static(grpc_status(status.as_u16())));
        self.body = body.to_vec();
    }

    /// Whether anything happens after the response headers other than a plain body.
    pub fn streams(&self) -> bool {
        self.stream.is_some()
            || [self.pause, self.reset].contains(&Some(Phase::Body))
            || !self.trailers.is_empty()
    }
}

fn field<T>(request: &HeaderMap, name: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>> {
    request
        .get(name)
        .map(|value| {
            value.to_str().ok().and_then(parse).with_context(|| format!("bad {name}: {value:?}"))
        })
        .transpose()
}

fn job(text: &str) -> Option<Job> {
    let is_sane = |job: &Job| [job.time, job.trailing()].iter().all(|it| (0.0..1e4).contains(it));
    serde_json::from_str(text).ok().filter(is_sane)
}

fn milliseconds(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_millis)
}

fn phase(text: &str) -> Option<Phase> {
    match text {
        "headers" => Some(Phase::Headers),
        "body" => Some(Phase::Body),
        _ => None,
    }
}

fn pairs(request: &HeaderMap, name: &str) -> Result<HeaderMap> {
    let mut pairs = HeaderMap::new();
    for line in request.get_all(name) {
        let (key, value) = line
            .to_str()?
            .split_once(':')
            .with_context(|| format!("{name} must be `name: value`"))?;
        pairs.append(key.parse::<HeaderName>()?, value.trim().parse()?);
    }
    Ok(pairs)
}

fn echo(request: &HeaderMap) -> Vec<u8> {
    request
        .iter()
        .flat_map(|(name, value)| {
            [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\n"].concat()
        })
        .collect()
}
