//! Following an admitted request to its end.

use super::{HeaderList, Limiter};
use crate::admit::gate::traffic::StreamId;
use crate::admit::reply::quota_headers;
use crate::host::Seconds;
use crate::measure::outcome::{self, Outcome};
use crate::request::Headers;

impl Limiter {
    /// Whether the request's response is of any interest.
    pub fn follows(&self, id: StreamId) -> bool {
        self.streams.contains_key(&id)
    }

    /// Takes note of the response, and returns the headers to put on it.
    pub fn response(&mut self, id: StreamId, headers: Headers, now: Seconds) -> HeaderList {
        let Some(stream) = self.streams.get_mut(&id) else {
            return Vec::new();
        };
        stream.responding = true;
        let (config, windows) = (&self.classifier.config, &stream.admission.quota.windows);
        // A quota that is not enforced is not advertised.
        let silent =
            windows.is_empty() || config.shadow || quota_headers::shared_cache_may_store(headers);
        let (policy, cost) =
            (self.classifier.rule_name(stream.quota_rule), stream.admission.arrival.claim.cost);
        let told = if silent {
            Vec::new()
        } else {
            quota_headers::describe(config.response.dialect, policy, windows, cost)
        };
        if let Some(outcome) = outcome::of_headers(headers, stream.grpc, &*self.store.host) {
            self.finish(id, outcome, now);
        }
        told
    }

    pub fn trailers(&mut self, id: StreamId, trailers: Headers, now: Seconds) {
        let outcome = outcome::of_grpc_status(trailers).unwrap_or(Outcome::Served);
        self.finish(id, outcome, now);
    }

    fn finish(&mut self, id: StreamId, outcome: Outcome, now: Seconds) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let Some((flight, lane)) = stream.flight.take().zip(self.lanes.get(stream.lane)) else {
            return;
        };
        lane.finish(id, &flight, outcome, now);
        if stream.charges().all(|charge| charge.quota.in_flight.is_none()) {
            self.streams.remove(&id);
        }
    }

    /// The request is over, however it ended.
    pub fn end(&mut self, id: StreamId, now: Seconds) {
        let Some(mut stream) = self.streams.remove(&id) else {
            return;
        };
        let Some(lane) = self.lanes.get(stream.lane) else {
            return;
        };
        if let Some(flight) = &stream.flight {
            let outcome = match stream.responding {
                true => outcome::of_unfinished_response(&*self.store.host),
                false => Outcome::Abandoned,
            };
            lane.finish(id, flight, outcome, now);
        } else if let Some(place) = self.queued.iter().position(|queued| *queued == id) {
            self.queued.remove(place);
            lane.leave_queue(id, now);
            stream.charges().for_each(|charge| charge.refund(&mut self.table, now));
        }
        stream.charges().for_each(|charge| charge.release(&mut self.table, now));
    }
}
