use super::table::*;
use super::*;
use crate::config::Config;
use crate::request::digest::ClientId;
use crate::store::Store;
use crate::testing::MemoryHost;
use crate::testing::test;
use crate::testing::{START, keyed};
use serde_json::{Value, json};
use std::rc::Rc;

struct Rig {
    host: Rc<MemoryHost>,
    table: Table,
    quota: Quota,
}

impl Rig {
    /// A table of the default size.
    fn new(terms: Value) -> Self {
        let text = keyed(json!({"client": terms})).to_string();
        let config = Config::parse(text.as_bytes()).unwrap();
        let host = Rc::new(MemoryHost::default());
        Self {
            table: Table::new(&Store::new(host.clone(), "api"), config.table.clients()),
            quota: Quota::buckets(&config.client.terms(), 0, 0.0),
            host,
        }
    }

    fn charge(&mut self, now: Seconds, id: ClientId, cost: f64) -> Result<(), Exceeded> {
        let charge = |client: &mut Client| self.quota.charge(client, cost);
        self.table.update(now, id, charge).unwrap()
    }
}

/// Clients that all fall into one set.
fn neighbours(numbers: std::ops::Range<u64>) -> impl Iterator<Item = ClientId> {
    numbers.map(|number| number * SETS)
}

#[test]
fn the_wait_is_exact() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (rate, burst) = (10f64.powf(rng.f64() * 8.0 - 4.0), rng.u32(1..50));
        let window = format!("{}/h", rng.u32(50..5000));
        let mut rig = Rig::new(json!({"rate": rate, "burst": burst, "windows": [window]}));
        let (mut now, cost) = (START, f64::from(rng.u32(1..=burst)));
        for _ in 0..5 {
            let refusal = std::iter::repeat_with(|| rig.charge(now, 1, cost)).find_map(Result::err);
            let Some(Exceeded::Tokens { wait }) = refusal else {
                panic!("{refusal:?}");
            };
            assert!(rig.charge(now + wait * 0.999, 1, cost).is_err());
            // A nanosecond is the host clock's resolution.
            now += wait + 1e-9;
            assert_eq!(rig.charge(now, 1, cost), Ok(()), "{rate}/s, burst {burst}");
        }
    }
}

#[test]
fn a_worker_that_read_the_clock_earlier_earns_no_second_refill() {
    let mut rig = Rig::new(json!({"rate": 1, "burst": 2}));
    let admitted = [1.0, 0.0, 1.0, 2.0, 1.0, 2.0].map(|at| rig.charge(START + at, 1, 1.0).is_ok());
    assert_eq!(admitted, [true, true, false, true, false, false]);
}

#[test]
fn the_default_table_holds_250_000_clients_with_two_windows_in_32_mb() {
    let mut rig = Rig::new(json!({"rate": "1/h", "windows": ["10/day"]}));
    let mut rng = fastrand::Rng::with_seed(1);
    let ids: Vec<_> = (0..250_000).map(|_| rng.u64(..)).collect();
    assert!(ids.iter().all(|id| rig.charge(START, *id, 1.0).is_ok()));
    assert_eq!(rig.host.sum("table_evictions"), 0);
    assert_eq!(rig.host.sum("table_clients"), 250_000);
    let mut sample = ids.iter().step_by(100);
    assert!(sample.all(|id| rig.charge(START, *id, 1.0).is_err()));
    assert!(rig.host.stored_bytes() <= 32_000_000);
}

#[test]
fn a_flood_leaves_memory_flat_and_a_deep_debtor_in_debt() {
    let mut rig = Rig::new(json!({"rate": "100/day"}));
    rig.charge(START, 0, 100.0).unwrap();
    let sizes = [1..200, 200..2_000].map(|numbers| {
        for id in neighbours(numbers) {
            assert_eq!(rig.charge(START, id, 1.0), Ok(()), "a newcomer was refused");
        }
        rig.host.stored_bytes()
    });
    assert_eq!(sizes[0], sizes[1]);
    assert!(sizes[1] as u64 * SETS <= 32_000_000);
    assert!(rig.charge(START, 0, 1.0).is_err());
    let (kept, evicted) = (rig.host.sum("table_clients"), rig.host.sum("table_evictions"));
    assert_eq!(kept + evicted, 2_000);
}

#[test]
fn idle_clients_that_owe_nothing_are_forgotten_without_counting_as_evictions() {
    let mut rig = Rig::new(json!({"rate": "100/h"}));
    rig.charge(START, 0, 100.0).unwrap();
    neighbours(1..20).for_each(|id| rig.charge(START, id, 1.0).unwrap());
    let later = START + FORGET_AFTER + 1.0;
    rig.charge(later, 20 * SETS, 1.0).unwrap();
    assert_eq!(rig.host.sum("table_clients"), 2);
    assert_eq!(rig.host.sum("table_evictions"), 0);
    assert!(rig.charge(later, 0, 50.0).is_err());
}
