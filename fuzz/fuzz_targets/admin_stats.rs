//! Replies from the admin port, separated by blank lines, as the controller takes them.
#![no_main]

use serde_json::json;
use tidegate::testing::Proxy;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let stats = json!({"admin_cluster": "admin", "clusters": ["up"]});
    let config = json!({
        "ceiling": {"rate": 500, "min": 100, "max": 800},
        "adapt": {"upstream_stats": stats},
    });
    let proxy = Proxy::new(1, config);
    proxy.run(0.2);
    let mut answered = 0;
    for body in input.split("\n\n").take(8).map(str::as_bytes) {
        while proxy.host.calls.borrow().len() == answered {
            proxy.run(0.025);
            assert!(proxy.now() < 2000.0, "the controller stopped asking");
        }
        answered = proxy.host.calls.borrow().len();
        let controller = &mut proxy.roots[0].filter.borrow_mut().controller;
        assert!(controller.reply(answered as u32 - 1, Some(200), body, proxy.time()));
    }
    proxy.run(0.2);
    assert!((100.0..=800.0).contains(&proxy.upstream().ceiling.unwrap()));
});
