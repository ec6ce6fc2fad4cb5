//! The smoothing queue.

use crate::runtime::limiter::Action;
use crate::testing::test;
use crate::testing::{ANN, BOB, Fields, Proxy, Sent, assert_near, header};
use serde_json::{Value, json};

/// A ceiling of one request each 50 ms, whose clients are known and whose one token is there.
fn queueing(queue: Value) -> Proxy {
    let config = json!({"client": {"rate": "100/day"}, "ceiling": {"rate": 20}, "queue": queue});
    let proxy = Proxy::new(2, config);
    for client in [ANN, BOB] {
        assert!(proxy.admits(client));
        proxy.run(1.0);
    }
    proxy
}

fn clump(proxy: &Proxy, count: usize, fields: Fields) -> Vec<Sent> {
    (0..count).map(|_| proxy.open(fields)).collect()
}

fn waiting(sent: &[Sent]) -> usize {
    let paused = sent.iter().filter(|sent| sent.action == Action::Pause);
    paused.count()
}

/// When each of these requests left the queue for the upstream.
fn released(proxy: &Proxy, sent: &[Sent]) -> Vec<f64> {
    let resolved = proxy.resolved.borrow();
    let admitted = resolved.iter().filter(|(id, action, _)| {
        matches!(action, Action::Continue(_)) && sent.iter().any(|sent| sent.id == *id)
    });
    admitted.map(|(.., at)| *at).collect()
}

#[test]
fn a_clump_leaves_as_an_even_stream() {
    let proxy = queueing(json!({"max_wait": "2s"}));
    let sent = clump(&proxy, 21, ANN);
    assert_eq!(waiting(&sent), 20);
    proxy.run(2.0);
    let times = released(&proxy, &sent);
    assert_eq!(times.len(), 20);
    for pair in times.windows(2) {
        assert_near(pair[1] - pair[0], 0.05, 0.007);
    }
    assert_eq!(proxy.host.sum("decision.admitted.reason.queued"), 20);
}

#[test]
fn what_cannot_be_served_in_time_or_finds_no_place_is_rejected_at_once() {
    for queue in [json!({"max_wait": "270ms"}), json!({"max_length": 5})] {
        let proxy = queueing(queue);
        let (start, sent) = (proxy.now(), clump(&proxy, 30, ANN));
        assert_eq!(waiting(&sent), 5);
        assert_eq!(proxy.upstream().queued, 5);
        assert_eq!(proxy.rejection(ANN).details, "tidegate_rejected_queue_full");
        proxy.run(1.0);
        let times = released(&proxy, &sent);
        assert_eq!(times.len(), 5);
        assert!(times.iter().all(|at| at - start <= 0.27));
    }
}

#[test]
fn a_latecomer_takes_turns_with_a_client_that_filled_the_queue() {
    let proxy = queueing(json!({"max_length": 10, "max_wait": "2s"}));
    let start = proxy.now();
    let (hog, late) = (clump(&proxy, 30, ANN), clump(&proxy, 2, BOB));
    proxy.run(2.0);
    let times = released(&proxy, &late);
    assert_eq!((times.len(), released(&proxy, &hog).len()), (2, 8));
    assert!(times[1] - start < 0.21);
}

#[test]
fn a_client_that_hangs_up_frees_its_place_and_its_quota() {
    let proxy = queueing(json!({"max_length": 3}));
    let sent = clump(&proxy, 4, ANN);
    sent[1..].iter().for_each(|sent| proxy.hang_up(sent));
    assert_eq!(waiting(&clump(&proxy, 4, ANN)), 3);
    // Spent: one before, one admitted at once, and the three now waiting.
    let reply = proxy.rejection(ANN);
    assert!(header(&reply, "ratelimit").unwrap().contains(";r=95;"));
    proxy.run(1.0);
    assert!(released(&proxy, &sent).is_empty());
}

#[test]
fn a_trapped_workers_places_lapse() {
    let mut proxy = queueing(json!({"max_length": 3}));
    let sent: Vec<_> = (0..4).map(|_| proxy.open_on(0, ANN)).collect();
    assert_eq!(waiting(&sent), 3);
    proxy.roots.remove(0);
    proxy.run(3.0);
    assert!(proxy.admits(BOB));
    assert_eq!(waiting(&clump(&proxy, 4, BOB)), 3);
}
