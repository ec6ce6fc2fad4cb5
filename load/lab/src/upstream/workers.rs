//! Runs the model's workers and queue on the real clock.
//!
//! A thread of its own does the waiting, because tokio's timer rounds up to a millisecond.

use anyhow::Result;
use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};
use tidegate_model::{Kind, Service};
use tokio::sync::oneshot;

enum Message {
    Work(Kind, oneshot::Sender<u16>),
    Change(Service, u64, Instant),
}

/// The thread ends when this is dropped.
pub(super) struct Workers(Sender<Message>);

impl Workers {
    pub fn start(service: Service) -> Self {
        let (sender, messages) = channel();
        std::thread::spawn(move || run(service, messages));
        Self(sender)
    }

    /// The status of the answer. Dropping the future does not withdraw the work.
    pub async fn work(&self, kind: Kind) -> Result<u16> {
        let (reply, status) = oneshot::channel();
        let _ = self.0.send(Message::Work(kind, reply));
        Ok(status.await?)
    }

    pub fn change(&self, service: Service, seed: u64) {
        let _ = self.0.send(Message::Change(service, seed, Instant::now()));
    }
}

fn run(service: Service, messages: Receiver<Message>) {
    let mut model = tidegate_model::Upstream::new(service, 0);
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
            Ok(Message::Work(kind, reply)) => {
                model.arrive(origin.elapsed().as_secs_f64(), token, kind);
                unanswered.insert(token, (kind, reply));
            }
            // The queue carries over in order; work already begun starts again.
            Ok(Message::Change(service, seed, at)) => {
                (model, origin) = (tidegate_model::Upstream::new(service, seed), at);
                for (&token, &(kind, _)) in &unanswered {
                    model.arrive(0.0, token, kind);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        while let Some(answer) = model.poll(origin.elapsed().as_secs_f64()) {
            if let Some((_, reply)) = unanswered.remove(&answer.token) {
                let _ = reply.send(answer.status);
            }
        }
    }
}
