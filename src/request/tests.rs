use super::key::{self, Source};
use super::path::normalise;
use super::rules::Rules;
use super::*;
use crate::config::Config;
use crate::testing::test;
use crate::testing::{ANN, BOB, Fields, ID, Proxy, with_headers};
use base64::Engine;
use serde_json::{Value, json};

const CLAIMS: &str = "metadata/filter_metadata/envoy.filters.http.jwt_authn";

fn read<R>(proxy: &Proxy, config: Value, fields: Fields, with: fn(&Config, &Request) -> R) -> R {
    let config = Config::parse(config.to_string().as_bytes()).unwrap();
    with_headers(fields, |headers| with(&config, &Request::new(headers, &*proxy.host)))
}

fn keys_on(proxy: &Proxy, source: Value, fields: Fields) -> Vec<String> {
    let config = json!({"client": {"key": [source]}});
    read(proxy, config, fields, |config, request| {
        let sources = Source::list(&config.client.key);
        let found = key::find(&sources, request);
        let values = found.into_iter().flat_map(|(_, values)| values);
        values.map(|v| String::from_utf8_lossy(&v).into()).collect()
    })
}

fn keys(source: Value, fields: Fields) -> Vec<String> {
    keys_on(&Proxy::default(), source, fields)
}

fn bearer(claims: Value) -> String {
    let payload = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(claims.to_string());
    format!("Bearer e30.{payload}.c2ln")
}

fn rule_on(proxy: &Proxy, rules: &Value, fields: Fields) -> Option<usize> {
    read(proxy, json!({"rules": rules}), fields, |config, request| {
        Rules::new(&config.rules).find(request, true)
    })
}

fn matches(conditions: Value, fields: Fields) -> bool {
    let rules = json!([{"name": "only", "match": conditions, "cost": 2}]);
    rule_on(&Proxy::default(), &rules, fields).is_some()
}

#[test]
fn spellings_of_a_header_query_or_cookie_are_one_key() {
    let header = json!({"header": "X-Client-ID"});
    assert_eq!(keys(header.clone(), &[(ID, " ann\t"), (ID, "ann")]), ["ann"]);
    assert!(keys(header, &[(ID, " ")]).is_empty());
    for path in ["/?k=a+b", "/?x=1&k=a%20b#k=c", "/?%6b=%61+b&kk=c&k="] {
        assert_eq!(keys(json!({"query": "k"}), &[(":path", path)]), ["a b"]);
    }
    for cookie in ["s=a=b", "x=1;  s = \"a=b\"", "ss=c; s=%61%3Db; S=d"] {
        assert_eq!(keys(json!({"cookie": "s"}), &[("cookie", cookie)]), ["a=b"]);
    }
}

#[test]
fn addresses_are_envoys_and_grouped_by_prefix() {
    let proxy = Proxy::default();
    for (peer, options, key) in [
        ("192.0.2.7:1", json!({}), "192.0.2.7"),
        ("[::ffff:192.0.2.7]:2", json!({}), "192.0.2.7"),
        ("192.0.2.7:3", json!({"ipv4_prefix": 24}), "192.0.2.0/24"),
        ("[2001:db8:0:1:a::b]:4", json!({}), "2001:db8:0:1::/64"),
    ] {
        proxy.set_property("source/address", peer);
        let forwarded = [("x-forwarded-for", "198.51.100.1")];
        assert_eq!(keys_on(&proxy, json!({"address": options}), &forwarded), [key]);
    }
}

#[test]
fn a_verified_claim_comes_only_from_envoys_metadata() {
    let (proxy, token) = (Proxy::default(), bearer(json!({"sub": "victim"})));
    let fields = [("authorization", &*token)];
    assert!(keys_on(&proxy, json!({"jwt_claim": "sub"}), &fields).is_empty());
    proxy.set_property(&format!("{CLAIMS}/payload/sub"), "8 bytes!");
    proxy.set_property(&format!("{CLAIMS}/idp/org.v1/id"), 42f64.to_le_bytes());
    assert_eq!(keys_on(&proxy, json!({"jwt_claim": "sub"}), &fields), ["8 bytes!"]);
    let nested = json!({"jwt_claim": ["org.v1", "id"], "metadata_key": "idp"});
    assert_eq!(keys_on(&proxy, nested, &fields), ["42"]);
}

