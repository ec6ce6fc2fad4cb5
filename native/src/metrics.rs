//! Metrics are counted here, by any thread, and passed to Envoy on one of its own.
//!
//! Envoy lets a config define metrics only as it loads, so each family is defined with labels,
//! whose values can come later.

use crate::abi::Port;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use tidegate::host::MetricKind;
use tidegate::metric_families::{self, Family};

/// As in Envoy's own store of names, one is never freed. The limiter bounds their number.
pub struct Series {
    family: usize,
    labels: Vec<String>,
    value: AtomicU64,
    /// How much of a counter Envoy has been told.
    published: AtomicU64,
    is_listed: AtomicBool,
}

static ALL: LazyLock<Mutex<HashMap<String, &'static Series>>> = LazyLock::new(Mutex::default);
static CHANGED: Mutex<Vec<&'static Series>> = Mutex::new(Vec::new());

impl Series {
    pub fn named(name: &str) -> Option<&'static Self> {
        let (family, labels) = metric_families::split(name)?;
        let new = || {
            let series: &Self = Box::leak(Box::new(Self {
                family,
                labels: labels.into_iter().map(Into::into).collect(),
                value: 0.into(),
                published: 0.into(),
                is_listed: false.into(),
            }));
            series.list();
            series
        };
        Some(ALL.lock().entry(name.into()).or_insert_with(new))
    }

    pub fn add(&'static self, amount: i64) {
        self.value.fetch_add(amount as u64, SeqCst);
        self.list();
    }

    pub fn set(&'static self, value: u64) {
        if self.value.swap(value, SeqCst) != value {
            self.list();
        }
    }

    pub fn get(&self) -> u64 {
        self.value.load(SeqCst)
    }

    fn list(&'static self) {
        if !self.is_listed.load(SeqCst) && !self.is_listed.swap(true, SeqCst) {
            CHANGED.lock().push(self);
        }
    }
}

/// The families as one config has defined them.
pub struct Outlet {
    pub port: Port,
    families: Vec<(MetricKind, usize)>,
}

impl Outlet {
    pub fn new(port: Port) -> Self {
        let define = |Family { kind, name, labels }| {
            (kind, port.define_metric(kind, &format!("tidegate.{name}"), labels))
        };
        Self { port, families: metric_families::all().map(define).collect() }
    }

    pub fn publish(&self) {
        let changed = std::mem::take(&mut *CHANGED.lock());
        for series in changed {
            series.is_listed.store(false, SeqCst);
            if let Some(&(kind, id)) = self.families.get(series.family) {
                let mut value = series.get();
                if kind == MetricKind::Counter {
                    value = value.wrapping_sub(series.published.swap(value, Relaxed));
                }
                self.port.record(kind, id, &series.labels, value);
            }
        }
    }
}

/// Has every series published again. `lost` if Envoy has dropped them, and counts from zero.
pub fn list_all(lost: bool) {
    for series in ALL.lock().values() {
        if lost {
            series.published.store(0, Relaxed);
        }
        series.list();
    }
}
