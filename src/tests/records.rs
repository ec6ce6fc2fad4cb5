//! Shared data that this release did not write.

use crate::testing::test;
use crate::testing::{ANN, ID, Proxy};
use serde_json::json;

/// Alters every versioned record of a limiter at work.
fn altered(mut alter: impl FnMut(&mut Vec<u8>)) -> Proxy {
    let config = json!({"client": {"rate": "5/day"}, "ceiling": {"rate": 20}});
    let proxy = Proxy::new(2, config);
    proxy.start_service();
    proxy.burst(3, ANN);
    proxy.run(2.0);
    for (value, _) in proxy.host.data.borrow_mut().values_mut() {
        alter(value);
    }
    proxy
}

fn assert_limiting(proxy: &Proxy) {
    proxy.run(3.0);
    assert_eq!(proxy.burst(9, ANN), 5);
    proxy.run(3.0);
    let crowd = (0..30).filter(|key| proxy.admits(&[(ID, &key.to_string())]));
    assert_eq!(crowd.count(), 20);
    proxy.run(1.0);
    assert!(proxy.status().controller.age < 1.0);
    assert_eq!(proxy.upstream().ceiling, Some(20.0));
}

#[test]
fn corrupt_records_start_afresh_and_are_counted() {
    let damages: [fn(&mut Vec<u8>); 3] = [
        |value| value.fill(0xff),
        |value| value.truncate(value.len() / 2),
        |value| *value = b"another plugin's data".into(),
    ];
    for damage in damages {
        let proxy = altered(damage);
        assert_limiting(&proxy);
        assert!(proxy.faults("corrupt_record") > 0);
    }
}

#[test]
fn a_newer_releases_records_are_left_as_they_are() {
    let proxy = altered(|value| *value.last_mut().unwrap() += 1);
    let newer = proxy.host.data.borrow().clone();
    assert_limiting(&proxy);
    assert!(proxy.faults("newer_record") > 0);
    assert_eq!(proxy.faults("corrupt_record"), 0);
    let data = proxy.host.data.borrow();
    assert!(newer.iter().all(|(key, record)| data[key] == *record));
}

#[test]
fn a_secret_key_is_neither_stored_nor_shown() {
    const KEY: &str = "sk-live-0123456789";
    for show in [false, true] {
        let key = json!([{"header": ID, "show": show}]);
        let proxy = Proxy::new(2, json!({"client": {"key": key, "rate": 1}}));
        proxy.burst(10, &[(ID, KEY)]);
        proxy.run(2.0);
        let throttled = proxy.status().most_rejected.remove(0);
        assert_eq!(throttled.key.as_deref(), show.then_some(KEY));
        let data = proxy.host.data.borrow();
        let mut stored = data.iter().flat_map(|(key, (value, _))| [key, value]);
        let found = stored.any(|bytes| String::from_utf8_lossy(bytes).contains(KEY));
        assert_eq!(found, show);
    }
}
