use crate::request::digest::{SECRET_VARIABLE, Secret};
use crate::testing::{ANN, Fields, ID, Proxy, test};
use serde_json::{Value, json};

const CLAIMS: &str = "metadata/filter_metadata/envoy.filters.http.jwt_authn/payload";
const PREFLIGHT: Fields = &[
    (":method", "OPTIONS"),
    ("origin", "https://a.test"),
    ("access-control-request-method", "GET"),
];

/// Five requests for each client, and whatever `more` adds.
fn keyed_by(sources: Value, mut more: Value) -> Proxy {
    more["client"] = json!({"key": sources, "rate": "5/day"});
    let mut proxy = Proxy::default();
    proxy.host.env.borrow_mut().insert(SECRET_VARIABLE.into(), b"secret".into());
    proxy.configure(1, more);
    proxy
}

/// A list as Envoy hands it over.
fn list(items: &[&str]) -> Vec<u8> {
    let pairs: Vec<_> = items.iter().map(|item| (*item, "")).collect();
    crate::request::header_map::encode(&pairs)
}

#[test]
fn an_override_may_spell_its_key_in_any_way_that_a_request_may() {
    for (source, key, name, sent) in [
        (json!({"header": "authorization"}), "bearer  tok", "authorization", "BEARER tok"),
        (json!({"header": "Host"}), "A.test:443", ":authority", "a.TEST."),
        (json!({"address": {}}), "2001:DB8:0:0::/64", "", "[2001:db8::7]:1"),
        (json!({"address": {}}), "2001:db8::1", "", "[2001:db8::7]:1"),
        (json!({"address": {}}), "::ffff:192.0.2.7", "", "[64:ff9b::192.0.2.7]:1"),
        (
            json!({"all": [{"header": "host"}, {"header": ID}]}),
            "A.test|ann",
            ":authority",
            "a.test",
        ),
    ] {
        let proxy = keyed_by(json!([source]), json!({"overrides": [{"key": key, "burst": 2}]}));
        proxy.set_property("source/address", sent);
        assert_eq!(proxy.burst(9, &[(name, sent), (ID, "ann")]), 2, "{key}");
    }
}

#[test]
fn a_digest_of_a_key_as_its_client_spells_it_still_names_the_client() {
    let digest = Secret::new(b"secret").digest(b"token abc").to_string();
    let overrides = json!({"overrides": [{"digest": digest, "burst": 8}]});
    let proxy = keyed_by(json!([{"header": "authorization"}]), overrides);
    assert_eq!(proxy.burst(9, &[("authorization", "token abc")]), 8);
}

#[test]
fn an_override_finds_a_large_number_and_spares_the_string_that_it_rounds_to() {
    // The second's bytes as a double happen to be text.
    for id in [9_007_199_254_740_993, f64::from_le_bytes(*b"abcdefgC") as u64] {
        let overrides = json!({"overrides": [{"key": id.to_string(), "burst": 0}]});
        let proxy = keyed_by(json!([{"jwt_claim": "id"}]), overrides);
        let admits = |claim: &[u8]| {
            proxy.set_property(&format!("{CLAIMS}/id"), claim);
            proxy.admits(&[])
        };
        assert!(!admits(&(id as f64).to_le_bytes()) && !admits(id.to_string().as_bytes()));
        assert!(admits((id - 1).to_string().as_bytes()));
    }
}

#[test]
fn each_item_of_a_list_is_a_key_and_a_long_list_hides_no_block() {
    let proxy =
        keyed_by(json!([{"jwt_claim": "aud"}]), json!({"overrides": [{"key": "old", "burst": 0}]}));
    for (claim, admitted) in [
        (list(&["old"]), 0),
        (list(&["new", "old"]), 0),
        (list(&["a", "b", "c", "d", "e", "old"]), 0),
        (list(&["a", "b", "c", "d", "e"]), 5),
        (list(&["new"]), 5),
        (b"new".into(), 0),
    ] {
        proxy.set_property(&format!("{CLAIMS}/aud"), &claim);
        assert_eq!(proxy.burst(9, &[]), admitted, "{}", claim.escape_ascii());
    }
}

#[test]
fn a_list_of_plans_gives_the_first_in_the_config() {
    let mut proxy = Proxy::default();
    let config = br#"{"client": {"key": [{"header": "x-client-id"}], "rate": "1/day"}, "plans": {
        "from": [{"jwt_claim": "groups"}], "terms": {"pro": {"burst": 7}, "basic": {"burst": 3}}}}"#;
    proxy.configure_from_text(1, config);
    for (groups, admitted) in
        [("basic", 3), ("basic pro", 7), ("a b c d e f basic pro", 7), ("x basic", 3), ("x y", 1)]
    {
        let claim = list(&Vec::from_iter(groups.split(' ')));
        proxy.set_property(&format!("{CLAIMS}/groups"), claim);
        assert_eq!(proxy.burst(9, &[(ID, groups)]), admitted, "{groups}");
    }
}

#[test]
fn a_block_holds_on_a_rule_with_another_key() {
    let config = json!({
        "overrides": [{"key": "ann", "source": {"header": ID}, "burst": 0}],
        "plans": {"from": [{"header": "x-plan"}], "terms": {"closed": {"burst": 0}}},
        "rules": [{"name": "tenant", "key": [{"query": "t"}], "rate": 9}],
    });
    let proxy = keyed_by(json!([{"header": ID}]), config);
    for path in ["/?t=1", "/"] {
        let admits = |fields: Fields| proxy.admits(&[fields, &[(":path", path)]].concat());
        assert!(!admits(ANN) && !admits(&[(ID, "bob"), ("x-plan", "closed")]), "{path}");
        assert!(admits(&[(ID, "bob")]));
    }
}

#[test]
fn only_a_bare_preflight_is_free() {
    let overrides =
        json!({"overrides": [{"key": "scraper", "source": {"query": "k"}, "burst": 0}]});
    for (added, admitted) in [
        (("accept", "*/*"), 9),
        (("content-length", "0"), 9),
        ((":path", "/?k=ann"), 9),
        ((":path", "/?k=scraper"), 0),
        ((ID, "ann"), 5),
        (("content-length", "1"), 5),
        (("transfer-encoding", "chunked"), 5),
        (("authorization", "Bearer x"), 5),
        (("cookie", "s=1"), 5),
    ] {
        let proxy = keyed_by(json!([{"query": "k"}, {"header": ID}]), overrides.clone());
        assert_eq!(proxy.burst(9, &[PREFLIGHT, &[added]].concat()), admitted, "{added:?}");
    }
}

#[test]
fn a_generous_override_on_a_later_source_limits_nobody() {
    let tenant = json!({"key": "acme", "source": {"header": "x-tenant"}, "rate": "6/day"});
    let proxy =
        keyed_by(json!([{"header": ID}, {"header": "x-tenant"}]), json!({"overrides": [tenant]}));
    assert_eq!(
        ["ann", "bob"].map(|user| proxy.burst(9, &[(ID, user), ("x-tenant", "acme")])),
        [5, 5]
    );
}
