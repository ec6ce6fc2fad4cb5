//! With no sandbox a panic would end Envoy, so each is caught, and counted as a fault.

use crate::host::Process;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The label of a fault that belongs to the whole proxy.
pub const NO_ONE_LIMITER: &str = "all";

thread_local! {
    static PLACE: Cell<String> = Cell::default();
}

/// In place of the usual message, which could repeat a client's key, and once for every request.
pub fn note_places_of_panics() {
    std::panic::set_hook(Box::new(|panic| {
        _ = PLACE.try_with(|place| {
            place.set(panic.location().map(ToString::to_string).unwrap_or_default())
        });
    }));
}

/// `None` if `work` panicked. What it had changed by then stays, so that one request cannot reset
/// the limiter for all others.
pub fn run<R>(limiter: &str, work: impl FnOnce() -> R) -> Option<R> {
    let result = catch_unwind(AssertUnwindSafe(work)).ok();
    if result.is_none() {
        _ = catch_unwind(|| tidegate::count_panic(Process::new(0), limiter, &PLACE.take()));
    }
    result
}

/// For work that belongs to no one limiter.
pub fn hook<R: Default>(work: impl FnOnce() -> R) -> R {
    run(NO_ONE_LIMITER, work).unwrap_or_default()
}
