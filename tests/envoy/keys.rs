//! Who a request belongs to.

use std::path::Path;
use tidegate_lab::{Port, jwt};
use tidegate_tests::*;

/// Two requests for each key from `sources`, and five for all requests without one.
fn keyed_by(sources: Value) -> Value {
    json!({"client": {"key": sources, "rate": "1/day", "burst": 2, "anonymous": {"burst": 5}}})
}

fn token(claims: Value) -> Call {
    nobody().with("authorization", jwt::bearer(&claims))
}

fn forged(claims: Value) -> Call {
    nobody().with("authorization", jwt::bearer_signed_with(b"a guess", &claims))
}

#[tokio::test]
async fn headers_queries_and_cookies_name_clients() -> Result<()> {
    let proxy = Setup::new()?
        .limiter(
            "ordered",
            keyed_by(json!([{"header": "X-Client-ID"}, {"query": "key"}, {"cookie": "session"}])),
        )
        .limiter("both", keyed_by(json!([{"all": [{"header": KEY}, {"query": "app"}]}])))
        .start()
        .await?;
    let [ordered, both] = proxy.limiters(["ordered", "both"]).await?;
    let cookie = |text| nobody().with("cookie", text);
    ordered
        .allows([
            (by("ann"), 2),
            (by("bob"), 2),
            (by("ann").to("/?key=new"), 0),
            (nobody().to("/?key=ann"), 2),
            (nobody().to("/x?a=1&k%65y=%61nn"), 0),
            (cookie("session=ann"), 2),
            (cookie("a=1; session=\"ann\""), 0),
            (cookie("a=1, session=ann"), 0),
            (cookie("session=ann, a=1"), 0),
            (cookie("xsession=ann"), 5),
            (by("").to("/?key="), 0),
        ])
        .await?;
    both.allows([
        (by("ann").to("/?app=a"), 2),
        (by("ann").to("/?app=b"), 2),
        (by("a|b").to("/?app=c"), 2),
        (by("a").to("/?app=b%7Cc"), 2),
        (by("ann"), 5),
    ])
    .await
}

#[tokio::test]
async fn a_repeated_key_is_charged_under_every_value() -> Result<()> {
    let proxy = Setup::new()?
        .limiter("repeats", keyed_by(json!([{"header": KEY}, {"query": "key"}])))
        .start()
        .await?;
    let limiter = proxy.limiter("repeats").await?;
    let naming = |names: &str| names.split(' ').fold(nobody(), |call, name| call.with(KEY, name));
    limiter
        .allows([
            (naming("ann ann"), 2),
            (naming("ann fresh"), 0),
            (naming("fresh ann"), 0),
            (naming("other fresh ann"), 0),
            (by("fresh"), 2),
            (naming("a b c d"), 2),
            (by("a"), 0),
            (by("d"), 0),
            (naming("p q r s t"), 0),
            (by("p"), 2),
            (nobody().to("/?key=ann"), 2),
            (nobody().to("/?key=fresh&key=ann"), 0),
        ])
        .await?;
    limiter.counts("default", "rejected", "ambiguous_key", 1).await?;
    Ok(())
}

