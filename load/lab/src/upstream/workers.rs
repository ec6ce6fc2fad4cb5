//! Runs the model's workers and queue on the real clock.
//!
//! A thread of its own does the waiting, because tokio's timer rounds up to a millisecond.

use crate::model::{Job, Pool, Stage};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

enum Message {
    Work(Option<Job>, UnboundedSender<u16>),
    Change(Vec<Pool>, u64, Instant),
}

/// Gives its status twice: when its headers are due, and when it ends.
pub(super) struct Answer(UnboundedReceiver<u16>);

impl Answer {
    pub async fn next(&mut self) -> Result<u16> {
        self.0.recv().await.context("the workers have stopped")
    }
}

/// The thread ends when this is dropped.
pub(super) struct Workers(Sender<Message>);

impl Workers {
    pub fn start(pools: Vec<Pool>) -> Self {
        let (sender, messages) = channel();
        std::thread::spawn(move || run(pools, messages));
        Self(sender)
    }

    /// With no `job`, does a usual one. Dropping the answer does not withdraw the work.
    pub fn work(&self, job: Option<Job>) -> Answer {
        let (reply, answer) = unbounded_channel();
        let _ = self.0.send(Message::Work(job, reply));
        Answer(answer)
    }

    pub fn change(&self, pools: Vec<Pool>, seed: u64) {
        let _ = self.0.send(Message::Change(pools, seed, Instant::now()));
    }
}

fn run(pools: Vec<Pool>, messages: Receiver<Message>) {
    let mut model = crate::model::Upstream::new(&pools, 0);
    let mut origin = Instant::now();
    let mut unanswered = BTreeMap::new();
    for token in 0.. {
        let message = match model.next_event() {
            Some(at) => {
                messages.recv_timeout(Duration::from_secs_f64(at).saturating_sub(origin.elapsed()))
            }
            None => messages.recv().map_err(Into::into),
        };
        match message {
            Ok(Message::Work(job, reply)) => {
                let job = job.unwrap_or_else(|| Job::usual(token as u64));
                model.arrive(origin.elapsed().as_secs_f64(), token, job);
                unanswered.insert(token, (job, reply));
            }
            // The queue carries over in order; work already begun starts again.
            Ok(Message::Change(pools, seed, at)) => {
                (model, origin) = (crate::model::Upstream::new(&pools, seed), at);
                for (&token, &(job, _)) in &unanswered {
                    model.arrive(0.0, token, job);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        while let Some(answer) = model.poll(origin.elapsed().as_secs_f64()) {
            if let Some((_, reply)) = unanswered.get(&answer.token)
                && answer.stage != Stage::WorkDone
            {
                let _ = reply.send(answer.status);
            }
            if answer.stage == Stage::End {
                unanswered.remove(&answer.token);
            }
        }
    }
}