#[test]
fn an_unverified_claim_is_decoded_or_absent() {
    let source = json!({"unverified_jwt_claim": ["org", "id"]});
    let claim = |token: &str| keys(source.clone(), &[("authorization", token)]);
    let token = bearer(json!({"org": {"id": 7}}));
    assert_eq!(claim(&token), ["7"]);
    assert_eq!(claim(&token.replace("Bearer", "bearer ")), ["7"]);
    let (basic, list) = (token.replace("Bearer", "Basic"), bearer(json!({"org": {"id": []}})));
    for broken in ["Bearer", "Bearer a.b.c", "Bearer ..", &basic, &list] {
        assert!(claim(broken).is_empty(), "{broken}");
    }
}

#[test]
fn a_peer_is_named_by_its_uri_before_its_dns_name_before_its_subject() {
    let proxy = Proxy::default();
    for part in ["subject", "dns_san", "uri_san"] {
        proxy.set_property(&format!("connection/{part}_peer_certificate"), part);
        assert_eq!(keys_on(&proxy, json!({"peer_identity": true}), &[]), [part]);
    }
}

#[test]
fn different_combinations_never_make_the_same_key() {
    let source = json!({"all": [{"header": "a"}, {"header": "b"}]});
    let parts = ["x", "|", "\\", "x|", "|x", "x\\", "\\|", "x|x", "x\\|x"];
    let mut seen = hashbrown::HashSet::new();
    for (a, b) in parts.iter().flat_map(|a| parts.map(|b| (*a, b))) {
        assert!(seen.insert(keys(source.clone(), &[("a", a), ("b", b)])));
    }
    assert!(keys(source, &[("a", "x")]).is_empty());
}

#[test]
fn sources_are_tried_in_order_and_never_collide() {
    let key = json!([{"header": ID}, {"query": "id"}]);
    let proxy = Proxy::new(1, json!({"client": {"key": key, "rate": 1}}));
    assert!(proxy.admits(&[(ID, "ann"), (":path", "/?id=bob")]));
    assert!(!proxy.admits(ANN));
    assert!(proxy.admits(&[(":path", "/?id=ann")]) && proxy.admits(&[(":path", "/?id=bob")]));
}

#[test]
fn repeating_the_key_buys_no_fresh_bucket() {
    let proxy = Proxy::new(1, json!({"client": {"rate": 1}}));
    assert!(proxy.admits(ANN));
    assert!(!proxy.admits(&[ANN, BOB].concat()) && !proxy.admits(&[BOB, ANN].concat()));
    assert!(proxy.admits(BOB), "a refused request was charged");
    let many = ["c", "d", "e", "f", "g"].map(|key| (ID, key));
    assert_eq!(proxy.rejection(&many).details, "tidegate_rejected_ambiguous_key");
}

#[test]
fn requests_without_a_key_share_a_bucket_or_are_denied_or_allowed() {
    let preflight = [
        (":method", "OPTIONS"),
        ("origin", "https://example.com"),
        ("access-control-request-method", "GET"),
    ];
    for (mut client, admitted) in [
        (json!({"anonymous": {"rate": 2}}), 2),
        (json!({"missing": "deny"}), 0),
        (json!({"missing": "allow"}), 10),
    ] {
        client["rate"] = json!(4);
        let proxy = Proxy::new(1, json!({"client": client, "exempt_paths": ["/healthz"]}));
        assert_eq!(proxy.burst(10, &preflight), 10);
        assert_eq!(proxy.burst(10, &[(":path", "/healthz?deep")]), 10);
        assert_eq!(proxy.burst(5, &[]) + proxy.burst(5, &[(ID, "")]), admitted);
    }
}

