//! Closed-loop load: each connection sends its next request when the last is answered.

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use hyper::Method;
use serde_json::json;
use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use tidegate_lab::model::CLIENT_HEADER;
use tidegate_lab::upstream::script;
use tidegate_lab::{Connection, Protocol, Request, get, jwt, llm};

const CONNECTIONS: usize = 32;
/// An empty gRPC message.
const GRPC_FRAME: &[u8] = &[0; 5];

#[derive(Clone, Copy)]
pub enum Key {
    Header,
    Jwt,
    Address,
}

impl Key {
    pub fn name(client: usize) -> String {
        format!("client-{client}")
    }

    fn header(self, client: usize) -> (&'static str, String) {
        match self {
            Self::Header => (CLIENT_HEADER, Self::name(client)),
            Self::Jwt => ("authorization", jwt::bearer(&json!({"sub": Self::name(client)}))),
            Self::Address => {
                ("x-forwarded-for", Ipv4Addr::from_bits(0x0a00_0000 + client as u32).to_string())
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Traffic {
    pub protocol: Protocol,
    pub grpc: bool,
    /// Above zero, each response is a language model's stream of this many events, 1 ms apart.
    pub events: usize,
    pub key: Key,
    /// They take turns.
    pub clients: usize,
    /// What every measured request should get.
    pub status: u16,
}

impl Traffic {
    pub const USUAL: Self = Self {
        protocol: Protocol::Http1,
        grpc: false,
        events: 0,
        key: Key::Header,
        clients: 100,
        status: 200,
    };

    fn request(&self, (name, value): &(&str, String)) -> Request {
        if self.events > 0 {
            let options = json!({"include_usage": true});
            let body =
                json!({"max_tokens": self.events, "stream": true, "stream_options": options});
            let mut request = get("/v1/chat/completions", &[(name, value), (llm::TOKEN_MS, "1")]);
            *request.method_mut() = Method::POST;
            return request.map(|_| body.to_string().into());
        }
        if !self.grpc {
            return get("/api", &[(name, value)]);
        }
        let headers = [
            (*name, value.as_str()),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            (script::HEADER, "content-type: application/grpc"),
            (script::TRAILER, "grpc-status: 0"),
        ];
        let mut request = get("/api.Service/Call", &headers).map(|_| GRPC_FRAME.into());
        *request.method_mut() = Method::POST;
        request
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub requests: usize,
    pub unexpected: usize,
}

pub struct Load {
    traffic: Traffic,
    keys: Vec<(&'static str, String)>,
    connections: Vec<Connection>,
    sent: Cell<usize>,
}

impl Load {
    pub async fn connect(address: SocketAddr, traffic: Traffic) -> Result<Self> {
        let connections =
            try_join_all((0..CONNECTIONS).map(|_| Connection::open(address, traffic.protocol)))
                .await?;
        let keys = (0..traffic.clients).map(|client| traffic.key.header(client)).collect();
        Ok(Self { traffic, keys, connections, sent: Cell::new(0) })
    }

    /// Sends for as long as `more` says, given the number sent in this call.
    pub async fn send_while(&mut self, more: impl Fn(usize) -> bool) -> Result<Tally> {
        let Self { traffic, keys, connections, sent } = self;
        let (before, unexpected) = (sent.get(), Cell::new(0));
        let send = async |connection: &mut Connection| {
            while more(sent.get() - before) {
                let turn = sent.replace(sent.get() + 1);
                let reply = connection.send(traffic.request(&keys[turn % keys.len()])).await?;
                // A gRPC rejection is a 200 too, but one with no trailers.
                let expected =
                    reply.status() == traffic.status && traffic.grpc != reply.trailers.is_empty();
                unexpected.set(unexpected.get() + usize::from(!expected));
            }
            anyhow::Ok(())
        };
        try_join_all(connections.iter_mut().map(send)).await?;
        ensure!(sent.get() > before, "the round was too short to send anything");
        Ok(Tally { requests: sent.get() - before, unexpected: unexpected.get() })
    }
}
