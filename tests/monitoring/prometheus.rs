//! A real Prometheus on the shipped config.

use super::read;
use anyhow::{Context, Result, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use std::net::SocketAddr;
use tempfile::TempDir;
use tidegate_lab::{Client, Port, eventually, get};
use tokio::process::{Child, Command};

/// Killed when dropped.
pub struct Prometheus {
    _child: Child,
    _dir: TempDir,
    port: Port,
}

impl Prometheus {
    pub async fn scraping(admin: SocketAddr) -> Result<Self> {
        let (dir, port) = (tempfile::tempdir()?, Port::reserve()?);
        let config = read("envoy/monitoring/prometheus.yml")?
            .replace("127.0.0.1:9901", &admin.to_string())
            .replace("scrape_interval: 5s", "scrape_interval: 1s");
        std::fs::write(dir.path().join("prometheus.yml"), config)?;
        let alerts = read("envoy/monitoring/alerts.yml")?;
        std::fs::write(dir.path().join("alerts.yml"), alerts)?;
        let child = Command::new("prometheus")
            .arg(format!("--web.listen-address={}", port.address()))
            .arg("--log.level=warn")
            .current_dir(dir.path())
            .kill_on_drop(true)
            .spawn()
            .context("cannot run prometheus: use `make test-monitoring`")?;
        let prometheus = Self { _child: child, _dir: dir, port };
        eventually("Prometheus", async || prometheus.api("rules").await.ok()).await?;
        Ok(prometheus)
    }

    pub async fn api(&self, path: &str) -> Result<Value> {
        let request = get(&format!("/api/v1/{path}"), &[]);
        let reply = Client::new(self.port.address()).send(request).await?;
        ensure!(reply.status() == 200, "{}", reply.text());
        Ok(serde_json::from_slice::<Value>(&reply.body)?["data"].take())
    }

    /// The labels of each series that has a number now.
    pub async fn query(&self, query: &str) -> Result<Vec<Value>> {
        let path = format!("query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        let data = self.api(&path).await.with_context(|| query.to_owned())?;
        let series = data["result"].as_array().into_iter().flatten();
        let numbers = series.filter(|series| series["value"][1] != "NaN");
        Ok(numbers.map(|series| series["metric"].clone()).collect())
    }
}
