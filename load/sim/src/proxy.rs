//! The seam between the simulator and a limiter.

/// One proxy process, with all its workers. `now` is seconds from the start of the run and
/// never goes back.
pub trait Proxy {
    /// What the proxy keeps with an admitted request.
    type Ticket;

    /// Admits a request, or rejects it with `None`.
    fn request(&mut self, now: f64, worker: usize, client: u64, path: &str)
    -> Option<Self::Ticket>;

    /// Called once for every ticket, on the worker that issued it.
    fn finish(&mut self, now: f64, worker: usize, ticket: Self::Ticket, end: End);

    /// How often each worker ticks, if at all. Asked again after every tick.
    fn tick_period(&self) -> Option<f64> {
        None
    }

    fn tick(&mut self, _now: f64, _worker: usize) {}

    /// The rate it would admit at most, if it has one.
    fn ceiling(&self) -> Option<f64>;

    /// Its state on one line, for traces.
    fn describe(&self) -> String;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Status(u16),
    /// The client gave up waiting.
    Abandoned,
}
