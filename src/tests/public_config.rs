//! The config that filters publish in shared data.

use crate::config::Config;
use crate::request::digest::{Secret, fingerprint};
use crate::runtime::election::PublicConfig;
use crate::testing::{ANN, ID, Proxy, test};
use serde_json::json;

#[test]
fn nothing_that_can_be_a_secret_is_stored() {
    let config = json!({
        "exempt_paths": ["/hook/s3cret"],
        "plans": {"from": [{"header": "x-plan"}], "terms": {"s3cret": {"rate": 9}}},
        "overrides": [{"key": "s3cret", "rate": 5}],
        "rules": [{"name": "own", "match": {"header": {"name": "x-pass", "value": "s3cret"}}}],
    });
    let proxy = Proxy::new(2, config);
    proxy.start_service();
    assert_eq!(proxy.burst(9, &[(ID, "s3cret")]), 5);
    proxy.run(3.0);
    assert_eq!(proxy.status().controller.run_by, "service");
    for (key, (value, _)) in proxy.host.data.borrow().iter() {
        let record = String::from_utf8_lossy(&[&key[..], value].concat()).into_owned();
        assert!(!record.contains("s3cret"), "{record}");
    }
}

fn encoded(text: &str) -> Vec<u8> {
    let config = Config::parse(text.as_bytes()).unwrap();
    PublicConfig::encode(&config, text.as_bytes(), Secret::new(b"secret")).unwrap()
}

#[test]
fn the_controllers_sections_arrive_whole_however_the_text_was_saved() {
    let full = json!({
        "shadow": true,
        "ceiling": {"rate": "600/min", "scope": "fleet"},
        "adapt": {"policy": "step", "latency_p95": "300ms"},
        "queue": {"max_length": 7},
        "table": {"clients": 99},
        "fleet": {"cluster": "redis"},
    });
    let saved = format!("\u{feff}{full:#}\n").replace('\n', "\r\n");
    for text in [&full.to_string(), &saved, "", " \n", r#"{"\u0073hadow": true}"#] {
        let published = PublicConfig::decode(&encoded(text)).unwrap();
        assert_eq!(published.config, Config::parse(text.as_bytes()).unwrap());
    }
}

#[test]
fn configs_that_differ_only_in_what_is_left_out_are_told_apart() {
    assert_ne!(encoded(r#"{"exempt_paths": ["/a"]}"#), encoded(r#"{"exempt_paths": ["/b"]}"#));
}

#[test]
fn the_service_leaves_the_lease_to_filters_of_another_release() {
    let own = String::from_utf8(encoded("{}")).unwrap();
    for (text, leads) in
        [(own.clone(), true), (own.replace(crate::VERSION, "99.0.0"), false), ("{}".into(), false)]
    {
        // Stands in for such a filter: its text and the text's id replace this release's.
        let mut proxy = Proxy::new(1, json!({}));
        proxy.admits(ANN);
        proxy.run(1.0);
        proxy.roots.clear();
        let store = crate::store::Store::new(proxy.host.clone(), "api");
        let [old, new] = [fingerprint(PublicConfig::read_text(&store)), fingerprint(&text)];
        PublicConfig::write_text(&store, text.as_bytes());
        for (value, _) in proxy.host.data.borrow_mut().values_mut() {
            let ids = value.chunks_exact_mut(8).filter(|word| **word == old.to_le_bytes());
            ids.for_each(|id| id.copy_from_slice(&new.to_le_bytes()));
        }
        proxy.start_service();
        proxy.run(1.0);
        assert_eq!(proxy.status().controller.run_by == "service", leads, "{text}");
    }
}
