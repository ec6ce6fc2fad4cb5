use super::key::{self, Source};
use super::rules::{Found, Rules};
use super::*;
use crate::config::Config;
use crate::testing::test;
use crate::testing::{ANN, BOB, Fields, ID, Proxy, for_all, with_headers};
use base64::Engine;
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::sample::select;
use serde_json::{Value, json};

const CLAIMS: &str = "metadata/filter_metadata/envoy.filters.http.jwt_authn";

fn read<R>(proxy: &Proxy, config: Value, fields: Fields, with: fn(&Config, &Request) -> R) -> R {
    let config = Config::parse(config.to_string().as_bytes()).unwrap();
    with_headers(fields, |headers| with(&config, &Request::new(headers, true, &*proxy.host)))
}

fn keys_on(proxy: &Proxy, source: Value, fields: Fields) -> Vec<String> {
    let config = json!({"client": {"key": [source]}});
    read(proxy, config, fields, |config, request| {
        let sources = Source::list(&config.client.key);
        let found = key::find(&sources, request);
        let values = found.into_iter().flat_map(|(_, keys, _)| keys.values);
        values.map(|key| String::from_utf8_lossy(&key.text).into()).collect()
    })
}

fn keys(source: Value, fields: Fields) -> Vec<String> {
    keys_on(&Proxy::default(), source, fields)
}

fn bearer(claims: Value) -> String {
    let payload = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(claims.to_string());
    format!("Bearer e30.{payload}.c2ln")
}

fn rule_on(proxy: &Proxy, rules: &Value, fields: Fields) -> Found {
    read(proxy, json!({"rules": rules}), fields, |config, request| {
        Rules::new(&config.rules, Default::default()).find(request, true)
    })
}

