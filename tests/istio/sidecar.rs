use super::{exhaust_a_quota, istio, output, remaining};
use anyhow::Result;
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;
use tidegate_lab::config::{Bootstrap, Listener, MAIN, cluster, merge, route, typed};
use tidegate_lab::{Client, Upstream, eventually, get};
use tidegate_tests::istio::{Istio, Workload, edited, shipped};

const EVERY_WAY: [&str; 3] =
    ["wasmplugin-sidecar", "envoyfilter-sidecar", "trafficextension-sidecar"];

#[tokio::test]
async fn limits_verified_subjects_and_stops_their_retries() -> Result<()> {
    let upstream = Upstream::instant()?;
    for file in EVERY_WAY {
        let proxy = istio(Workload::Sidecar, &[file])?.start(upstream.address()).await?;
        let rejection = exhaust_a_quota(&proxy, 200).await?;
        assert!(rejection.header("x-envoy-ratelimited").is_some());
    }
    Ok(())
}

#[tokio::test]
async fn traffic_flows_when_the_module_cannot_be_fetched() -> Result<()> {
    let upstream = Upstream::instant()?;
    for (workload, file) in [
        (Workload::Sidecar, EVERY_WAY[0]),
        (Workload::Sidecar, EVERY_WAY[1]),
        (Workload::Gateway, "wasmplugin-gateway"),
        (Workload::Gateway, "envoyfilter-gateway"),
        (Workload::Waypoint, "wasmplugin-waypoint"),
    ] {
        let proxy =
            istio(workload, &[file])?.with_registry_down().start(upstream.address()).await?;
        let reply = proxy.get_as("ann", "/").await?;
        assert_eq!((reply.status(), remaining(&reply)), (200, None));
    }
    Ok(())
}

#[tokio::test]
async fn applying_a_plugin_again_keeps_what_clients_owe() -> Result<()> {
    let upstream = Upstream::instant()?;
    let slow = edited(&shipped("istio/wasmplugin-sidecar.yaml"), "rate: 100", "rate: 1/day");
    let istio = Istio::new(Workload::Sidecar).apply(&slow)?;
    let proxy = istio.start(upstream.address()).await?;
    for _ in 0..10 {
        proxy.get_as("ann", "/").await?;
    }
    let wider = edited(&slow, "burst: 200", "burst: 300");
    istio.apply(&edited(&wider, "[/healthz", "[/new, /healthz"))?.update(&proxy)?;
    let updated =
        async || remaining(&proxy.get_as("bob", "/new").await.ok()?).is_none().then_some(());
    eventually("the new config", updated).await?;
    assert_eq!(remaining(&proxy.get_as("ann", "/").await?), Some(289));
    Ok(())
}

/// A self-signed workload certificate, as Envoy's TLS settings name it.
fn certificate(directory: &Path, account: &str) -> Result<Value> {
    let [chain, key] = ["crt", "key"].map(|end| directory.join(format!("{account}.{end}")));
    let identity = format!("subjectAltName=URI:spiffe://cluster.local/ns/default/sa/{account}");
    let mut openssl = Command::new("openssl");
    openssl.args("req -x509 -newkey rsa:2048 -nodes -days 1".split(' '));
    openssl.args(["-subj", &format!("/O={account}"), "-addext", &identity]);
    output(openssl.arg("-out").arg(&chain).arg("-keyout").arg(&key))?;
    Ok(json!({"certificate_chain": {"filename": chain}, "private_key": {"filename": key}}))
}

fn tls(side: &str, context: Value) -> Value {
    let message = format!("envoy.extensions.transport_sockets.tls.v3.{side}TlsContext");
    json!({"name": "tls", "typed_config": typed(&message, context)})
}

#[tokio::test]
async fn callers_without_a_token_are_told_apart_by_mtls_identity() -> Result<()> {
    let (upstream, directory) = (Upstream::instant()?, tempfile::tempdir()?);
    let mut trusted = String::new();
    let mut accounts = Vec::new();
    for account in ["web", "batch"] {
        accounts.push((account, certificate(directory.path(), account)?));
        trusted += &std::fs::read_to_string(directory.path().join(format!("{account}.crt")))?;
    }
    let inbound = tls(
        "Downstream",
        json!({
            "require_client_certificate": true,
            "common_tls_context": {
                "tls_certificates": [certificate(directory.path(), "my-app")?],
                "validation_context": {"trusted_ca": {"inline_string": trusted}},
            },
        }),
    );
    for (workload, file) in [
        (Workload::Sidecar, "wasmplugin-sidecar"),
        (Workload::Sidecar, "envoyfilter-sidecar"),
        (Workload::Waypoint, "wasmplugin-waypoint"),
    ] {
        let istio = istio(workload, &[file, "status"])?.with_tls(inbound.clone());
        let proxy = istio.start(upstream.address()).await?;
        let mut callers = Bootstrap::default();
        for (account, certificate) in &accounts {
            let outbound =
                tls("Upstream", json!({"common_tls_context": {"tls_certificates": [certificate]}}));
            callers =
                callers.listener(Listener::new(account).route(route("/", account))).cluster(merge(
                    cluster(account, proxy.envoy.address(MAIN)),
                    json!({"transport_socket": outbound}),
                ));
        }
        let callers = callers.start().await?;
        for (account, _) in &accounts {
            let client = Client::new(callers.address(account));
            assert_eq!(remaining(&client.send(get("/", &[])).await?), Some(199));
            let identity = format!("spiffe://cluster.local/ns/default/sa/{account}");
            eventually(&identity, async || {
                client.send(get("/", &[])).await.ok()?;
                proxy.status().await.ok()?.to_string().contains(&identity).then_some(())
            })
            .await?;
        }
    }
    Ok(())
}
