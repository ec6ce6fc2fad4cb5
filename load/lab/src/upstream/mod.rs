//! The service behind Envoy.

pub mod script;
mod settings;
mod workers;

pub use settings::Settings;

use crate::model::Pool;
use crate::{Body, Server, whole};
use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONNECTION, HeaderValue, UPGRADE};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use script::{Phase, Script};
use std::future::ready;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::sleep;
use workers::Workers;

/// Speaks HTTP/1.1 and h2c, obeys the headers in [`script`], and echoes after any upgrade.
/// It stops when dropped.
pub struct Upstream {
    server: Server,
    state: Arc<State>,
}

/// A response header that tells the workers' answers from the proxy's own.
pub const SERVED: &str = "x-lab-served";

#[derive(Default)]
struct State {
    /// Absent until the upstream is given a capacity.
    workers: OnceLock<Workers>,
    received: AtomicU64,
    paused: AtomicU64,
    release: Notify,
}

impl Upstream {
    /// Answers at once, with no limit on capacity until [`Self::set`] or [`Self::play`].
    pub fn instant() -> Result<Self> {
        Self::listen(Server::ANY_LOOPBACK_PORT)
    }

    /// Has workers and a queue.
    pub fn modelled(settings: Settings) -> Result<Self> {
        let upstream = Self::instant()?;
        upstream.set(settings)?;
        Ok(upstream)
    }

    /// As [`Self::instant`], at a chosen address.
    pub fn listen(address: SocketAddr) -> Result<Self> {
        let state = Arc::new(State::default());
        let shared = state.clone();
        let server = Server::start(address, move |request| answer(shared.clone(), request))?;
        Ok(Self { server, state })
    }

    /// Changes latency, capacity and errors from now on. The queue carries over.
    pub fn set(&self, settings: Settings) -> Result<()> {
        self.state.play(settings.pools()?, 0);
        Ok(())
    }

    /// Follows `pools`, whose time zero is now.
    pub fn play(&self, pools: Vec<Pool>, seed: u64) {
        self.state.play(pools, seed);
    }

    /// Serves [`Self::set`] over HTTP: PUT [`Settings`] as JSON; fields left out return to their defaults.
    pub fn control(&self, address: SocketAddr) -> Result<Server> {
        let state = self.state.clone();
        Server::start(address, move |request| {
            let state = state.clone();
            async move {
                Ok(match state.obey(request).await {
                    Ok(settings) => {
                        whole(StatusCode::OK, format!("{}\n", serde_json::json!(settings)))
                    }
                    Err(error) => whole(StatusCode::BAD_REQUEST, format!("{error}\n")),
                })
            }
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// Requests that have arrived so far.
    pub fn received(&self) -> u64 {
        self.state.received.load(Relaxed)
    }

    /// Requests now stopped by [`script::PAUSE`].
    pub fn paused(&self) -> u64 {
        self.state.paused.load(Relaxed)
    }

    /// Lets every request that is now paused go on.
    pub fn release(&self) {
        self.state.release.notify_waiters();
    }
}

impl State {
    fn play(&self, pools: Vec<Pool>, seed: u64) {
        self.workers.get_or_init(|| Workers::start(pools.clone())).change(pools, seed);
    }

    async fn obey(&self, request: Request<Incoming>) -> Result<Settings> {
        ensure!(request.method() == Method::PUT, "PUT the settings as JSON");
        let body = Limited::new(request.into_body(), 4096)
            .collect()
            .await
            .map_err(anyhow::Error::from_boxed)?;
        let settings: Settings = serde_json::from_slice(&body.to_bytes())?;
        self.play(settings.pools()?, 0);
        Ok(settings)
    }

    async fn pass(&self, script: &Script, phase: Phase, delay: Option<Duration>) -> Result<()> {
        if let Some(delay) = delay {
            sleep(delay).await;
        }
        if script.pause == Some(phase) {
            let released = self.release.notified();
            self.paused.fetch_add(1, Relaxed);
            let _counted = scopeguard::guard((), |()| _ = self.paused.fetch_sub(1, Relaxed));
            released.await;
        }
        ensure!(script.reset != Some(phase), "reset on request");
        Ok(())
    }
}

async fn answer(state: Arc<State>, mut request: Request<Incoming>) -> Result<Response<Body>> {
    state.received.fetch_add(1, Relaxed);
    if let Some(protocol) = request.headers().get(UPGRADE).cloned() {
        return Ok(upgrade(request, protocol));
    }
    let mut script = match Script::read(request.headers()) {
        Ok(script) => script,
        Err(error) => return Ok(whole(StatusCode::BAD_REQUEST, format!("{error}\n"))),
    };
    while request.body_mut().frame().await.transpose()?.is_some() {}
    let mut status = script.status.unwrap_or(StatusCode::OK);
    let mut unfinished = None;
    if let Some(workers) = state.workers.get().filter(|_| script.needs_worker()) {
        let mut answer = workers.work(script.job);
        status = answer.next().await?.try_into()?;
        let lasts = script.job.is_some_and(|job| job.body != crate::model::Body::Whole);
        unfinished = lasts.then_some(answer);
        if script.job.is_some() && script.is_grpc() {
            script.end_grpc(std::mem::take(&mut status));
        }
        script.headers.insert(SERVED, HeaderValue::from_static("1"));
    }
    state.pass(&script, Phase::Headers, script.hold).await?;

    let (headers, body) = (std::mem::take(&mut script.headers), std::mem::take(&mut script.body));
    let mut response = whole(status, body.clone());
    *response.headers_mut() = headers;
    if script.streams() || unfinished.is_some() {
        let end = async move {
            // Lets hyper flush the headers before a reset.
            tokio::task::yield_now().await;
            if let Some(mut answer) = unfinished {
                answer.next().await?;
            }
            state.pass(&script, Phase::Body, script.stream).await?;
            Ok((!script.trailers.is_empty()).then(|| Frame::trailers(script.trailers)))
        };
        let end = stream::once(end).filter_map(|frame: Result<_>| ready(frame.transpose()));
        let frames = stream::iter([Ok(Frame::data(body.into()))]).chain(end);
        *response.body_mut() = StreamBody::new(frames).boxed_unsync();
    }
    Ok(response)
}

fn upgrade(request: Request<Incoming>, protocol: HeaderValue) -> Response<Body> {
    tokio::spawn(async move {
        let (mut reader, mut writer) =
            tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await?));
        anyhow::Ok(tokio::io::copy(&mut reader, &mut writer).await?)
    });
    let mut response = whole(StatusCode::SWITCHING_PROTOCOLS, "");
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
    response.headers_mut().insert(UPGRADE, protocol);
    response
}
