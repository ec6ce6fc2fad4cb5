//! Open-loop load in the background, for tests that change conditions as they go.

use super::*;
use std::sync::{Arc, Mutex};
use tidegate_lab::{Client, model::percentile};
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};

/// Making up for a longer stall of the test would be a burst that it never meant to send.
const CATCH_UP: Duration = Duration::from_millis(50);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// A status, zero if there was none, and the latency.
type Answer = (u16, f64);

pub struct Flow {
    /// In the order sent; `None` while unanswered.
    answers: Arc<Mutex<Vec<Option<Answer>>>>,
    _sender: JoinSet<()>,
}

#[derive(Debug)]
pub struct Tally {
    pub sent: usize,
    /// Shares of the requests sent: answered 200, and refused with 429.
    pub served: f64,
    pub refused: f64,
    /// Requests that were neither.
    pub failed: usize,
    /// Of the requests served, in seconds.
    pub p95: f64,
}

impl Flow {
    pub(super) fn start(
        client: Client,
        rate: f64,
        call: impl Fn(usize) -> Call + Send + 'static,
    ) -> Self {
        let answers = Arc::<Mutex<Vec<_>>>::default();
        let log = answers.clone();
        let sender = async move {
            let mut due = Instant::now();
            let mut requests = JoinSet::new();
            for index in 0.. {
                sleep_until(due.into()).await;
                due = (due + Duration::from_secs_f64(1.0 / rate)).max(Instant::now() - CATCH_UP);
                log.lock().unwrap().push(None);
                let (client, request, log) = (client.clone(), call(index).request(), log.clone());
                requests.spawn(async move {
                    let sent = Instant::now();
                    let reply = timeout(CLIENT_TIMEOUT, client.send(request)).await;
                    let status = reply.ok().and_then(Result::ok).map_or(0, |reply| reply.status());
                    log.lock().unwrap()[index] = Some((status, sent.elapsed().as_secs_f64()));
                });
                while requests.try_join_next().is_some() {}
            }
        };
        Self { answers, _sender: JoinSet::from_iter([sender]) }
    }

    pub fn sent(&self) -> usize {
        self.answers.lock().unwrap().len()
    }

    /// What becomes of the requests sent in the next `seconds`.
    pub async fn next(&self, seconds: f64) -> Result<Tally> {
        let first = self.sent();
        pause(seconds).await;
        self.tally(first).await
    }

    pub async fn so_far(&self) -> Result<Tally> {
        self.tally(0).await
    }

    /// Waits for a second of traffic of which `holds` is true.
    pub async fn settles(&self, what: &str, holds: impl Fn(&Tally) -> bool) -> Result<Tally> {
        until(what, async || self.next(1.0).await, holds).await
    }

    async fn tally(&self, first: usize) -> Result<Tally> {
        let sent = first..self.sent();
        let read = async || {
            Ok(self.answers.lock().unwrap()[sent.clone()]
                .iter()
                .copied()
                .collect::<Option<Vec<Answer>>>())
        };
        let answers = until("answers", read, Option::is_some).await?.unwrap();
        let with = |code| answers.iter().filter(move |(status, _)| *status == code);
        let mut latencies: Vec<f64> = with(200).map(|(_, latency)| *latency).collect();
        let (sent, served, refused) = (answers.len(), latencies.len(), with(429).count());
        Ok(Tally {
            sent,
            served: served as f64 / sent as f64,
            refused: refused as f64 / sent as f64,
            failed: sent - served - refused,
            p95: percentile(&mut latencies, 0.95).unwrap_or(f64::INFINITY),
        })
    }
}