#[tokio::test]
async fn only_verified_claims_touch_a_verified_bucket() -> Result<()> {
    let verified = |setup: Setup, name, metadata_key, sources| {
        setup.chain(name, [jwt::filter(metadata_key), filter(name, keyed_by(sources))])
    };
    let claims = json!([
        {"jwt_claim": ["org", "id"]},
        {"jwt_claim": "https://example.com/tenant.id"},
        {"jwt_claim": "account"},
        {"jwt_claim": "sub"},
    ]);
    let setup = verified(Setup::new()?, "claims", "payload", claims);
    let setup =
        verified(setup, "renamed", "user", json!([{"jwt_claim": "sub", "metadata_key": "user"}]));
    let setup = verified(setup, "mistaken", "user", json!([{"jwt_claim": "sub"}]));
    let proxy = setup
        .limiter("unverified", keyed_by(json!([{"unverified_jwt_claim": "sub"}])))
        .start()
        .await?;
    let [claims, renamed, mistaken, unverified] =
        proxy.limiters(["claims", "renamed", "mistaken", "unverified"]).await?;

    let ann = || json!({"sub": "ann"});
    claims
        .allows([
            (forged(ann()), 5),
            (token(ann()), 2),
            (token(json!({"sub": "ann", "jti": "another token"})), 0),
            (token(json!({"sub": "ann", "org": {"id": "ann"}})), 2),
            (token(json!({"sub": "bob", "org": {"id": "ann"}})), 0),
            (token(json!({"https://example.com/tenant.id": "t"})), 2),
            (token(json!({"account": 42})), 2),
            (token(json!({"account": "42"})), 0),
            (token(json!({"account": 43})), 2),
            (token(json!({"account": 1_234_567_890_123_u64})), 2),
            (token(json!({"account": "1234567890123"})), 0),
        ])
        .await?;
    renamed.allows([(token(ann()), 2), (token(json!({"sub": "bob"})), 2)]).await?;
    assert_eq!(renamed.faults().await?, [""; 0]);
    unverified
        .allows([
            (forged(ann()), 2),
            (token(ann()), 0),
            (nobody().with("authorization", "Bearer a.b.c"), 5),
        ])
        .await?;

    assert_eq!(mistaken.race(40, |_| token(ann())).await?, 5);
    mistaken.reports("claim_missing", "payload_in_metadata").await
}

#[tokio::test]
async fn the_address_is_the_one_envoy_trusts() -> Result<()> {
    let behind = |name, hops: u32, address: Value| {
        let office = json!({"name": "office", "match": {"address": "10.0.0.0/8"}, "exempt": true});
        let config = merge(keyed_by(json!([{"address": address}])), json!({"rules": [office]}));
        Listener::new(name)
            .filters([filter(name, config)])
            .with_manager(json!({"use_remote_address": true, "xff_num_trusted_hops": hops}))
    };
    let proxy = Setup::new()?
        .listener(behind("edge", 0, json!({})))
        .listener(behind("balanced", 1, json!({})))
        .listener(behind("grouped", 1, json!({"ipv4_prefix": 24, "ipv6_prefix": 48})))
        .start()
        .await?;
    let [edge, balanced, grouped] = proxy.limiters(["edge", "balanced", "grouped"]).await?;
    // These addresses are only text in a header.
    let from = |hops| nobody().with("x-forwarded-for", hops);
    edge.allows([(from("192.0.2.1"), 2), (from("192.0.2.2"), 0), (from("10.0.0.1"), 0)]).await?;
    balanced
        .allows([
            (from("192.0.2.1"), 2),
            (from("192.0.2.2"), 2),
            (from("10.0.0.1, 192.0.2.1"), 0),
            (from("::ffff:192.0.2.1"), 0),
            (from("2001:db8:0:1::1"), 2),
            (from("2001:db8:0:1:ffff::2"), 0),
            (from("2001:db8:0:2::1"), 2),
            (from("64:ff9b::192.0.2.1"), 0),
            (from("64:ff9b::192.0.2.3"), 2),
            (from("64:ff9b::192.0.2.4"), 2),
            (from("64:ff9b::10.0.0.1"), 2),
            (from("10.0.0.1"), 50),
        ])
        .await?;
    grouped
        .allows([
            (from("192.0.2.1"), 2),
            (from("192.0.2.2"), 0),
            (from("198.51.100.1"), 2),
            (from("2001:db8:0:1::1"), 2),
            (from("2001:db8:0:2::1"), 0),
        ])
        .await
}