/// Another way to write the path of these segments.
fn respell(rng: &mut fastrand::Rng, segments: &[&str]) -> String {
    let mut path = String::new();
    for segment in segments {
        let separators = ["/", "//", "/./", "/x/../", "/%2e/", "%2F", "\\", "/x/%2E%2e/"];
        path += separators[rng.usize(..separators.len())];
        for letter in segment.chars() {
            match rng.u8(..4) {
                0 => path += &format!("%{:02x}", letter as u8),
                _ => path.push(letter),
            }
        }
        path += [";v=1", "", ""][rng.usize(..3)];
    }
    path
}

#[test]
fn no_spelling_of_a_path_dodges_a_rule_or_earns_an_exemption() {
    let rules = json!([
        {"name": "public", "match": {"path_prefix": "/public"}, "exempt": true},
        {"name": "export", "match": {"path_prefix": "/API/export"}, "cost": 2},
    ]);
    let (proxy, mut rng) = (Proxy::default(), fastrand::Rng::with_seed(1));
    let rule = |path: &str| rule_on(&proxy, &rules, &[(":path", path)]);
    assert_eq!((rule("/public/a"), rule("/api?/api/export")), (Some(0), None));
    for _ in 0..300 {
        let path = respell(&mut rng, &["api", "Export", "7"]);
        assert_eq!(*normalise(path.as_bytes()), *b"/api/Export/7", "{path}");
        assert_eq!(rule(&format!("{path}?page=2")), Some(1), "{path}");
        assert_eq!(rule(&format!("/public/..{path}")), Some(1), "{path}");
    }
}

#[test]
fn a_normal_path_has_no_dot_or_empty_segments_and_stays_as_it_is() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let pieces = ["/", "/", ".", "..", "a", ";", "\\", "%2e", "%2f", "%5C", "é"];
        let rest = (0..rng.usize(..10)).map(|_| pieces[rng.usize(..pieces.len())]);
        let path = format!("/{}", rest.collect::<String>());
        let normal = String::from_utf8(normalise(path.as_bytes()).into()).unwrap();
        assert!(normal.starts_with('/') && !normal.contains("//"), "{path}");
        assert!(normal.split('/').all(|part| part != "." && part != ".."));
        assert_eq!(*normalise(normal.as_bytes()), *normal.as_bytes(), "{path}");
    }
}

#[test]
fn hosts_match_without_case_port_or_final_dot() {
    for (pattern, authority, expected) in [
        ("api.example.com", "API.example.com.:8443", true),
        ("api.example.com", "api.example.com.test", false),
        ("*.example.com", "a.b.example.com", true),
        ("*.example.com", "example.com", false),
        ("*.example.com", "badexample.com", false),
    ] {
        let found = matches(json!({"host": pattern}), &[(":authority", authority)]);
        assert_eq!(found, expected, "{pattern} and {authority}");
    }
}

#[test]
fn every_condition_must_hold_and_any_of_its_values_may() {
    let conditions = json!({"method": ["PUT", "POST"], "header": {"name": "X-Tier", "value": "b"}});
    for (method, tiers, expected) in [
        ("POST", ["b", "b"], true),
        ("PUT", ["a", "b"], true),
        ("GET", ["b", "b"], false),
        ("POST", ["a", "bb"], false),
    ] {
        let fields = [(":method", method), ("x-tier", tiers[0]), ("x-tier", tiers[1])];
        assert_eq!(matches(conditions.clone(), &fields), expected, "{fields:?}");
    }
}

#[test]
fn the_first_rule_that_matches_applies() {
    let rules = json!([
        {"name": "office", "match": {"address": "10.0.0.0/8"}, "exempt": true},
        {"name": "search", "match": {"route": "search"}, "cost": 2},
    ]);
    let proxy = Proxy::default();
    for (peer, route, expected) in [
        ("10.1.2.3:1", "search", Some(0)),
        ("192.0.2.7:1", "search", Some(1)),
        ("192.0.2.7:1", "search-v2", None),
    ] {
        proxy.set_property("source/address", peer);
        proxy.set_property("xds/route_name", route);
        assert_eq!(rule_on(&proxy, &rules, &[]), expected);
    }
}
