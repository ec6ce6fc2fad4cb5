use crate::testing::{ANN, Proxy, test};
use serde_json::json;

fn serving() -> Proxy {
    let proxy = Proxy::new(3, json!({}));
    proxy.burst(3, ANN);
    proxy.run(1.0);
    proxy
}

fn lost_after(proxy: &Proxy, seconds: f64) -> u64 {
    proxy.run(seconds);
    proxy.host.sum("workers_lost")
}

#[test]
fn a_pause_of_the_whole_proxy_loses_no_worker() {
    let proxy = serving();
    proxy.skip(6.0);
    assert_eq!((lost_after(&proxy, 2.0), proxy.faults("worker_lost")), (0, 0));
}

#[test]
fn a_hung_worker_is_lost_until_it_comes_back() {
    let mut proxy = serving();
    let hung = proxy.roots.remove(0);
    assert_eq!(lost_after(&proxy, 60.0), 1);
    proxy.roots.push(hung);
    assert_eq!((lost_after(&proxy, 1.0), proxy.faults("worker_lost")), (0, 1));
}

#[test]
fn each_new_root_replaces_one_lost_worker() {
    let mut proxy = serving();
    proxy.roots.truncate(1);
    proxy.run(1.0);
    proxy.configure(1, json!({}));
    assert_eq!(lost_after(&proxy, 10.0), 1);
    proxy.configure(1, json!({}));
    assert_eq!(lost_after(&proxy, 1.0), 0);
}
