//! The limiter's own code as a simulated proxy: one filter root for each worker, and no service.

use crate::{End, Proxy};
use std::rc::Rc;
use tidegate::config::Config;
use tidegate::host::Host;
use tidegate::request::Headers;
use tidegate::runtime::filter::Filter;
use tidegate::runtime::limiter::Action;
use tidegate::runtime::status::{self, UpstreamStatus};
use tidegate::testing::MemoryHost;
use tidegate_model::Scenario;

/// The limiter takes a time of zero for "never", and a real monotonic clock is far past it.
const UPTIME: f64 = 1000.0;

pub struct Tidegate {
    host: Rc<MemoryHost>,
    workers: Vec<Filter>,
    last_stream: u32,
    now: f64,
}

impl Tidegate {
    pub fn new(scenario: &Scenario) -> Self {
        let text = scenario.limiter_config().to_string();
        let host = Rc::new(MemoryHost::default());
        let root = |_| {
            let config = Config::parse(text.as_bytes()).expect("scenarios have valid configs");
            Filter::new(host.clone(), config, text.as_bytes(), "sim", UPTIME)
                .expect("no secret is needed")
        };
        let workers = (0..scenario.workers_per_proxy).map(root).collect();
        Self { host, workers, last_stream: 0, now: UPTIME }
    }

    fn advance(&mut self, now: f64) -> f64 {
        self.now = UPTIME + now;
        self.host.wall_clock.set(self.now);
        self.now
    }

    fn upstream(&self) -> UpstreamStatus {
        let status = status::collect(&(self.host.clone() as Rc<dyn Host>), self.now);
        status.limiters.into_iter().flat_map(|limiter| limiter.upstreams).next().unwrap_or_default()
    }
}

impl Proxy for Tidegate {
    type Ticket = u32;

    fn request(&mut self, now: f64, worker: usize, client: u64, path: &str) -> Option<u32> {
        let now = self.advance(now);
        self.last_stream += 1;
        let client = client.to_string();
        let headers: [(&[u8], &[u8]); 2] =
            [(b":path", path.as_bytes()), (b"x-client-id", client.as_bytes())];
        let action = self.workers[worker].request(self.last_stream, Headers(&headers), now);
        matches!(action, Action::Continue(_)).then_some(self.last_stream)
    }

    fn finish(&mut self, now: f64, worker: usize, stream: u32, end: End) {
        let now = self.advance(now);
        let limiter = &mut self.workers[worker].limiter;
        if let End::Status(status) = end {
            let status = status.to_string();
            let headers: [(&[u8], &[u8]); 2] =
                [(b":status", status.as_bytes()), (b"x-envoy-upstream-service-time", b"1")];
            limiter.response(stream, Headers(&headers), now);
        }
        limiter.end(stream, now);
    }

    fn tick_period(&self) -> Option<f64> {
        Some(tidegate::runtime::tick::BUSY)
    }

    fn tick(&mut self, now: f64, worker: usize) {
        let now = self.advance(now);
        self.workers[worker].tick(now);
    }

    fn ceiling(&self) -> Option<f64> {
        self.upstream().ceiling
    }

    fn describe(&self) -> String {
        let upstream = self.upstream();
        let limit = upstream.in_flight_limit.unwrap_or(f64::INFINITY);
        let normal = upstream.signals.normal_latency.unwrap_or(0.0) * 1e3;
        format!(
            "{} in flight {}/{limit:.1} normal {normal:.0}ms",
            upstream.state, upstream.in_flight
        )
    }
}
