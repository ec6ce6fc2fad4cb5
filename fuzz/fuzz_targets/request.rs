//! One request under every key source. Each line of the input is a header, or an attribute of Envoy's.
#![no_main]

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;
use tidegate::request::{Headers, split_once};
use tidegate::testing::{ID, Proxy};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let proxy = Proxy::new(
        1,
        json!({
            "exempt_paths": ["/healthz"],
            "client": {"rate": 1, "key": [
                {"all": [{"header": ID}, {"cookie": "s"}, {"query": "k"}]},
                {"jwt_claim": "sub"},
                {"unverified_jwt_claim": ["org", "id"]},
                {"query": "k", "show": true},
                {"cookie": "s"},
                {"header": ID},
                {"address": {"ipv4_prefix": 24}},
            ]},
            "rules": [
                {"name": "open", "match": {"path_prefix": "/p", "address": "10.0.0.0/8"}, "exempt": true},
                {"name": "api", "match": {"path_prefix": "/a/b", "host": "*.a"}, "rate": 1},
            ],
        }),
    );
    let lines = input.split(|byte| *byte == b'\n');
    let mut pairs: Vec<_> = lines.map(|line| split_once(line, b' ')).collect();
    let mut token = String::new();
    for (name, value) in &pairs {
        match *name {
            b"@address" => proxy.set_property("source/address", value),
            b"@cluster" => proxy.set_property("xds/cluster_name", value),
            b"@sub" => proxy.set_property(
                "metadata/filter_metadata/envoy.filters.http.jwt_authn/payload/sub",
                value,
            ),
            // Mutating base64 would seldom reach the JSON inside it.
            b"@claims" => token = format!("Bearer e30.{}.c2ln", URL_SAFE_NO_PAD.encode(value)),
            _ => {}
        }
    }
    pairs.push((b"authorization", token.as_bytes()));

    let sent = [(); 2].map(|()| proxy.open_raw(0, Headers(&pairs)));
    for sent in &sent {
        tidegate_fuzz::check(&sent.action);
        let limiter = &mut proxy.roots[0].filter.borrow_mut().limiter;
        limiter.response(sent.id, Headers(&pairs), false, proxy.time());
        limiter.trailers(sent.id, Headers(&pairs), proxy.time());
    }
    // The quota is one request, and only preflights and exempt requests are free of it.
    let preflight = Headers(&pairs).get(":method") == Some(b"OPTIONS");
    assert!(!sent[1].admitted() || preflight || proxy.host.sum(".exempt.") == 2);
    proxy.run(1.1);
    serde_json::to_vec(&proxy.status()).unwrap();
});
