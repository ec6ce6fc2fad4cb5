//! The seam between the simulator and a limiter.

use crate::model::{Call, Request};

/// Names one attempt at a request, from its headers to its end.
pub type Stream = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Forward,
    /// Until [`Proxy::resolved`] names the stream, or its client hangs up.
    Hold,
    /// The stream is over, and the proxy hears no more of it.
    Refuse,
}

/// A request as it reaches a proxy. Only the reference may look beyond what its headers would say.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub worker: usize,
    pub request: &'a Request,
    pub call: &'a Call,
    pub body_follows: bool,
}

/// One proxy process, with all its workers. `now` is seconds from the start of the run and
/// never goes back. A stream that is not refused ends in `response_end` or `hang_up`.
pub trait Proxy {
    fn request_headers(&mut self, now: f64, stream: Stream, arrival: Arrival) -> Decision;

    /// Only if a body follows, and not before the headers have been forwarded.
    fn request_complete(&mut self, _now: f64, _stream: Stream) -> Decision {
        Decision::Forward
    }

    fn response_headers(&mut self, _now: f64, _stream: Stream, _status: u16) {}

    fn response_end(&mut self, now: f64, stream: Stream, status: u16);

    /// The client left: while held, sending, waiting or reading.
    fn hang_up(&mut self, now: f64, stream: Stream);

    /// The request left its pool, even if its client has gone. Only the reference may use this.
    fn work_done(&mut self, _now: f64, _stream: Stream) {}

    /// Held streams whose wait is over. Asked after every call.
    fn resolved(&mut self) -> Vec<(Stream, Decision)> {
        Vec::new()
    }

    /// Asked after every call.
    fn next_tick(&self) -> f64 {
        f64::INFINITY
    }

    fn tick(&mut self, _now: f64) {}

    /// Its state on one line, for traces.
    fn describe(&self) -> String;
}
