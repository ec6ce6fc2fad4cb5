//! Ways to reach the store: passwords, ACL users, TLS and the shipped files.

use super::envoys::patient;
use super::{assert_shared, with_each_store};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use std::process::Command;
use tidegate_lab::config::{Bootstrap, merge, typed};
use tidegate_lab::{Port, Server, Upstream, repository_path};
use tidegate_tests::fleet::{Kind, Replica, SECRET, Store, bootstrap, redis_cluster, shipped};

with_each_store!(an_acl_user_syncs_over_tls);

const PASSWORD: &str = "correct-horse";

async fn start_as(
    user: &str,
    password: &str,
    upstream: &Upstream,
    cluster: &Value,
) -> Result<Replica> {
    let log_in = |plugin: tidegate_lab::config::Plugin| {
        plugin.env("TIDEGATE_REDIS_USERNAME", user).env("TIDEGATE_REDIS_PASSWORD", password)
    };
    Replica::start(
        bootstrap(&patient(40), upstream.address(), true, log_in).cluster(cluster.clone()),
    )
    .await
}

async fn an_acl_user_syncs_over_tls(kind: Kind) -> Result<()> {
    let (dir, port, upstream) = (tempfile::tempdir()?, Port::reserve()?, Upstream::instant()?);
    let [key, cert] =
        ["key.pem", "cert.pem"].map(|name| dir.path().join(name).display().to_string());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=store".split(' ');
    ensure!(
        Command::new("openssl")
            .args(request)
            .args(["-keyout", &key, "-out", &cert])
            .output()?
            .status
            .success()
    );
    let tls_port = port.address().port().to_string();
    let tls = [
        "--tls-port",
        &tls_port,
        "--tls-key-file",
        &key,
        "--tls-cert-file",
        &cert,
        "--tls-auth-clients",
        "no",
    ];
    let store = Store::start_with(kind, &tls).await?;

    let manual = std::fs::read_to_string(repository_path("docs/fleet.md"))?;
    let documented = manual.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    store.run(&documented.replace("PASSWORD", PASSWORD))?;
    store.run("CONFIG SET requirepass for-the-default-user")?;
    let context =
        json!({"common_tls_context": {"validation_context": {"trusted_ca": {"filename": cert}}}});
    let context = typed("envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext", context);
    let socket = json!({"transport_socket": {"name": "envoy.transport_sockets.tls", "typed_config": context}});
    let cluster = merge(redis_cluster(port.address())?, socket);
    let (named, default) = tokio::try_join!(
        start_as("tidegate", PASSWORD, &upstream, &cluster),
        start_as("", "for-the-default-user\r\n", &upstream, &cluster),
    )?;
    named.until("a sync", |fleet| fleet.connected).await?;
    assert_shared(&named, &default, "ann").await?;
    assert!(!named.envoy.log().contains(PASSWORD));
    Ok(())
}

#[tokio::test]
async fn a_wrong_password_is_named_but_never_shown() -> Result<()> {
    let store = Store::start_with(Kind::Valkey, &["--requirepass", "another"]).await?;
    let replica =
        start_as("", PASSWORD, &Upstream::instant()?, &redis_cluster(store.address())?).await?;
    replica.envoy.log_line("it refused the user or password").await?;
    assert!(!format!("{} {:?}", replica.envoy.log(), replica.fleet().await?).contains(PASSWORD));
    Ok(())
}

#[tokio::test]
async fn the_shipped_envoy_config_syncs() -> Result<()> {
    let (store, upstream) = (Store::start(Kind::Valkey).await?, Upstream::instant()?);
    let moves = [
        ("0.0.0.0", 10000, Server::ANY_LOOPBACK_PORT),
        ("fleet-upstream", 8080, upstream.address()),
        ("valkey", 6379, store.address()),
    ];
    let mut config = shipped("envoy.yaml", &moves)?.remove(0);
    config["static_resources"]["listeners"][0]["enable_reuse_port"] = json!(false);
    let replica =
        Replica::start(Bootstrap::default().with(config).env("TIDEGATE_SECRET", SECRET)).await?;
    replica.synced().await?;
    assert_eq!(replica.admitted("ann", 1).await?, 1);
    replica.envoy.ensure_tidegate_ran().await
}

#[tokio::test]
async fn the_istio_manifests_cluster_and_config_sync() -> Result<()> {
    let (store, upstream) = (Store::start(Kind::Valkey).await?, Upstream::instant()?);
    let manifests =
        shipped("istio.yaml", &[("valkey.tidegate.svc.cluster.local", 6379, store.address())])?;
    let cluster = manifests[0]["spec"]["configPatches"][0]["patch"]["value"].clone();
    let proxy =
        bootstrap(&manifests[1]["spec"]["pluginConfig"], upstream.address(), false, |plugin| {
            plugin
        });
    Replica::start(proxy.cluster(cluster)).await?.until("a sync", |fleet| fleet.connected).await
}
