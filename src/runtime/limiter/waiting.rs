//! This worker's requests in the smoothing queue.

use super::{Action, Decision, Limiter, Reason, Ruling, admission};
use crate::admit::gate::Verdict;
use crate::admit::gate::traffic::StreamId;
use crate::host::Seconds;

impl Limiter {
    pub fn is_queueing(&self) -> bool {
        !self.queued.is_empty()
    }

    /// The queued requests whose wait is over.
    pub fn poll_queue(&mut self, now: Seconds) -> Vec<(StreamId, Action)> {
        let mut resolved = Vec::new();
        let streams = self.queued.iter().filter_map(|id| self.streams.get(id));
        let mut unpolled: Vec<_> =
            streams.map(|stream| (stream.lane, stream.admission.arrival)).collect();
        while let Some(&(index, _)) = unpolled.first() {
            let in_lane = unpolled.extract_if(.., |(lane, _)| *lane == index);
            let waiting: Vec<_> = in_lane.map(|(_, arrival)| arrival).collect();
            let Some(lane) = self.lanes.get(index) else {
                continue;
            };
            for (arrival, verdict) in waiting.iter().zip(lane.poll_queue(&waiting, now)) {
                if verdict != Verdict::Wait {
                    let action = self.dequeue(arrival.stream, verdict, now);
                    resolved.extend(action.map(|action| (arrival.stream, action)));
                }
            }
        }
        resolved
    }

    fn dequeue(&mut self, id: StreamId, verdict: Verdict, now: Seconds) -> Option<Action> {
        self.queued.retain(|queued| *queued != id);
        let mut stream = self.streams.remove(&id)?;
        if let Err(refusal) = admission::accept(verdict) {
            stream.charges().for_each(|charge| charge.refund(&mut self.table, now));
            return Some(self.reject(&stream, refusal));
        }
        stream.admission.report(self.fleet.as_mut(), None, now);
        stream.flight = Some(self.lanes.get(stream.lane)?.start(&stream.admission.arrival, now));
        let ruling = match stream.ruling {
            Ruling::PLAIN => Ruling(Decision::Admitted, Reason::Queued),
            shadowed => shadowed,
        };
        let action = self.proceed(stream.rule, ruling);
        self.streams.insert(id, stream);
        Some(action)
    }
}
