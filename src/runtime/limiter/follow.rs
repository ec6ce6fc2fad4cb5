//! Following an admitted request to its end.

use super::{HeaderList, Limiter, Stage, StreamId, shares};
use crate::admit::reply::quota_headers;
use crate::config::Dialect;
use crate::measure::last_frame::TAIL_BYTES;
use crate::measure::outcome::{self, Outcome};
use crate::request::Headers;
use crate::units::Seconds;

impl Limiter {
    /// Whether what else happens to the request is of any interest.
    pub fn follows(&self, id: StreamId) -> bool {
        self.streams.contains_key(&id) || self.bills.contains_key(&id)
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
        let outcome = outcome::of_headers(headers, stream.protocol, &*self.store.host);
        self.bill_response(id, headers, outcome, complete, now);
        let Some(stream) = self.streams.get(&id) else {
            return Vec::new();
        };
        let config = &self.classifier.config;
        // A quota that is not enforced is not advertised.
        let dialect = if config.shadow { Dialect::None } else { config.response.dialect };
        let told = stream.charge.with_policies(&self.classifier, |policies| {
            quota_headers::for_response(dialect, policies, headers)
        });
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
    fn reads_tail(&self, id: StreamId) -> bool {
        let stream = self.streams.get(&id).filter(|stream| stream.stage == Stage::Responding);
        stream.is_some_and(|stream| stream.protocol.last_frame().is_some())
    }

    /// How many bytes it needs to see, from the end of a response's chunk of this size.
    pub fn wanted(&self, id: StreamId, size: usize) -> usize {
        match self.bills.get(&id) {
            Some(bill) if bill.evidence.reads_response() => size,
            _ if self.reads_tail(id) => size.min(TAIL_BYTES),
            _ => 0,
        }
    }

    /// Takes the [wanted](Self::wanted) bytes of each chunk, even if they are none.
    pub fn body(&mut self, id: StreamId, wanted: &[u8], size: usize) {
        if let Some(bill) = self.bills.get_mut(&id) {
            bill.evidence.response_chunk(wanted, size);
        }
        if !wanted.is_empty() && self.reads_tail(id) {
            self.streams.get_mut(&id).into_iter().for_each(|stream| stream.tail.push(wanted));
        }
    }

    /// The response has ended: with these trailers, or with its body and none.
    pub fn trailers(&mut self, id: StreamId, trailers: Headers, now: Seconds) {
        let in_body = || self.streams.get(&id).and_then(|it| it.tail.outcome(it.protocol));
        let outcome = outcome::of_grpc_status(trailers).or_else(in_body).unwrap_or(Outcome::Served);
        self.bill_end(id, trailers, outcome, now);
        self.finish(id, outcome, now);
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
        if !self.keep_leg(id, now) {
            self.bill_cut(id, now);
        }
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
