use super::table::*;
use super::*;
use crate::config::Config;
use crate::request::digest::{ClientId, fingerprint};
use crate::store::Store;
use crate::testing::MemoryHost;
use crate::testing::test;
use crate::testing::{START, for_all, keyed};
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
            table: Table::new(&Store::new(host.clone(), "api"), &config),
            quota: Quota::buckets(&config.client.terms(), 0, Seconds::ZERO, false),
            host,
        }
    }

    fn charge(&mut self, now: f64, id: ClientId, cost: f64) -> Result<(), Exceeded> {
        self.host.wall_clock.set(seconds(now));
        let charge = |client: &mut Client| {
            self.quota.check(client, tokens(cost)).map(|()| self.quota.take(client, tokens(cost)))
        };
        self.table.update(seconds(now), id, charge).unwrap()
    }
}

/// Clients that all fall into one set.
fn neighbours(numbers: std::ops::Range<u64>) -> impl Iterator<Item = ClientId> {
    numbers.map(|number| number * SETS)
}

#[test]
fn the_wait_is_exact() {
    for_all(300, (-4.0..4.0, 1..50u32, 50..5000, 0..50u32), |(power, burst, hourly, cost)| {
        let (rate, window) = (10f64.powf(power), format!("{hourly}/h"));
        let mut rig = Rig::new(json!({"rate": rate, "burst": burst, "windows": [window]}));
        let (mut now, cost) = (START, f64::from(cost % burst + 1));
        for _ in 0..5 {
            let refusal = std::iter::repeat_with(|| rig.charge(now, 1, cost)).find_map(Result::err);
            let Some(Exceeded::Tokens { wait }) = refusal else {
                panic!("{refusal:?}");
            };
            assert!(rig.charge(now + wait.0 * 0.999, 1, cost).is_err());
            // A nanosecond is the host clock's resolution.
            now += wait.0 + 1e-9;
            assert_eq!(rig.charge(now, 1, cost), Ok(()), "{rate}/s, burst {burst}");
        }
    });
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
    let ids: Vec<_> = (0..250_000u32).map(|number| fingerprint(number.to_le_bytes())).collect();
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
fn a_set_holds_as_many_clients_with_many_buckets_as_with_two() {
    let kept = |windows: Value| {
        let mut rig = Rig::new(json!({"rate": "1/h", "windows": windows}));
        rig.quota = rig.quota.with_in_flight(Some(9), 0, seconds(START));
        neighbours(0..200).for_each(|id| rig.charge(START, id, 1.0).unwrap());
        rig.host.sum("table_clients")
    };
    assert_eq!(
        [kept(json!(["9/day"])), kept(json!(["9/day", "9/2days", "9/week", "9/30days"]))],
        [63, 63]
    );
}

#[test]
fn eviction_goes_by_the_share_of_a_quota_that_is_used() {
    for (small, large) in [("5/day", "10000/day"), ("5/min", "10000/30days")] {
        let mut rig = Rig::new(json!({"rate": small, "anonymous": {"rate": large}}));
        rig.charge(START, 0, 5.0).unwrap();
        let rate = Some(serde_json::from_value(json!(large)).unwrap());
        let others = Quota::buckets(&Terms { rate, ..Terms::default() }, 0, Seconds::ZERO, false);
        let own = std::mem::replace(&mut rig.quota, others);
        neighbours(1..300).for_each(|id| rig.charge(START, id, 100.0).unwrap());
        rig.quota = own;
        assert!(rig.host.sum("table_evictions") > 100 && rig.charge(START, 0, 1.0).is_err());
    }
}

#[test]
fn a_count_is_worth_keeping_only_until_its_period_ends() {
    let mut rig = Rig::new(json!({"windows": ["100/h"]}));
    neighbours(0..50).for_each(|id| rig.charge(START, id, 100.0).unwrap());
    neighbours(50..300).for_each(|id| rig.charge(START + 700.0, id, 1.0).unwrap());
    assert!(neighbours(0..50).all(|id| rig.charge(START + 700.0, id, 1.0).is_err()));
    rig.charge(START + 3600.0, 300 * SETS, 1.0).unwrap();
    assert_eq!(rig.host.sum("table_clients"), 1);
}

#[test]
fn idle_clients_that_owe_nothing_are_forgotten_without_counting_as_evictions() {
    let mut rig = Rig::new(json!({"rate": "100/h"}));
    rig.charge(START, 0, 100.0).unwrap();
    neighbours(1..20).for_each(|id| rig.charge(START, id, 1.0).unwrap());
    let later = START + FORGET_AFTER.0 + 1.0;
    rig.charge(later, 20 * SETS, 1.0).unwrap();
    assert_eq!(rig.host.sum("table_clients"), 2);
    assert_eq!(rig.host.sum("table_evictions"), 0);
    assert!(rig.charge(later, 0, 50.0).is_err());
}
