//! How near to its quota of tokens a client with many streams comes, in real Envoys.

use anyhow::ensure;
use futures_util::future::try_join_all;
use http_body_util::BodyExt;
use std::cell::RefCell;
use std::net::SocketAddr;
use std::time::{Instant, SystemTime};
use tidegate_lab::config::{Bootstrap, MAIN};
use tidegate_lab::llm::{Llm, PROMPT_TOKENS, TOKEN_MS};
use tidegate_lab::{Connection, Protocol};
use tidegate_tests::completions::*;
use tidegate_tests::fleet::{self, Kind, Store};
use tidegate_tests::*;

/// One way of limiting, with a model of its own to count what is used.
struct Run {
    allowance: Allowance,
    model: Llm,
    envoys: Vec<tidegate_lab::Envoy>,
    /// It stands in for the proxies, if there are none.
    baseline: RefCell<ChargingAfterwards>,
    _store: Option<Store>,
}

impl Run {
    async fn start(allowance: Allowance, replicas: usize) -> Result<Self> {
        let model = Llm::start()?;
        let store = if replicas > 1 { Some(Store::start(Kind::Valkey).await?) } else { None };
        let config = if replicas > 1 { fleet::limiter } else { keyed }(allowance.config());
        let route = merge(config::route("/", UPSTREAM), json!({"route": {"timeout": "0s"}}));
        let listener = Listener::new(MAIN).filters([fleet::plugin(config).filter()]).route(route);
        let mut envoys = Vec::new();
        for _ in 0..replicas {
            let mut bootstrap = Bootstrap::default()
                .workers(2)
                .listener(listener.clone())
                .cluster(config::cluster(UPSTREAM, model.address()));
            if let Some(store) = &store {
                bootstrap = bootstrap.cluster(fleet::redis_cluster(store.address())?);
            }
            envoys.push(bootstrap.start().await?);
        }
        let baseline = RefCell::new(ChargingAfterwards::new(allowance));
        Ok(Self { allowance, model, envoys, baseline, _store: store })
    }

    async fn call(&self, seed: u64, began: Instant) -> Result<()> {
        let (mut random, now) = (fastrand::Rng::with_seed(seed), || began.elapsed().as_secs_f64());
        // Each caller's streams are the same in every run, however often it is refused.
        let mut streams = random.fork();
        let mut next = Completion::draw(&mut streams);
        pause(random.f64() * RETRY_SECONDS).await;
        while now() < MINUTES * 60.0 {
            let admitted = match random.choice(&self.envoys) {
                Some(envoy) => stream(envoy.address(MAIN), next).await?,
                None if !self.baseline.borrow_mut().admits(now()) => false,
                None => stream(self.model.address(), next).await?,
            };
            if admitted {
                let reported = next.aborted_at.map_or(PROMPT_TOKENS + next.tokens, |_| 0);
                self.baseline.borrow_mut().charge(reported, now());
                next = Completion::draw(&mut streams);
            }
            pause(random.f64() * 2.0 * RETRY_SECONDS).await;
        }
        Ok(())
    }
}

/// Says whether it was admitted.
async fn stream(address: SocketAddr, completion: Completion) -> Result<bool> {
    let pace = (TOKEN_SECONDS * 1e3).to_string();
    let call = by("ann").method("POST").to("/v1/chat/completions").with(TOKEN_MS, pace);
    let asked = json!({"max_tokens": completion.tokens, "stream": true, "stream_options": {"include_usage": true}});
    let mut connection = Connection::open(address, Protocol::Http1).await?;
    let response = connection.begin(call.request().map(|_| asked.to_string().into())).await?;
    if response.status() == 429 {
        return Ok(false);
    }
    ensure!(response.status() == 200, "the answer was {}", response.status());
    let (mut body, mut line_ends) = (response.into_body(), 0);
    while completion.aborted_at.is_none_or(|events| line_ends < 2 * events)
        && let Some(frame) = body.frame().await
    {
        line_ends +=
            frame?.data_ref().into_iter().flatten().filter(|it| **it == b'\n').count() as u64;
    }
    Ok(true)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut runs = Vec::new();
    for allowance in [Allowance::Rate, Allowance::Window] {
        for replicas in [0, 1, 3] {
            runs.push(Run::start(allowance, replicas).await?);
        }
    }
    pause(60.0 - SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64() % 60.0).await;
    let began = Instant::now();
    let callers =
        runs.iter().flat_map(|run| (0..CALLERS as u64).map(move |seed| run.call(seed, began)));
    try_join_all(callers).await?;
    for Run { allowance, model, envoys, .. } in &runs {
        let (used, quota) = (model.used(), allowance.quota());
        let how = match envoys.len() {
            0 => "charged afterwards".into(),
            count => format!("{count} Envoy"),
        };
        let error = 100.0 * (used as f64 / quota - 1.0);
        println!("{allowance:?}, {how}: {used} tokens of {quota}, {error:+.1}%");
        for envoy in envoys {
            envoy.ensure_tidegate_ran().await?;
        }
    }
    Ok(())
}
