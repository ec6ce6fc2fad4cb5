//! A host in memory, for tests and simulations.

use crate::host::{Call, Host, MetricId, MetricKind, Versioned};
use crate::units::Seconds;
use hashbrown::HashMap;
use siphasher::sip::SipHasher13;
use std::cell::{Cell, RefCell};

type Hook = Box<dyn FnMut()>;

#[derive(Default)]
pub struct MemoryHost {
    pub data: RefCell<HashMap<Vec<u8>, Versioned>>,
    pub properties: RefCell<HashMap<Vec<u8>, Vec<u8>>>,
    pub env: RefCell<HashMap<String, Vec<u8>>>,
    /// Calls made so far. A call's token is its index.
    pub calls: RefCell<Vec<Call>>,
    pub wall_clock: Cell<Seconds>,
    pub seed: Cell<u64>,
    /// Each `set` first runs the last of these, which lets a test lose it a race.
    pub before_set: RefCell<Vec<Hook>>,
    /// The doorbells that have been rung and not yet answered, each with the time on `wall_clock`.
    pub rung: RefCell<Vec<(u32, Seconds)>>,
    doorbells: Cell<u32>,
    metrics: RefCell<Vec<(String, u64)>>,
    metric_ids: RefCell<HashMap<String, MetricId>>,
    last_cas: Cell<u32>,
}

impl MemoryHost {
    /// The sum of the metrics whose names contain `part`.
    pub fn sum(&self, part: &str) -> u64 {
        let metrics = self.metrics.borrow();
        metrics.iter().filter(|(name, _)| name.contains(part)).map(|(_, value)| value).sum()
    }

    pub fn metric_count(&self) -> usize {
        self.metrics.borrow().len()
    }

    pub fn stored_bytes(&self) -> usize {
        self.data.borrow().iter().map(|(key, (value, _))| key.len() + value.len()).sum()
    }
}

impl Host for MemoryHost {
    fn get(&self, key: &[u8]) -> Option<Versioned> {
        self.data.borrow().get(key).cloned()
    }

    fn set(&self, key: &[u8], value: &[u8], cas: u32) -> bool {
        let hook = self.before_set.borrow_mut().pop();
        if let Some(mut hook) = hook {
            hook();
        }
        let mut data = self.data.borrow_mut();
        let stored = data.entry_ref(key).or_insert((Vec::new(), cas));
        if stored.1 != cas {
            return false;
        }
        self.last_cas.set(self.last_cas.get() + 1);
        *stored = (value.to_vec(), self.last_cas.get());
        true
    }

    fn metric(&self, _: MetricKind, name: &str) -> MetricId {
        let mut metrics = self.metrics.borrow_mut();
        *self.metric_ids.borrow_mut().entry_ref(name).or_insert_with(|| {
            let is_listed = crate::metric_families::split(name).is_some();
            assert!(is_listed, "add {name} to src/metric_families.rs, for the native build");
            metrics.push((name.into(), 0));
            metrics.len() as MetricId - 1
        })
    }

    fn add(&self, metric: MetricId, amount: i64) {
        self.record(metric, self.read(metric).wrapping_add_signed(amount));
    }

    fn record(&self, gauge: MetricId, value: u64) {
        if let Some(metric) = self.metrics.borrow_mut().get_mut(gauge as usize) {
            metric.1 = value;
        }
    }

    fn read(&self, metric: MetricId) -> u64 {
        self.metrics.borrow().get(metric as usize).map_or(0, |metric| metric.1)
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        self.properties.borrow().get(path).cloned()
    }

    fn call(&self, call: &Call) -> Option<u32> {
        let mut calls = self.calls.borrow_mut();
        calls.push(call.clone());
        Some(calls.len() as u32 - 1)
    }

    fn doorbell(&self, _: u64) -> u32 {
        self.doorbells.set(self.doorbells.get() + 1);
        self.doorbells.get()
    }

    fn ring(&self, doorbell: u32) {
        self.rung.borrow_mut().push((doorbell, self.wall_clock.get()));
    }

    fn env(&self, name: &str) -> Option<Vec<u8>> {
        self.env.borrow().get(name).cloned()
    }

    fn random(&self) -> u64 {
        self.seed.set(self.seed.get().wrapping_add(1));
        SipHasher13::new().hash(&self.seed.get().to_le_bytes())
    }

    fn wall_clock(&self) -> Seconds {
        self.wall_clock.get()
    }
}
