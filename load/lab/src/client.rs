//! Keep-alive HTTP clients.

use crate::server::{Body, boxed};
use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, HeaderValue};
use hyper::{HeaderMap, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until};

pub type Request = hyper::Request<Full<Bytes>>;

/// A GET request; change its method, body or raw header bytes through hyper's `*_mut` methods.
///
/// Panics on a malformed path or header.
pub fn get(path: &str, headers: &[(&str, &str)]) -> Request {
    let builder = hyper::Request::get(path);
    let builder =
        headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    builder.body(Full::default()).expect("a well-formed request")
}

/// A response read to its end.
#[derive(Debug)]
pub struct Reply {
    status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.status
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    /// Cleartext, with prior knowledge.
    Http2,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

/// One connection, and so one Envoy worker. Dropping it closes the connection.
pub struct Connection(Sender);

impl Connection {
    pub async fn open(address: SocketAddr, protocol: Protocol) -> Result<Self> {
        Self::over(TcpStream::connect(address).await?, protocol).await
    }

    /// Speaks HTTP over a stream of the caller's, such as one bound to a chosen source address.
    pub async fn over(stream: TcpStream, protocol: Protocol) -> Result<Self> {
        stream.set_nodelay(true)?;
        let io = TokioIo::new(stream);
        Ok(Self(match protocol {
            Protocol::Http1 => {
                let (sender, connection) = http1::handshake(io).await?;
                tokio::spawn(connection.with_upgrades());
                Sender::Http1(sender)
            }
            Protocol::Http2 => {
                let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
                tokio::spawn(connection);
                Sender::Http2(sender)
            }
        }))
    }

    /// Returns as soon as the response headers arrive.
    pub async fn begin(&mut self, request: Request) -> Result<Response<Incoming>> {
        self.begin_streaming(request.map(boxed)).await
    }

    async fn begin_streaming(
        &mut self,
        mut request: hyper::Request<Body>,
    ) -> Result<Response<Incoming>> {
        self.ready().await?;
        request.headers_mut().entry(HOST).or_insert(HeaderValue::from_static("localhost"));
        Ok(match &mut self.0 {
            Sender::Http1(sender) => sender.send_request(request).await?,
            Sender::Http2(sender) => {
                let mut uri = request.uri().clone().into_parts();
                uri.scheme = Some(hyper::http::uri::Scheme::HTTP);
                uri.authority = request
                    .headers_mut()
                    .remove(HOST)
                    .map(|host| host.as_bytes().try_into())
                    .transpose()?;
                *request.uri_mut() = uri.try_into()?;
                sender.send_request(request).await?
            }
        })
    }

    pub async fn send(&mut self, request: Request) -> Result<Reply> {
        self.send_streaming(request.map(boxed)).await
    }

    async fn send_streaming(&mut self, request: hyper::Request<Body>) -> Result<Reply> {
        let (head, body) = self.begin_streaming(request).await?.into_parts();
        let body = body.collect().await?;
        let trailers = body.trailers().cloned().unwrap_or_default();
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.to_bytes(),
            trailers,
        })
    }

    async fn ready(&mut self) -> hyper::Result<()> {
        match &mut self.0 {
            Sender::Http1(sender) => sender.ready().await,
            Sender::Http2(sender) => sender.ready().await,
        }
    }
}

/// A stall opens a connection for each waiting request; kept for good, they would use up descriptors.
const MAX_IDLE: usize = 256;

/// A pool with one request at a time on each connection. Clones share the pool.
///
/// Idle connections are used in turn, which spreads requests over Envoy's workers. Dropping an
/// unfinished `send` closes its connection, as a client that times out does.
#[derive(Clone)]
pub struct Client {
    address: SocketAddr,
    protocol: Protocol,
    idle: Arc<Mutex<VecDeque<Connection>>>,
}

impl Client {
    pub fn new(address: SocketAddr) -> Self {
        Self::speaking(address, Protocol::Http1)
    }

    pub fn speaking(address: SocketAddr, protocol: Protocol) -> Self {
        Self { address, protocol, idle: Arc::default() }
    }

    /// Opens connections ahead of use, so that even sequential requests meet every worker.
    pub async fn connect(self, connections: usize) -> Result<Self> {
        for _ in 0..connections {
            self.put_back(Connection::open(self.address, self.protocol).await?);
        }
        Ok(self)
    }

    pub async fn send(&self, request: Request) -> Result<Reply> {
        let mut connection = self.take().await?;
        let reply = connection.send(request).await?;
        self.put_back(connection);
        Ok(reply)
    }

    /// Sends a body that lasts for `time`, as a client on a slow link does.
    pub async fn upload(&self, request: Request, time: Duration) -> Result<Reply> {
        let end = Instant::now() + time;
        let slowly = |body| {
            let last = stream::once(async move {
                sleep_until(end).await;
                Ok(Frame::data(Bytes::from_static(b"\n")))
            });
            StreamBody::new(BodyStream::new(boxed(body)).chain(last)).boxed_unsync()
        };
        let mut connection = self.take().await?;
        let reply = connection.send_streaming(request.map(slowly)).await?;
        // After an early answer the connection is still busy with the body.
        if Instant::now() >= end {
            self.put_back(connection);
        }
        Ok(reply)
    }

    async fn take(&self) -> Result<Connection> {
        loop {
            let Some(mut connection) = self.idle.lock().unwrap().pop_front() else {
                break;
            };
            if connection.ready().await.is_ok() {
                return Ok(connection);
            }
        }
        Connection::open(self.address, self.protocol).await
    }

    fn put_back(&self, connection: Connection) {
        let mut idle = self.idle.lock().unwrap();
        if idle.len() < MAX_IDLE {
            idle.push_back(connection);
        }
    }
}
