use super::*;
use crate::request::digest::SECRET_VARIABLE;
use crate::testing::{ANN, Fields, ID, Proxy, header, test, with_headers};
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
fn no_text_joined_to_a_key_hides_its_block() {
    let both = json!({"all": [{"header": "x-app"}, {"header": ID}]});
    let padded = format!("{}ann", "x,".repeat(99));
    for (source, key, name, sent) in [
        (json!({"cookie": "s"}), "ann", "cookie", "s=ann,junk"),
        (json!({"query": "k"}), "ann", ":path", "/?k=ann;junk"),
        (both.clone(), "app|ann", ID, "junk, ann"),
        (both, "app|ann", ID, &padded),
    ] {
        let admits = |overrides: Value| {
            let proxy = keyed_by(json!([source]), json!({"overrides": overrides}));
            proxy.admits(&[("x-app", "app"), (name, sent)])
        };
        assert!(admits(json!([])) && !admits(json!([{"key": key, "burst": 0}])), "{sent}");
    }
}

#[test]
fn only_a_bare_preflight_is_free() {
    let overrides =
        json!({"overrides": [{"key": "scraper", "source": {"query": "k"}, "burst": 0}]});
    for (added, admitted) in [
        (("accept", "*/*"), 9),
        ((":path", "/?k=ann"), 9),
        ((":path", "/?k=scraper"), 0),
        ((ID, "ann"), 5),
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

/// Slots in shared data and in Redis are found by these labels and texts, so they never change.
#[test]
fn a_key_in_its_usual_spelling_has_the_id_that_it_was_stored_under() {
    let fields =
        [(":authority", "a.test"), (":path", "/?k=a%7Cb"), ("cookie", "s=1"), (ID, "a, b")];
    let mut cases = vec![
        (json!({"header": ":authority"}), "header::authority", "a.test"),
        (json!({"header": "X-Client-ID"}), "header:x-client-id", "a, b"),
        (json!({"jwt_claim": "id"}), "jwt_claim:id", "1234567890123456800"),
        (json!({"address": {}}), "address", "2001:db8::/64"),
        (json!({"all": [{"query": "k"}, {"cookie": "s"}]}), "query:k+cookie:s", r"a\|b|1"),
    ];
    let credentials = ["Bearer a.b", "Basic YQ==", "ApiKey a", "Token token=a", "DPoP a", "abc"];
    cases.extend(
        credentials.map(|text| (json!({"header": "authorization"}), "header:authorization", text)),
    );
    let (proxy, secret) = (Proxy::default(), Secret::new(b"secret"));
    proxy.set_property("source/address", "[2001:db8::7]:1");
    proxy.set_property(&format!("{CLAIMS}/id"), 1_234_567_890_123_456_789f64.to_le_bytes());
    for (source, label, text) in cases {
        let config = Config::parse(json!({"client": {"key": [source]}}).to_string().as_bytes());
        let classifier = Classifier::new(config.unwrap().into(), secret, Seconds::ZERO);
        let id = with_headers(&[&fields[..], &[("authorization", text)]].concat(), |headers| {
            let request = Request::new(headers, true, &*proxy.host);
            classifier.treat(&request, &classifier.classify(&request), Seconds::ZERO).caller.id
        });
        assert_eq!(id, secret.digest(text.as_bytes()).client(fingerprint(label)), "{text}");
    }
}

#[test]
fn a_request_held_to_two_quotas_is_told_of_the_tighter() {
    let overrides = json!({"overrides": [{"key": "ann", "rate": "1/week"}]});
    let proxy = keyed_by(json!([{"header": ID}]), overrides);
    let both = [(ID, "bob"), (ID, "ann")];
    assert_eq!(proxy.answer(&proxy.open(&both), &[])[1].1, r#""default";r=0;t=604800"#);
    assert_eq!(proxy.burst(9, &[(ID, "bob")]), 4);
    assert_eq!(header(&proxy.rejection(&both), "ratelimit"), Some(r#""default";r=0;t=604800"#));
}

#[test]
fn a_request_that_may_fall_under_too_many_rules_is_refused() {
    let rule = |n| json!({"name": format!("r{n}"), "match": {"path_prefix": format!("/{n}")}});
    let proxy =
        keyed_by(json!([{"header": ID}]), json!({"rules": Vec::from_iter((0..8).map(rule))}));
    let path = format!("/%{}41", "25".repeat(70));
    assert_eq!(proxy.rejection(&[(":path", &path)]).details, "tidegate_rejected_ambiguous_rule");
}
