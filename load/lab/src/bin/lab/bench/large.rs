//! What large configs cost in each build, apart from their requests.

use super::traffic::{Load, Traffic};
use super::{cases, share_of_a_core};
use anyhow::{Context, Result};
use serde_json::{Value, json};
use std::net::SocketAddr;
use std::time::Duration;
use tidegate_lab::config::{Build, MAIN};
use tidegate_lab::model::CLIENT_HEADER;
use tidegate_lab::{Client, get};

const BUILDS: [Build; 2] = [Build::Wasm, Build::Native];
const LIMITERS: usize = 200;
const OVERRIDES: usize = 50_000;
const WORKERS: usize = 16;

/// Limiters that have each served one request, and then gone quiet.
pub async fn idle_limiters(upstream: SocketAddr, length: Duration) -> Result<()> {
    for build in BUILDS {
        let bootstrap = cases::many_limiters(upstream, LIMITERS, json!({}));
        let envoy = bootstrap.build(build).workers(WORKERS).start().await?;
        for address in envoy.listeners().await?.into_values() {
            Client::new(address).send(get("/", &[(CLIENT_HEADER, "ann")])).await?;
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
        let percent = share_of_a_core(&envoy, length).await? * 100.0;
        envoy.ensure_tidegate_ran().await?;
        println!(
            "\n{build:?}: {LIMITERS} idle limiters on {WORKERS} workers take {percent:.1}% of a core, Envoy's part included"
        );
    }
    Ok(())
}

pub async fn overrides(upstream: SocketAddr) -> Result<()> {
    for build in BUILDS {
        let none = resident_megabytes(upstream, build, json!({})).await?;
        let many = json!({"overrides": cases::overrides(OVERRIDES)});
        let many = resident_megabytes(upstream, build, many).await?;
        println!(
            "\n{build:?}: on {WORKERS} workers Envoy holds {many:.0} MB with {OVERRIDES} overrides, and {none:.0} MB with none"
        );
    }
    Ok(())
}

async fn resident_megabytes(upstream: SocketAddr, build: Build, patch: Value) -> Result<f64> {
    let bootstrap = cases::many_limiters(upstream, 1, patch);
    let envoy = bootstrap.build(build).workers(WORKERS).start().await?;
    // There are connections enough to reach every worker.
    Load::connect(envoy.address(MAIN), Traffic::USUAL)
        .await?
        .send_while(|sent| sent < 1000)
        .await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    envoy.ensure_tidegate_ran().await?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", envoy.pid()))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0 / 1e6)
}
