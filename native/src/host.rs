//! Envoy's process as the limiter's host. Each root has one of its own.

use crate::abi::{Port, Request};
use crate::clock::{self, Alarm};
use crate::metrics::Series;
use crate::{property, shared_data};
use foldhash::HashMap;
use std::cell::{Cell, RefCell};
use std::os::unix::ffi::OsStringExt;
use std::rc::Rc;
use std::time::UNIX_EPOCH;
use tidegate::host::{Call, Host, MetricId, MetricKind, Versioned};
use tidegate::units::{Seconds, seconds};

#[derive(Default)]
pub struct Process {
    alarm: Alarm,
    /// Set while a hook of that request runs.
    pub request: Cell<Option<Request>>,
    /// Set while a hook of that config runs on the main thread.
    pub port: Cell<Option<Port>>,
    /// The calls that await a reply: each one's token, and Envoy's name for it.
    pub calls: RefCell<Vec<(u32, Port, u64)>>,
    last_token: Cell<u32>,
    metric_ids: RefCell<HashMap<String, MetricId>>,
    series: RefCell<Vec<Option<&'static Series>>>,
    properties: property::Reader,
}

impl Process {
    pub fn new(alarm: Alarm) -> Rc<Self> {
        Rc::new(Self { alarm, ..Self::default() })
    }

    fn series(&self, id: MetricId) -> Option<&'static Series> {
        *self.series.borrow().get(id as usize)?
    }
}

impl Host for Process {
    fn get(&self, key: &[u8]) -> Option<Versioned> {
        shared_data::get(key)
    }

    fn set(&self, key: &[u8], value: &[u8], cas: u32) -> bool {
        shared_data::set(key, value, cas)
    }

    fn metric(&self, _: MetricKind, name: &str) -> MetricId {
        let (mut ids, mut series) = (self.metric_ids.borrow_mut(), self.series.borrow_mut());
        ids.get(name).copied().unwrap_or_else(|| {
            let id = series.len() as MetricId;
            series.push(Series::named(name));
            ids.insert(name.into(), id);
            id
        })
    }

    fn add(&self, metric: MetricId, amount: i64) {
        self.series(metric).into_iter().for_each(|series| series.add(amount));
    }

    fn record(&self, gauge: MetricId, value: u64) {
        self.series(gauge).into_iter().for_each(|series| series.set(value));
    }

    fn read(&self, metric: MetricId) -> u64 {
        self.series(metric).map_or(0, Series::get)
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        self.properties.read(self.request.get()?, path)
    }

    fn call(&self, call: &Call) -> Option<u32> {
        let port = self.port.get()?;
        let (id, token) = (port.call(call)?, self.last_token.get().wrapping_add(1));
        self.last_token.set(token);
        self.calls.borrow_mut().push((token, port, id));
        Some(token)
    }

    fn doorbell(&self, _: u64) -> u32 {
        self.alarm
    }

    fn ring(&self, doorbell: u32) {
        clock::set(doorbell, Seconds::ZERO);
    }

    fn env(&self, name: &str) -> Option<Vec<u8>> {
        std::env::var_os(name).map(OsStringExt::into_vec)
    }

    #[allow(clippy::expect_used, reason = "a secret must not be made of anything less")]
    fn random(&self) -> u64 {
        getrandom::u64().expect("the kernel gives random bytes")
    }

    fn wall_clock(&self) -> Seconds {
        seconds(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64())
    }
}
