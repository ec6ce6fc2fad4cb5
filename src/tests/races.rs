//! Workers that lose compare-and-swap races to each other.

use crate::testing::test;
use crate::testing::{ANN, ID, Proxy};
use serde_json::{Value, json};
use std::cell::Cell;
use std::rc::Rc;

const WORKERS: usize = 4;

struct Race {
    proxy: Proxy,
    clients: u64,
    unsent: Cell<usize>,
    admitted: Cell<usize>,
    interrupted: Cell<usize>,
}

impl Race {
    /// Sends from a worker that is not in the middle of a request.
    fn send(self: &Rc<Self>, seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let is_idle = |worker: &usize| self.proxy.roots[*worker].filter.try_borrow_mut().is_ok();
        let idle: Vec<_> = (0..WORKERS).filter(is_idle).collect();
        let Some(worker) = rng.choice(idle).filter(|_| self.unsent.get() > 0) else {
            return;
        };
        self.unsent.update(|unsent| unsent - 1);
        // Each of the next few writes may be beaten by a whole request on another worker.
        for _ in 0..rng.usize(..4) {
            let (race, seed, strikes) = (Rc::downgrade(self), rng.u64(..), rng.bool());
            let hook = move || {
                if let Some(race) = race.upgrade().filter(|_| strikes) {
                    race.interrupted.update(|count| count + 1);
                    race.send(seed);
                }
            };
            self.proxy.host.before_set.borrow_mut().push(Box::new(hook));
        }
        let client = rng.u64(..self.clients).to_string();
        let admitted = self.proxy.admits_on(worker, &[(ID, &client)]);
        self.admitted.update(|count| count + usize::from(admitted));
    }
}

fn race(seed: u64, config: Value, clients: u64, requests: usize) -> Rc<Race> {
    let race = Rc::new(Race {
        proxy: Proxy::new(WORKERS, config),
        clients,
        unsent: Cell::new(requests),
        admitted: Cell::new(0),
        interrupted: Cell::new(0),
    });
    let mut rng = fastrand::Rng::with_seed(seed);
    while race.unsent.get() > 0 {
        race.send(rng.u64(..));
    }
    race.proxy.host.before_set.borrow_mut().clear();
    assert_eq!(race.proxy.faults("contention"), 0, "seed {seed}");
    race
}

#[test]
fn a_clients_burst_is_exact_however_workers_interleave() {
    for seed in 0..8 {
        let race = race(seed, json!({"client": {"rate": 1, "burst": 300}}), 1, 400);
        assert_eq!(race.admitted.get(), 300, "seed {seed}");
        assert!(race.interrupted.get() > 50, "seed {seed} hardly raced");
        race.proxy.run(0.1);
        assert_eq!(race.proxy.host.sum("decision.admitted"), 300);
        assert_eq!(race.proxy.host.sum("decision.rejected.reason.quota"), 100);
    }
}

#[test]
fn a_keys_first_request_is_counted_once() {
    for seed in 0..100 {
        let race = race(seed, json!({"client": {"rate": 1, "burst": 1}}), 1, 6);
        assert_eq!(race.admitted.get(), 1, "seed {seed}");
        assert_eq!(race.proxy.host.sum("table_clients"), 1, "seed {seed}");
    }
}

#[test]
fn the_ceilings_burst_is_exact_however_workers_interleave() {
    for seed in 0..8 {
        let race = race(seed, json!({"ceiling": {"rate": 100, "burst": 300}}), 5, 400);
        assert_eq!(race.admitted.get(), 300, "seed {seed}");
    }
}

#[test]
fn requests_that_the_ceiling_refuses_in_a_race_cost_no_quota() {
    let config = json!({"client": {"rate": "1/day", "burst": 100}, "ceiling": {"rate": 30}});
    for seed in 0..8 {
        let race = race(seed, config.clone(), 1, 200);
        assert_eq!(race.admitted.get(), 30, "seed {seed}");
        let later = (0..5).map(|_| {
            race.proxy.run(1.1);
            race.proxy.burst(25, &[(ID, "0")])
        });
        assert_eq!(later.sum::<usize>(), 70, "seed {seed}");
    }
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
