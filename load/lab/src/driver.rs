//! Sends a scenario's requests on schedule, whether or not earlier ones have been answered.

use crate::model::{
    Attempt, CLIENT_HEADER, Outcome, Record, Request, Scenario, grpc_status, percentile, schedule,
};
use crate::upstream::{SERVED, script};
use crate::{Client, Protocol, Reply, Upstream, get};
use anyhow::Result;
use hyper::header::{CONTENT_TYPE, HeaderValue, TE};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// Opened to each proxy beforehand, so that light load too is spread over its workers.
const CONNECTIONS: usize = 32;
/// Stands for a connection that broke before it gave a status.
const BROKEN: Outcome = Outcome::Answered(0);

/// A proxy, and its share of the requests relative to the others.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: SocketAddr,
    pub weight: usize,
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self { address, weight: 1 }
    }
}

/// The service behind the proxies. It marks its answers with [`SERVED`].
pub trait Backend {
    fn address(&self) -> SocketAddr;

    /// Plays the scenario's troubles, with its time zero now.
    fn begin(&self, scenario: &Scenario, seed: u64);
}

impl Backend for Upstream {
    fn address(&self) -> SocketAddr {
        self.address()
    }

    fn begin(&self, scenario: &Scenario, seed: u64) {
        self.play(scenario.pools.clone(), seed);
    }
}

/// The clients of one address.
#[derive(Clone)]
struct Clients {
    http1: Client,
    grpc: Client,
}

impl Clients {
    async fn connect(address: SocketAddr, scenario: &Scenario, count: usize) -> Result<Self> {
        let open = |protocol, grpc| {
            let used = scenario.rates(0.0).any(|(call, _)| call.grpc == grpc);
            Client::speaking(address, protocol).connect(if used { count } else { 0 })
        };
        let http1 = open(Protocol::Http1, false).await?;
        Ok(Self { http1, grpc: open(Protocol::Http2, true).await? })
    }
}

/// One playing of a scenario. Clones share it, so one can watch while another drives.
#[derive(Clone)]
pub struct Run(Arc<Shared>);

struct Shared {
    scenario: Scenario,
    requests: Vec<Request>,
    /// Each target, repeated by its weight.
    proxies: Vec<Clients>,
    direct: Clients,
    origin: Instant,
    attempts: Mutex<Vec<Attempt>>,
}

impl Run {
    /// Connects, and starts the scenario's clock here and in `upstream`. Call [`Self::drive`] next.
    pub async fn start(
        scenario: &Scenario,
        seed: u64,
        upstream: &dyn Backend,
        targets: &[Target],
    ) -> Result<Self> {
        let mut proxies = Vec::new();
        for target in targets {
            let clients = Clients::connect(target.address, scenario, CONNECTIONS).await?;
            proxies.extend(vec![clients; target.weight]);
        }
        let scenario = Scenario { proxies: proxies.len(), ..scenario.clone() };
        let requests = schedule(&scenario, seed);
        let direct = Clients::connect(upstream.address(), &scenario, 0).await?;
        upstream.begin(&scenario, seed);
        Ok(Self(Arc::new(Shared {
            scenario,
            requests,
            proxies,
            direct,
            origin: Instant::now(),
            attempts: Mutex::default(),
        })))
    }

    /// Returns once every request has been answered or given up.
    pub async fn drive(&self) {
        let mut clients = JoinSet::new();
        for (index, request) in self.0.requests.iter().enumerate() {
            self.until(request.at).await;
            clients.spawn(self.clone().pursue(index));
            while clients.try_join_next().is_some() {}
        }
        clients.join_all().await;
    }

    /// Waits for a time on the scenario's clock.
    pub async fn until(&self, time: f64) {
        sleep_until(self.0.origin + Duration::from_secs_f64(time)).await;
    }

    pub fn requests(&self) -> &[Request] {
        &self.0.requests
    }

    /// The attempts that have ended so far.
    pub fn attempts(&self) -> Vec<Attempt> {
        self.0.attempts.lock().unwrap().clone()
    }

    pub fn record(&self) -> Record<'_> {
        Record::new(&self.0.scenario, &self.0.requests, self.attempts())
    }

    /// How far behind schedule 99% of requests were sent, in seconds. A busy machine shows here.
    pub fn lag(&self) -> f64 {
        let mut lags = vec![f64::INFINITY; self.0.requests.len()];
        for attempt in self.attempts() {
            let lag = &mut lags[attempt.request];
            *lag = lag.min(attempt.sent - self.0.requests[attempt.request].at);
        }
        percentile(&mut lags, 0.99).unwrap_or(0.0)
    }

    /// Attempts whose connection was refused or broke.
    pub fn broken(&self) -> usize {
        self.attempts().iter().filter(|attempt| attempt.outcome == BROKEN).count()
    }

    fn now(&self) -> f64 {
        self.0.origin.elapsed().as_secs_f64()
    }

    async fn send(&self, request: &Request) -> Result<Reply> {
        let call = self.0.scenario.call(request);
        let clients = request.proxy.map_or(&self.0.direct, |proxy| &self.0.proxies[proxy]);
        let (id, job) = (request.id.to_string(), serde_json::to_string(&request.job)?);
        let answer_with = format!("content-type: {}", call.response_type());
        let fields = [(CLIENT_HEADER, &*id), (script::JOB, &job), (script::HEADER, &answer_with)];
        let mut message = get(&call.path_for(request.path_seed), &fields);
        *message.method_mut() = call.method().parse()?;
        if let Some(value) = call.request_type() {
            message.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(value));
            *message.body_mut() = if call.grpc { script::EMPTY_GRPC_MESSAGE } else { b"{}" }.into();
        }
        if call.grpc {
            message.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        }
        let client = if call.grpc { &clients.grpc } else { &clients.http1 };
        match call.upload {
            Some(_) => client.upload(message, Duration::from_secs_f64(request.upload)).await,
            None => client.send(message).await,
        }
    }

    async fn pursue(self, index: usize) {
        let request = &self.0.requests[index];
        let group = &self.0.scenario.groups[request.group];
        for attempts in 1.. {
            let sent = self.now();
            let patience = Duration::from_secs_f64(request.patience);
            let outcome = match timeout(patience, self.send(request)).await {
                Ok(Ok(reply)) if reply.headers.contains_key(SERVED) => {
                    Outcome::Answered(status(&reply))
                }
                // Envoy's route timeout: the upstream did get the request.
                Ok(Ok(reply)) if reply.status() == 504 => Outcome::TimedOut,
                Ok(Ok(_)) => Outcome::Rejected,
                Ok(Err(_)) => BROKEN,
                Err(_) => Outcome::TimedOut,
            };
            let attempt = Attempt { request: index, sent, ended: self.now(), outcome };
            self.0.attempts.lock().unwrap().push(attempt);
            let Some(gap) = group.retry_after(attempts, outcome) else {
                return;
            };
            sleep(Duration::from_secs_f64(gap)).await;
        }
    }
}

/// For gRPC, the HTTP status that its own stands for.
fn status(reply: &Reply) -> u16 {
    let Some(code) = reply.trailers.get("grpc-status").or(reply.headers.get("grpc-status")) else {
        return reply.status();
    };
    [200, 500].into_iter().find(|&status| code == grpc_status(status)).unwrap_or(503)
}
