//! The limiter's own code as a simulated proxy: one filter root for each worker, and no service.

use crate::model::{CLIENT_HEADER, Scenario};
use crate::{Arrival, Decision, Proxy, Stream};
use std::collections::HashMap;
use tidegate::runtime::limiter::{Action, StreamId};
use tidegate::testing::{self, START, Sent};

pub struct Tidegate {
    proxy: testing::Proxy,
    /// The limiter's clock less the run's.
    offset: f64,
    open: HashMap<Stream, Open>,
    held: HashMap<StreamId, Stream>,
}

struct Open {
    sent: Sent,
    grpc: bool,
    response_type: &'static str,
}

impl Tidegate {
    /// `seed` is the host's, and differs between proxies.
    pub fn new(scenario: &Scenario, seed: u64) -> Self {
        let mut proxy = testing::Proxy::default();
        proxy.host.seed.set(seed);
        let text = scenario.limiter_config().to_string();
        proxy.configure_from_text(scenario.workers_per_proxy, text.as_bytes());
        let offset = START - scenario.proxies_start;
        Self { proxy, offset, open: HashMap::new(), held: HashMap::new() }
    }

    fn advance(&self, now: f64) {
        self.proxy.run_until(now + self.offset);
    }

    fn obey(&mut self, stream: Stream, id: StreamId, decision: Decision) -> Decision {
        match decision {
            Decision::Forward => {}
            Decision::Hold => _ = self.held.insert(id, stream),
            Decision::Refuse => self.close(stream),
        }
        decision
    }

    /// Envoy deletes every stream's context, however it ends.
    fn close(&mut self, stream: Stream) {
        if let Some(open) = self.open.remove(&stream) {
            self.held.remove(&open.sent.id);
            self.proxy.hang_up(&open.sent);
        }
    }
}

fn decision(action: &Action) -> Decision {
    match action {
        Action::Continue(_) => Decision::Forward,
        Action::Pause => Decision::Hold,
        Action::Reject(_) => Decision::Refuse,
    }
}

fn grpc_status(status: u16) -> (&'static str, &'static str) {
    ("grpc-status", crate::model::grpc_status(status))
}

impl Proxy for Tidegate {
    fn request_headers(&mut self, now: f64, stream: Stream, arrival: Arrival) -> Decision {
        self.advance(now);
        let Arrival { worker, request, call, body_follows } = arrival;
        let (path, client) = (call.path_for(request.path_seed), request.id.to_string());
        let mut fields =
            vec![(":method", call.method()), (":path", &path), (CLIENT_HEADER, &client)];
        fields.extend(call.request_type().map(|value| ("content-type", value)));
        // A small body is sent at once, so its length is known.
        let is_small = body_follows && call.upload.is_none() && !call.grpc;
        fields.extend(is_small.then_some(("content-length", "1000")));
        let sent = match body_follows {
            true => self.proxy.begin_upload(worker, &fields),
            false => self.proxy.open_on(worker, &fields),
        };
        let (id, decision) = (sent.id, decision(&sent.action));
        self.open
            .insert(stream, Open { sent, grpc: call.grpc, response_type: call.response_type() });
        self.obey(stream, id, decision)
    }

    fn request_complete(&mut self, now: f64, stream: Stream) -> Decision {
        self.advance(now);
        self.proxy.end_upload(&self.open[&stream].sent);
        Decision::Forward
    }

    fn response_headers(&mut self, now: f64, stream: Stream, status: u16) {
        self.advance(now);
        let open = &self.open[&stream];
        let text = if open.grpc { 200 } else { status }.to_string();
        let mut fields = vec![(":status", &*text), ("content-type", open.response_type)];
        // A gRPC call that fails before it has sent anything has headers and no trailers.
        fields.extend((open.grpc && status != 200).then(|| grpc_status(status)));
        self.proxy.respond(&open.sent, &fields);
    }

    fn response_end(&mut self, now: f64, stream: Stream, status: u16) {
        self.advance(now);
        let open = &self.open[&stream];
        if open.grpc && status == 200 {
            self.proxy.trailers(&open.sent, &[grpc_status(status)]);
        } else {
            self.proxy.trailers(&open.sent, &[]);
        }
        self.close(stream);
    }

    fn hang_up(&mut self, now: f64, stream: Stream) {
        self.advance(now);
        self.close(stream);
    }

    /// Closing a refused stream may resolve another, so this goes on until none is left.
    fn resolved(&mut self) -> Vec<(Stream, Decision)> {
        let mut resolved = Vec::new();
        while !self.proxy.resolved.borrow().is_empty() {
            for (id, action, _) in self.proxy.resolved.take() {
                if let Some(stream) = self.held.remove(&id) {
                    resolved.push((stream, self.obey(stream, id, decision(&action))));
                }
            }
        }
        resolved
    }

    fn next_tick(&self) -> f64 {
        self.proxy.next_tick() - self.offset
    }

    /// Goes by the limiter's clock, so that rounding cannot leave the tick still due.
    fn tick(&mut self, _now: f64) {
        self.proxy.run_until(self.proxy.next_tick());
    }

    fn describe(&self) -> String {
        let upstreams = self.proxy.limiters().into_iter().flat_map(|limiter| limiter.upstreams);
        let upstream = upstreams.into_iter().next().unwrap_or_default();
        let limit = upstream.in_flight_limit.unwrap_or(f64::INFINITY);
        let ceiling = upstream.ceiling.unwrap_or(f64::INFINITY);
        format!("{} {}/{limit:.1} ceiling {ceiling:.0}", upstream.state, upstream.in_flight)
    }
}
