//! Workers that lose compare-and-swap races to each other.

use crate::testing::test;
use crate::testing::{ANN, ID, Proxy, for_all};
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::sample::Index;
use serde_json::{Value, json};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

const WORKERS: usize = 4;

/// One request: which of the idle workers sends it, and for each of its next few writes whether a
/// whole request on another worker gets in first.
#[derive(Clone, Debug)]
struct Attempt {
    worker: Index,
    client: u64,
    beaten: Vec<bool>,
}

fn attempts(count: usize, clients: u64) -> impl Strategy<Value = Vec<Attempt>> {
    let attempt = (any::<Index>(), 0..clients, vec(any::<bool>(), 0..4));
    vec(attempt.prop_map(|(worker, client, beaten)| Attempt { worker, client, beaten }), count)
}

struct Race {
    proxy: Proxy,
    unsent: RefCell<Vec<Attempt>>,
    admitted: Cell<usize>,
    interrupted: Cell<usize>,
}

impl Race {
    /// Sends from a worker that is not in the middle of a request.
    fn send(self: &Rc<Self>) {
        let is_idle = |worker: &usize| self.proxy.roots[*worker].filter.try_borrow_mut().is_ok();
        let idle: Vec<_> = (0..WORKERS).filter(is_idle).collect();
        let Some(attempt) = self.unsent.borrow_mut().pop_if(|_| !idle.is_empty()) else {
            return;
        };
        for beaten in attempt.beaten {
            let race = Rc::downgrade(self);
            let hook = move || {
                if let Some(race) = race.upgrade().filter(|_| beaten) {
                    race.interrupted.update(|count| count + 1);
                    race.send();
                }
            };
            self.proxy.host.before_set.borrow_mut().push(Box::new(hook));
        }
        let (worker, client) = (*attempt.worker.get(&idle), attempt.client.to_string());
        let admitted = self.proxy.admits_on(worker, &[(ID, &client)]);
        self.admitted.update(|count| count + usize::from(admitted));
    }
}

fn race(config: Value, attempts: Vec<Attempt>) -> Rc<Race> {
    let race = Rc::new(Race {
        proxy: Proxy::new(WORKERS, config),
        unsent: RefCell::new(attempts),
        admitted: Cell::new(0),
        interrupted: Cell::new(0),
    });
    while !race.unsent.borrow().is_empty() {
        race.send();
    }
    race.proxy.host.before_set.borrow_mut().clear();
    assert_eq!(race.proxy.faults("contention"), 0);
    race
}

#[test]
fn a_clients_burst_is_exact_however_workers_interleave() {
    for_all(8, attempts(400, 1), |attempts| {
        let race = race(json!({"client": {"rate": 1, "burst": 300}}), attempts);
        assert_eq!(race.admitted.get(), 300);
        assert!(race.interrupted.get() > 50, "they hardly raced");
        race.proxy.run(0.1);
        assert_eq!(race.proxy.host.sum("decision.admitted"), 300);
        assert_eq!(race.proxy.host.sum("decision.rejected.reason.quota"), 100);
    });
}

#[test]
fn a_keys_first_request_is_counted_once() {
    for_all(100, attempts(6, 1), |attempts| {
        let race = race(json!({"client": {"rate": 1, "burst": 1}}), attempts);
        assert_eq!(race.admitted.get(), 1);
        assert_eq!(race.proxy.host.sum("table_clients"), 1);
    });
}

#[test]
fn the_ceilings_burst_is_exact_however_workers_interleave() {
    for_all(8, attempts(400, 5), |attempts| {
        let race = race(json!({"ceiling": {"rate": 100, "burst": 300}}), attempts);
        assert_eq!(race.admitted.get(), 300);
    });
}

#[test]
fn requests_that_the_ceiling_refuses_in_a_race_cost_no_quota() {
    let config = json!({"client": {"rate": "1/day", "burst": 100}, "ceiling": {"rate": 30}});
    for_all(8, attempts(200, 1), |attempts| {
        let race = race(config.clone(), attempts);
        assert_eq!(race.admitted.get(), 30);
        let later = (0..5).map(|_| {
            race.proxy.run(1.1);
            race.proxy.burst(25, &[(ID, "0")])
        });
        assert_eq!(later.sum::<usize>(), 70);
    });
}

#[test]
fn endless_lost_races_end_in_a_refusal() {
    const RIVALS: usize = 5_000;
    for config in [json!({"client": {"rate": 1000}}), json!({"ceiling": {"rate": 1000}})] {
        let proxy = Proxy::new(1, config);
        assert!(proxy.admits(ANN));
        proxy.skip(1.0);
        for _ in 0..RIVALS {
            let host = Rc::downgrade(&proxy.host);
            proxy.host.before_set.borrow_mut().push(Box::new(move || {
                for (_, token) in host.upgrade().unwrap().data.borrow_mut().values_mut() {
                    *token = token.wrapping_add(1);
                }
            }));
        }
        assert_eq!(proxy.rejection(ANN).details, "tidegate_rejected_contention");
        assert!(proxy.host.before_set.take().len() > RIVALS - 1_000);
        assert!(proxy.faults("contention") > 0);
        assert!(proxy.admits(ANN));
    }
}