fn matches(conditions: Value, fields: Fields) -> bool {
    let rules = json!([{"name": "only", "match": conditions, "cost": 2}]);
    rule_on(&Proxy::default(), &rules, fields)[0].is_some()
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
fn pairs_are_also_parted_as_lenient_servers_part_them() {
    for (cookie, expected) in [
        ("x=1, s=a", &["a"][..]),
        ("x=1,s=a,y=2; z=3", &["a"]),
        ("s=a, x=1", &["a, x=1", "a"]),
        ("s=a, s=b", &["a, s=b", "a", "b"]),
        ("s=v1,id=7", &["v1,id=7"]),
        ("s=\"v1, id=7\"", &["v1, id=7"]),
    ] {
        assert_eq!(keys(json!({"cookie": "s"}), &[("cookie", cookie)]), expected, "{cookie}");
    }
    assert_eq!(keys(json!({"query": "k"}), &[(":path", "/?k=b&x=1;k=a")]), ["b", "a"]);
}

#[test]
fn a_request_falls_under_the_rule_of_each_method_that_it_may_be_served_as() {
    let rules = json!([
        {"name": "probe", "match": {"method": "HEAD", "path": "/probe"}, "exempt": true},
        {"name": "read", "match": {"method": "GET"}, "cost": 2},
        {"name": "remove", "match": {"method": "DELETE"}, "cost": 3},
    ]);
    let (probe, read, remove) = (Some(0), Some(1), Some(2));
    for (method, added, expected) in [
        ("HEAD", (":path", "/"), &[read, None][..]),
        ("HEAD", (":path", "/probe"), &[probe]),
        ("POST", ("x-http-method-override", "delete"), &[remove, None]),
        ("GET", ("x-http-method", "PUT, DELETE"), &[read, remove, None]),
        ("GET", ("x-method-override", "GET"), &[read]),
        ("POST", (":path", "/?a=1&%5Fmethod=DELETE"), &[remove, None]),
        ("GET", (":path", "/?_method=DELETE"), &[read]),
    ] {
        let fields = [(":method", method), added];
        assert_eq!(rule_on(&Proxy::default(), &rules, &fields), expected, "{fields:?}");
    }
}

#[test]
fn a_credential_is_one_key_and_repeated_ones_are_several() {
    let signed = "AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host;x,Signature=0f";
    let signer = "AWS4-HMAC-SHA256 Credential=a";
    let digest = r#"Digest username="a, \"b", realm = "c,d", nc=1, qop=auth, uri="/", nonce="n""#;
    for (line, expected) in [
        (signed, &[signer][..]),
        (digest, &[digest]),
        (&format!(r#"{digest}, response="0f""#), &[r#"Digest username=a, "b"#]),
        (&format!("{signed},bearer   Tok"), &[signer, "Bearer Tok"]),
        (&signed.replace("AWS4-HMAC", "aws4-hmac").replace("Cred", "CRED"), &[signer]),
        (&format!("{signed}, Credential=z"), &[signer, "AWS4-HMAC-SHA256 Credential=z"]),
        (
            "HMAC-SHA256 Credential=a&SignedHeaders=host&Signature=YQ==",
            &["HMAC-SHA256 Credential=a"],
        ),
        (r#"Signature keyId="https://a/b#c",signature="YQ==""#, &["Signature keyId=https://a/b#c"]),
        (r#"Hawk id="a", ts="1", mac="YQ==""#, &["Hawk id=a"]),
        ("OAuth oauth_consumer_key=app,oauth_token=a,oauth_signature=0f", &["OAuth oauth_token=a"]),
        ("OAuth oauth_consumer_key=app,oauth_signature=0f", &["OAuth oauth_consumer_key=app"]),
        ("sharedkey a:YQ==", &["SharedKey a"]),
        ("Token id=1, secret=a", &["Token id=1, secret=a"]),
        ("BASIC YQ==,a=b,,junk", &["Basic YQ==", "a=b", "junk"]),
        ("junk\",Bearer tok,bearer\ttok", &["junk\"", "Bearer tok"]),
        ("NoScheme", &["NoScheme"]),
    ] {
        for name in ["authorization", "proxy-authorization"] {
            assert_eq!(keys(json!({"header": name.to_uppercase()}), &[(name, line)]), expected);
        }
    }
}

#[test]
fn the_header_host_is_the_authority() {
    let fields = [(":authority", "API.test.:8443")];
    assert_eq!(keys(json!({"header": "Host"}), &fields), ["api.test"]);
    assert!(matches(json!({"header": {"name": "host", "value": "api.test"}}), &fields));
    assert!(!matches(json!({"header": {"name": "host", "value": "api.test:80"}}), &fields));
}

#[test]
fn addresses_are_envoys_and_grouped_by_prefix() {
    let proxy = Proxy::default();
    for (peer, options, key) in [
        ("192.0.2.7:1", json!({}), "192.0.2.7"),
        ("[::ffff:192.0.2.7]:2", json!({}), "192.0.2.7"),
        ("192.0.2.7:3", json!({"ipv4_prefix": 24}), "192.0.2.0/24"),
        ("[2001:db8:0:1:a::b]:4", json!({}), "2001:db8:0:1::/64"),
        ("[64:ff9b::192.0.2.7]:5", json!({}), "192.0.2.7"),
        ("[64:ff9b:1:fffe::192.0.2.7]:6", json!({"ipv4_prefix": 24}), "192.0.2.0/24"),
        ("[64:ff9b:1:0:c0:2:700:0]:7", json!({}), "64:ff9b:1:0:c0:2:700:0"),
        ("[::ffff:0:192.0.2.7]:8", json!({}), "192.0.2.7"),
        ("[2001:0:c633:6401:8000:63bf:3fff:fdf8]:9", json!({}), "192.0.2.7"),
        ("[2001:db8:46::192.0.2.7]:10", json!({"nat64_prefix": "2001:db8:46::/96"}), "192.0.2.7"),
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

/// Another way to write `/api/Export/7`.
fn respelt() -> impl Strategy<Value = String> {
    let separators = vec![
        "/",
        "//",
        "/./",
        "/x/../",
        "/%2e/",
        "%2F",
        "\\",
        "/x/%2E%2e/",
        "/x/%252e./",
        "/x/..;/",
    ];
    let segment = (select(separators), any::<u8>(), select(vec!["", "", ";v=1"]));
    vec(segment, 3).prop_map(|segments| {
        let mut path = String::from("/.");
        for ((separator, escapes, parameter), word) in
            segments.into_iter().zip(["api", "Export", "7"])
        {
            path += separator;
            for (place, letter) in word.char_indices() {
                let escaped = escapes >> place & 3 == 0;
                path += &if escaped { format!("%{:02x}", letter as u8) } else { letter.into() };
            }
            path += parameter;
        }
        path
    })
}

#[test]
fn no_spelling_of_a_path_dodges_a_rule_or_earns_an_exemption() {
    for export in [json!({"path_prefix": "/API/export"}), json!({"path": "/api/export/{id}"})] {
        let rules = json!([
            {"name": "public", "match": {"path_prefix": "/public"}, "exempt": true},
            {"name": "export", "match": export, "cost": 2},
        ]);
        let found = |path: &str| rule_on(&Proxy::default(), &rules, &[(":path", path)]);
        assert_eq!((found("/public/a"), found("/api?/api/export/7")), (vec![Some(0)], vec![None]));
        for_all(150, respelt(), |path| {
            assert_eq!(found(&format!("{path}?page=2"))[0], Some(1));
            assert_eq!(found(&format!("/public/..{path}"))[0], Some(1));
        });
    }
}

#[test]
fn a_path_falls_under_the_rule_of_each_reading() {
    let rules = json!([
        {"name": "pay", "match": {"path_prefix": "/payments"}, "priority": "critical"},
        {"name": "login", "match": {"path": "/login"}, "cost": 2},
        {"name": "menu", "match": {"path_prefix": ["/café", "/a%2Fb"]}, "cost": 2},
    ]);
    let (pay, login, menu) = (Some(0), Some(1), Some(2));
    for (path, expected) in [
        ("/payments/a%20b/c%2Fd;v=1//e", &[pay][..]),
        ("/caf%C3%A9/1", &[menu]),
        ("/a%2fb/1", &[menu]),
        ("/payments/../login", &[pay, login]),
        ("/login/../payments", &[pay, None]),
        ("/payments//../login", &[pay, login]),
        ("/x%2Fy/../login", &[login, None]),
        ("/login/", &[login, None]),
        ("/login%00.png", &[login, None]),
        (&format!("/other/%{}41", "25".repeat(70)), &[pay, login, menu, None]),
    ] {
        assert_eq!(rule_on(&Proxy::default(), &rules, &[(":path", path)]), expected, "{path}");
    }
}

#[test]
fn a_template_is_a_whole_path() {
    for (template, taken, others) in [
        ("/orders/**", "/orders /orders/ /Orders/1/items?a=b", "/orders-archive /order /"),
        (
            "/users/{id}/export",
            "/users/7/export /users/a.b/EXPORT",
            "/users/export /users/7/8/export /users/7/export/x /users/7/exports /users//export",
        ),
        ("/*/b/**", "/a/b /a/b/c", "/b /a/c/b"),
        ("/users/*", "/users/7", "/users /users/ /users/7/8"),
        ("/**", "/ /a/b", "*"),
        ("/", "/ /?a", "/a"),
    ] {
        let rules = json!([{"name": "only", "match": {"path": template}, "exempt": true}]);
        let lenient = json!([{"name": "only", "match": {"path": template}}]);
        let found = |rules, path| rule_on(&Proxy::default(), rules, &[(":path", path)]);
        for path in taken.split(' ') {
            assert_eq!(found(&lenient, path), [Some(0)], "{template} and {path}");
            let same_case = path == path.to_lowercase();
            assert_eq!(found(&rules, path) == [Some(0)], same_case, "{template} and {path}");
        }
        others.split(' ').for_each(|path| assert_eq!(found(&lenient, path), [None], "{path}"));
    }
}

#[test]
fn a_rule_is_hidden_only_by_one_that_takes_all_its_requests() {
    let prefix = |text| json!({"path_prefix": text});
    let path = |text| json!({"path": text});
    for (first, second, hidden) in [
        (json!({}), json!({"method": "GET"}), true),
        (prefix("/"), json!({"host": "a.test"}), true),
        (prefix("/API"), json!({"path_prefix": "/api/v2", "method": "GET"}), true),
        (prefix("/api"), path("/api/{id}"), true),
        (path("/api/**"), prefix("/api/v2"), true),
        (path("/*/b/**"), path("/a/b/{id}"), true),
        (json!({"host": "*.a.test"}), json!({"host": ["b.a.test", "*.c.a.test"]}), true),
        (json!({"address": "10.0.0.0/8"}), json!({"address": "10.1.2.3"}), true),
        (json!({"header": {"name": "A"}}), json!({"header": {"name": "a", "value": "b"}}), true),
        (path("/api/**"), prefix("/api"), false),
        (prefix("/api/"), path("/api/**"), false),
        (path("/a/{id}"), path("/a/**"), false),
        (prefix("/api/v2"), prefix("/api"), false),
        (json!({"method": "GET"}), json!({"method": ["GET", "PUT"]}), false),
        (json!({"path_prefix": "/a", "route": "r"}), prefix("/a/b"), false),
    ] {
        let rules = json!([{"name": "first", "match": first}, {"name": "second", "match": second}]);
        let hider = read(&Proxy::default(), json!({"rules": rules}), &[], |config, _| {
            Rules::new(&config.rules, Default::default()).hider(1)
        });
        assert_eq!(hider.is_some(), hidden, "{rules}");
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
    let conditions =
        json!({"method": ["put", " POST "], "header": {"name": "X-Tier", "value": "b "}});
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
fn a_header_joined_with_others_falls_under_its_rule_and_the_next() {
    let rules =
        json!([{"name": "bot", "match": {"header": {"name": "user-agent", "value": "bot"}}}]);
    let padded = format!("{}bot", ",".repeat(99));
    for (sent, expected) in [
        ("bot", &[Some(0)][..]),
        ("a,b", &[None]),
        ("a,bot", &[Some(0), None]),
        (&padded, &[Some(0), None]),
    ] {
        assert_eq!(rule_on(&Proxy::default(), &rules, &[("user-agent", sent)]), expected, "{sent}");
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
        assert_eq!(rule_on(&proxy, &rules, &[]), [expected]);
    }
}
