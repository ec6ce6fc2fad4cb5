//! Envoy as the limiter's host.

use crate::abi;
use hashbrown::HashMap;
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;
use tidegate::host::{Call, Host, MetricId, MetricKind, Versioned};
use tidegate::units::Seconds;

#[derive(Default)]
pub struct Envoy {
    /// Every definition leaks an id in Envoy, so each name is defined once for the life of the VM.
    metrics: RefCell<HashMap<String, MetricId>>,
}

pub fn host() -> Rc<dyn Host> {
    thread_local!(static HOST: Rc<Envoy> = Rc::default());
    HOST.with(|host| host.clone())
}

impl Host for Envoy {
    fn get(&self, key: &[u8]) -> Option<Versioned> {
        abi::shared_data(key)
    }

    fn set(&self, key: &[u8], value: &[u8], cas: u32) -> bool {
        abi::set_shared_data(key, value, cas)
    }

    fn metric(&self, kind: MetricKind, name: &str) -> MetricId {
        let define = || abi::define_metric(u32::from(kind == MetricKind::Gauge), name);
        *self.metrics.borrow_mut().entry_ref(name).or_insert_with(define)
    }

    fn add(&self, metric: MetricId, amount: i64) {
        abi::increment_metric(metric, amount);
    }

    fn record(&self, gauge: MetricId, value: u64) {
        abi::record_metric(gauge, value);
    }

    fn read(&self, metric: MetricId) -> u64 {
        abi::metric(metric)
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        abi::property(path)
    }

    fn call(&self, call: &Call) -> Option<u32> {
        let headers =
            vec![(":method", call.method), (":path", &call.path), (":authority", &call.authority)];
        let body = Some(call.body.as_slice()).filter(|body| !body.is_empty());
        let timeout = Duration::from_millis((call.timeout.0 * 1e3) as u64);
        // Only the SDK's own call is routed back to a root. It handles each status Envoy returns.
        proxy_wasm::hostcalls::dispatch_http_call(&call.cluster, headers, body, Vec::new(), timeout)
            .ok()
    }

    fn doorbell(&self, name: u64) -> u32 {
        abi::register_queue(&format!("tidegate-{name:x}"))
    }

    fn ring(&self, doorbell: u32) {
        abi::enqueue(doorbell);
    }

    fn env(&self, name: &str) -> Option<Vec<u8>> {
        let environment = abi::environment();
        let mut entries = environment.split(|byte| *byte == 0);
        entries
            .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
            .map(Vec::from)
    }

    fn random(&self) -> u64 {
        abi::random()
    }

    fn wall_clock(&self) -> Seconds {
        abi::wall_clock()
    }
}
