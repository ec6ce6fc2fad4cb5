//! Envoy's callbacks in the limiter's terms.

use crate::abi::{Bytes, Header, Port, Request, SchedulerPointer, Slice, callbacks};
use crate::{clock, guard};
use std::io::Write;
use tidegate::host::{Call, MetricKind};

#[derive(Clone, Copy)]
pub enum HeaderMap {
    Request = 0,
    Response = 2,
    Trailers = 3,
}

#[derive(Clone, Copy)]
pub enum Body {
    Request = 0,
    Response = 2,
}

/// Says whether this Envoy can be served. `callbacks` names the first one that it lacks.
pub fn start(callbacks: Result<(), &str>) -> bool {
    let problem = match callbacks {
        Err(missing) => Some(format!(
            "libtidegate.so needs Envoy 1.39 or later, and this one lacks the callback {missing}; use tidegate.wasm"
        )),
        Ok(()) => clock::start().err().map(|error| format!("cannot start a thread: {error}")),
    };
    if let Some(problem) = &problem {
        // An older Envoy's log callback has another signature.
        _ = writeln!(std::io::stderr(), "tidegate: {problem}");
        return false;
    }
    _ = log::set_logger(&EnvoyLog);
    log::set_max_level(log::LevelFilter::Info);
    guard::note_places_of_panics();
    true
}

struct EnvoyLog;

impl log::Log for EnvoyLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        // Envoy counts up from trace, and `log` down to it.
        let level = log::Level::Trace as u32 - record.level() as u32;
        (callbacks().log)(level, text(&record.args().to_string()));
    }

    fn flush(&self) {}
}

/// Only on the main thread.
pub fn worker_count() -> usize {
    (callbacks().get_concurrency)().max(1) as usize
}

fn text(text: &str) -> Bytes<'_> {
    Slice::of(text.as_bytes())
}

fn header_list(headers: &[(impl AsRef<str>, impl AsRef<str>)]) -> Vec<Header<'_>> {
    headers.iter().map(|(name, value)| Header(text(name.as_ref()), text(value.as_ref()))).collect()
}

/// Has Envoy call a `scheduled` hook on its own thread, unless the request or config is gone.
pub struct Scheduler {
    pointer: SchedulerPointer,
    commit: extern "C" fn(SchedulerPointer, u64),
    delete: extern "C" fn(SchedulerPointer),
}

impl Scheduler {
    pub fn commit(&self) {
        (self.commit)(self.pointer, 0);
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        (self.delete)(self.pointer);
    }
}

impl Request {
    pub fn worker(self) -> usize {
        (callbacks().http_filter_get_worker_index)(self) as usize
    }

    pub fn scheduler(self) -> Scheduler {
        Scheduler {
            pointer: (callbacks().http_filter_scheduler_new)(self),
            commit: callbacks().http_filter_scheduler_commit,
            delete: callbacks().http_filter_scheduler_delete,
        }
    }

    pub fn headers(&self, map: HeaderMap) -> Vec<(&[u8], &[u8])> {
        let headers = self.header_list(map as u32).into_iter();
        headers.map(|Header(name, value)| (name.get(), value.get())).collect()
    }

    pub fn set_header(self, map: HeaderMap, name: &str, value: &str) {
        (callbacks().http_set_header)(self, map as u32, text(name), text(value));
    }

    /// For a name that the response lacks. To replace one, Envoy first indexes the whole map.
    pub fn add_response_header(self, name: &str, value: &str) {
        (callbacks().http_add_header)(self, HeaderMap::Response as u32, text(name), text(value));
    }

    /// The size of the chunk that the current hook was called for.
    pub fn chunk_size(self, body: Body) -> usize {
        (callbacks().http_get_body_size)(self, body as u32)
    }

    /// That chunk, from `start` on.
    pub fn chunk(self, body: Body, mut start: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        for part in self.chunk_list(body as u32).iter().map(Slice::get) {
            bytes.extend_from_slice(part.get(start..).unwrap_or_default());
            start = start.saturating_sub(part.len());
        }
        bytes
    }

    pub fn set_filter_state(self, name: &str, value: &str) {
        (callbacks().http_set_filter_state_bytes)(self, text(name), text(value));
    }

    /// Envoy may call other hooks before this returns, so no lock may be held.
    pub fn resume(self) {
        (callbacks().http_filter_continue_decoding)(self);
    }

    /// As for [`Self::resume`]. A gRPC status goes in `headers`.
    pub fn respond(
        self,
        status: u16,
        details: &str,
        headers: &[(impl AsRef<str>, impl AsRef<str>)],
        body: &[u8],
    ) {
        let headers = header_list(headers);
        let (headers, body) = (Slice::of(&headers), Slice::of(body));
        (callbacks().http_send_response)(self, status.into(), headers, body, text(details));
    }
}

impl Port {
    pub fn scheduler(self) -> Scheduler {
        Scheduler {
            pointer: (callbacks().http_filter_config_scheduler_new)(self),
            commit: callbacks().http_filter_config_scheduler_commit,
            delete: callbacks().http_filter_config_scheduler_delete,
        }
    }

    /// Only while the config is being made.
    pub fn define_metric(self, kind: MetricKind, name: &str, labels: &[&str]) -> usize {
        let define = match kind {
            MetricKind::Counter => callbacks().http_filter_config_define_counter,
            MetricKind::Gauge => callbacks().http_filter_config_define_gauge,
        };
        let (labels, mut id) = (Vec::from_iter(labels.iter().copied().map(text)), 0);
        define(self, text(name), Slice::of(&labels), &mut id);
        id
    }

    /// Adds to a counter, or sets a gauge.
    pub fn record(self, kind: MetricKind, id: usize, labels: &[String], value: u64) {
        let record = match kind {
            MetricKind::Counter => callbacks().http_filter_config_increment_counter,
            MetricKind::Gauge => callbacks().http_filter_config_set_gauge,
        };
        let labels = Vec::from_iter(labels.iter().map(|label| text(label)));
        record(self, id, Slice::of(&labels), value);
    }

    /// Only on the main thread. Returns the id that the reply will carry.
    pub fn call(self, call: &Call) -> Option<u64> {
        let headers =
            [(":method", call.method), (":path", &call.path), (":authority", &call.authority)];
        let (headers, mut id) = (header_list(&headers), 0);
        let failure = (callbacks().http_filter_config_http_callout)(
            self,
            &mut id,
            text(&call.cluster),
            Slice::of(&headers),
            Slice::of(&call.body),
            (call.timeout.0 * 1e3) as u64,
        );
        (failure == 0).then_some(id)
    }
}