/// A self-signed certificate, as an entry of Envoy's `tls_certificates`.
fn certificate(dir: &Path, name: &str, extension: &str) -> Result<Value> {
    let (chain, key) = (dir.join(format!("{name}.pem")), dir.join(format!("{name}.key")));
    let made = std::process::Command::new("openssl")
        .args("req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '))
        .args(["-subj", &format!("/CN={name}"), "-addext", extension])
        .args([Path::new("-out"), &chain, Path::new("-keyout"), &key])
        .output()?;
    anyhow::ensure!(made.status.success(), "{made:?}");
    Ok(json!({"certificate_chain": {"filename": chain}, "private_key": {"filename": key}}))
}

fn tls(side: &str, context: Value) -> Value {
    let message = format!("envoy.extensions.transport_sockets.tls.v3.{side}TlsContext");
    json!({"transport_socket": {"name": "tls", "typed_config": config::typed(&message, context)}})
}

/// Envoy plays the callers too: the listener `callers` sends `/NAME` on with that certificate.
#[tokio::test]
async fn mtls_peers_are_named_by_their_certificates() -> Result<()> {
    let (dir, port) = (tempfile::tempdir()?, Port::reserve()?);
    let (mut setup, mut callers, mut trusted) =
        (Setup::new()?, Listener::new("callers"), String::new());
    for (name, extension) in [
        ("web", "subjectAltName=URI:spiffe://test/web"),
        ("renewed", "subjectAltName=URI:spiffe://test/web,DNS:other.test"),
        ("batch", "subjectAltName=URI:spiffe://test/batch"),
        ("dns", "subjectAltName=DNS:dns.test"),
        ("subject", "extendedKeyUsage=clientAuth"),
    ] {
        let own = json!({"common_tls_context": {"tls_certificates": [certificate(dir.path(), name, extension)?]}});
        trusted += &std::fs::read_to_string(dir.path().join(format!("{name}.pem")))?;
        setup = setup.edit(|envoy| {
            envoy.cluster(merge(config::cluster(name, port.address()), tls("Upstream", own)))
        });
        callers = callers.route(config::route(&format!("/{name}"), name));
    }
    let context = json!({"require_client_certificate": true, "common_tls_context": {
        "tls_certificates": [certificate(dir.path(), "server", "subjectAltName=DNS:server.test")?],
        "validation_context": {"trusted_ca": {"inline_string": trusted}},
    }});
    let overrides = json!({"overrides": [{"key": "spiffe://test/batch", "burst": 3}, {"key": "dns.test", "burst": 4}]});
    let secured = Listener::new("peers")
        .filters([filter("peers", merge(keyed_by(json!([{"peer_identity": true}])), overrides))])
        .with_chain(tls("Downstream", context))
        .with(json!({"address": config::socket_address(port.address())}));
    let proxy = setup.listener(callers).listener(secured).start().await?;
    let allowances = [("/web", 2), ("/renewed", 0), ("/batch", 3), ("/dns", 4), ("/subject", 2)];
    proxy
        .limiter("callers")
        .await?
        .allows(allowances.map(|(path, count)| (nobody().to(path), count)))
        .await
}

#[tokio::test]
async fn requests_without_a_key_share_a_bucket_or_are_denied_or_allowed() -> Result<()> {
    let missing = |mode| {
        merge(allowing(2), json!({"client": {"missing": mode}, "exempt_paths": ["/healthz"]}))
    };
    let proxy = Setup::new()?
        .limiter("shared", missing("anonymous"))
        .limiter("deny", missing("deny"))
        .limiter("allow", merge(missing("allow"), pinned("1/day", 20)))
        .start()
        .await?;
    let [shared, deny, allow] = proxy.limiters(["shared", "deny", "allow"]).await?;
    let preflight = |call: Call| {
        call.method("OPTIONS")
            .with("origin", "http://localhost")
            .with("access-control-request-method", "GET")
    };
    let health = || nobody().to("/healthz?verbose");
    shared
        .allows([
            (preflight(nobody()), 50),
            (preflight(by("ann")), 2),
            (by("bob").method("OPTIONS"), 2),
            (nobody(), 2),
            (by("  "), 0),
            (by("anonymous"), 2),
            (health(), 50),
            (nobody().to("/healthz/../admin"), 0),
            (nobody().to("/healthzz"), 0),
        ])
        .await?;
    deny.allows([
        (nobody(), 0),
        (by(""), 0),
        (by("ann"), 2),
        (preflight(nobody()), 50),
        (health(), 50),
    ])
    .await?;
    deny.counts("default", "rejected", "missing_key", 2).await?;
    deny.counts("default", "exempt", "ok", 50).await?;
    allow.allows([(health(), 50), (nobody(), 20), (health(), 50)]).await
}
