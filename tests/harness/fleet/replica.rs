//! One real Envoy of a fleet.

use super::NAME;
use crate::{Limiter, Running, by};
use anyhow::{Context, Result, ensure};
use derive_more::Deref;
use serde_json::{Value, json};
use std::net::SocketAddr;
use tidegate::runtime::status::{FleetStatus, Status};
use tidegate_lab::config::{Bootstrap, Listener, MAIN, Plugin, merge};
use tidegate_lab::model::CLIENT_HEADER;
use tidegate_lab::shipped::STATUS;
use tidegate_lab::{eventually, repository_path};

pub const SECRET: &str = "a secret that the whole fleet shares";

/// A file under `envoy/fleet/`, with each `(host, port)` in it moved to a loopback address.
pub fn shipped(name: &str, moves: &[(&str, u16, SocketAddr)]) -> Result<Vec<Value>> {
    let mut text = std::fs::read_to_string(repository_path("envoy/fleet").join(name))?;
    for (host, port, to) in moves {
        let from = format!("address: {host}, port_value: {port}");
        ensure!(text.contains(&from), "{name} has no {from}");
        text = text.replace(&from, &format!("address: {}, port_value: {}", to.ip(), to.port()));
    }
    let text = text.replace("dist/tidegate.wasm", &json!(Plugin::module_path()).to_string());
    let documents =
        serde_yaml_ng::Deserializer::from_str(&text).map(serde::Deserialize::deserialize);
    Ok(documents.collect::<Result<_, _>>()?)
}

/// The shipped cluster `redis`, pointed at `store`.
pub fn redis_cluster(store: SocketAddr) -> Result<Value> {
    Ok(shipped("envoy.yaml", &[("valkey", 6379, store)])?[0]["static_resources"]["clusters"][1]
        .take())
}

/// A fleet's config, with `patch` merged in.
pub fn limiter(patch: Value) -> Value {
    let mut config = merge(json!({"name": NAME, "fleet": {"cluster": "redis"}}), patch);
    config["client"]["key"] = json!([{"header": CLIENT_HEADER}]);
    config
}

pub fn plugin(config: Value) -> Plugin {
    Plugin::tidegate(config).env("TIDEGATE_SECRET", SECRET)
}

/// A proxy that lacks only its cluster for Redis. `dress` is applied to each of Tidegate's roles.
pub fn bootstrap(
    config: &Value,
    upstream: SocketAddr,
    with_service: bool,
    dress: impl Fn(Plugin) -> Plugin,
) -> Bootstrap {
    let role = |role: &str| dress(plugin(json!({"role": role})).name(role));
    let bootstrap = Bootstrap::proxy(upstream, [dress(plugin(config.clone())).filter()])
        .listener(Listener::new(STATUS).filters([role("status").filter()]));
    if with_service { bootstrap.service(role("controller")) } else { bootstrap }
}

#[derive(Deref)]
pub struct Replica {
    #[deref]
    limiter: Limiter,
    running: Running,
}

impl Replica {
    pub async fn start(bootstrap: Bootstrap) -> Result<Self> {
        let running = Running::new(bootstrap.start().await?, STATUS);
        Ok(Self { limiter: running.limiter_on(MAIN, NAME).await?, running })
    }

    pub async fn join(
        config: &Value,
        upstream: SocketAddr,
        store: SocketAddr,
        with_service: bool,
    ) -> Result<Self> {
        Self::start(
            bootstrap(config, upstream, with_service, |plugin| plugin)
                .cluster(redis_cluster(store)?),
        )
        .await
    }

    /// Three replicas that know of each other. Only the first has the controller service.
    pub async fn three(
        config: &Value,
        upstream: SocketAddr,
        store: SocketAddr,
    ) -> Result<Vec<Self>> {
        let joining = [true, false, false]
            .map(|with_service| Self::join(config, upstream, store, with_service));
        let replicas = futures_util::future::try_join_all(joining).await?;
        for replica in &replicas {
            replica
                .until("a fleet of three", |fleet| fleet.connected && fleet.replicas == 3)
                .await?;
        }
        Ok(replicas)
    }

    /// How many of `count` requests in a row are admitted. The rest must be refused with 429.
    pub async fn admitted(&self, client: &str, count: usize) -> Result<usize> {
        let mut admitted = 0;
        for _ in 0..count {
            let status = self.code(&by(client)).await?;
            ensure!(status == 200 || status == 429, "the answer was {status}");
            admitted += usize::from(status == 200);
        }
        Ok(admitted)
    }

    pub async fn fleet(&self) -> Result<FleetStatus> {
        let status: Status = serde_json::from_value(self.running.status().await?)?;
        status
            .limiters
            .into_iter()
            .find_map(|limiter| limiter.fleet)
            .context("the view shows no fleet")
    }

    /// Waits for the status view to show `what`.
    pub async fn until(&self, what: &str, holds: impl Fn(&FleetStatus) -> bool) -> Result<()> {
        let shown = eventually(what, async || self.fleet().await.ok().filter(&holds)).await;
        let last = self.fleet().await;
        shown.map(drop).with_context(|| format!("the view shows {last:?}"))
    }

    /// Waits for enough syncs that all it has admitted is in Redis, and all in Redis is known here.
    pub async fn synced(&self) -> Result<()> {
        let wanted = self.metric("fleet_syncs").await? + 4;
        self.reaches("fleet_syncs", |syncs| syncs >= wanted).await.map(drop)
    }
}
