//! Following an admitted request to its end.

use super::{HeaderList, Limiter, Stage, StreamId, shares};
use crate::admit::reply::quota_headers;
use crate::config::Dialect;
use crate::measure::outcome::{self, Outcome};
use crate::request::Headers;
use crate::units::Seconds;

impl Limiter {
    /// Whether what else happens to the request is of any interest.
    pub fn follows(&self, id: StreamId) -> bool {
        self.streams.contains_key(&id)
    }

    /// The request's body has ended, so the upstream's time begins.
    pub fn uploaded(&mut self, id: StreamId, now: Seconds) {
        if let Some(gate) = self.streams.get(&id).and_then(|stream| self.gates.get(stream.gate)) {
            gate.flights.uploaded(id, now);
            gate.report_places(now);
        }
    }

    /// Takes note of the response, and returns the headers to set on it. `complete` is false if a
    /// body follows.
    pub fn response(
        &mut self,
        id: StreamId,
        headers: Headers,
        complete: bool,
        now: Seconds,
    ) -> HeaderList {
        let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.stage == Stage::Sent)
        else {
            return Vec::new();
        };
        stream.stage = Stage::Responding;
        let config = &self.classifier.config;
        // A quota that is not enforced is not advertised.
        let dialect = if config.shadow { Dialect::None } else { config.response.dialect };
        let told = stream.charge.with_policies(&self.classifier, |policies| {
            quota_headers::for_response(dialect, policies, headers)
        });
        let outcome = outcome::of_headers(headers, stream.protocol, &*self.store.host);
        // With its length known the body has been made, and what is left is the client's reading.
        let open_ended =
            || headers.get("content-length").is_none() && headers.get(":status") != Some(b"101");
        let streams =
            !complete && outcome.is_none_or(|outcome| outcome == Outcome::Served && open_ended());
        match self.gates.get(stream.gate) {
            Some(gate) if streams => {
                gate.flights.streaming(id, outcome, now);
                gate.report_places(now);
            }
            _ => self.finish(id, outcome.unwrap_or(Outcome::Served), now),
        }
        told
    }

    /// Whether the response's body will say how the call went.
    pub fn reads_body(&self, id: StreamId) -> bool {
        let stream = self.streams.get(&id).filter(|stream| stream.stage == Stage::Responding);
        stream.is_some_and(|stream| stream.protocol.last_frame().is_some())
    }

    /// Takes a chunk of a body that it reads, or that chunk's end.
    pub fn body(&mut self, id: StreamId, chunk: &[u8], complete: bool, now: Seconds) {
        self.streams.get_mut(&id).into_iter().for_each(|stream| stream.tail.push(chunk));
        if complete {
            self.trailers(id, Headers(&[]), now);
        }
    }

    pub fn trailers(&mut self, id: StreamId, trailers: Headers, now: Seconds) {
        let in_body = || self.streams.get(&id).and_then(|it| it.tail.outcome(it.protocol));
        let outcome = outcome::of_grpc_status(trailers).or_else(in_body);
        self.finish(id, outcome.unwrap_or(Outcome::Served), now);
    }

    /// The upstream is done with the request.
    fn finish(&mut self, id: StreamId, outcome: Outcome, now: Seconds) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        let Some(gate) = self.gates.get(stream.gate) else {
            return;
        };
        if let Some(flight) = gate.flights.finish(id, outcome, now) {
            let (ticket, work) = (&stream.ticket, flight.work(now));
            if let Some(queue) = flight.profile.bound() {
                shares::bill(&mut self.table, gate, queue, ticket, work - stream.billed, now);
            }
            gate.report_places(now);
            self.heavy_clients.count_time(ticket.applicant.client, work);
            self.heavy_endpoints.count_time(ticket.profile.endpoint.into(), work);
        }
        stream.stage = Stage::Finished;
        if !stream.charges().any(|charge| charge.holds_a_place()) {
            self.streams.remove(&id);
        }
    }

    /// The request is over, however it ended.
    pub fn end(&mut self, id: StreamId, now: Seconds) {
        match self.streams.get(&id).map(|stream| (stream.stage, stream.protocol.ends_with_status()))
        {
            Some((Stage::Sent, _)) => {
                self.finish(id, outcome::of_no_response(&*self.store.host), now)
            }
            Some((Stage::Responding, true)) => {
                self.finish(id, outcome::of_unfinished_response(&*self.store.host), now)
            }
            Some((Stage::Responding, false)) => self.finish(id, Outcome::Abandoned, now),
            Some((Stage::Waiting | Stage::Finished, _)) | None => {}
        }
        let Some(mut stream) = self.streams.remove(&id) else {
            return;
        };
        if let Some(gate) = self.gates.get(stream.gate).filter(|_| stream.stage == Stage::Waiting) {
            gate.withdraw(id, now);
            stream.charges().for_each(|charge| charge.refund(&mut self.table, now));
        }
        stream.charges().for_each(|charge| charge.release(&mut self.table, now));
    }
}
