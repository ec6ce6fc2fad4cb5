//! A real Envoy as a child process.

use crate::{Client, Port, Reply, eventually, get};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;

/// How to run Envoy. [`crate::config::Bootstrap`] fills this in for generated configs.
pub struct Launch {
    /// The bootstrap, in YAML or JSON.
    pub config: String,
    /// The port that `config` gives to the admin interface.
    pub admin: Port,
    pub workers: usize,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
}

impl Launch {
    /// Runs `$ENVOY` and waits until it serves. If it exits instead, the error holds its log.
    pub async fn start(self) -> Result<Envoy> {
        let dir = tempfile::tempdir()?;
        let config = dir.path().join("envoy.yaml");
        std::fs::write(&config, &self.config)?;
        let log = File::options().create(true).append(true).open(dir.path().join(LOG))?;
        let binary =
            std::env::var_os("ENVOY").map_or_else(|| PathBuf::from("envoy"), PathBuf::from);
        let child = Command::new(&binary)
            .args(["--disable-hot-restart", "--file-flush-interval-msec", "100"])
            .args(["--concurrency", &self.workers.to_string()])
            .arg("--config-path")
            .arg(config)
            .args(self.args)
            .envs(self.env)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .with_context(|| {
                format!("cannot run {}: use make, or set ENVOY=/path/to/envoy", binary.display())
            })?;
        let mut envoy = Envoy { child, dir, admin: self.admin, listeners: BTreeMap::new() };
        envoy
            .wait_until_live()
            .await
            .with_context(|| format!("Envoy did not start:\n{}", envoy.log()))?;
        envoy.listeners = envoy.listeners().await?;
        Ok(envoy)
    }
}

/// What the native build logs where the wasm build would trap.
pub const PANIC: &str = "a bug was caught";
const LOG: &str = "envoy.log";
const NATIVE_METRICS: &str = "dynamicmodulescustom.tidegate.";

/// The native build has a metric's family before its labels, and the wasm build after them.
fn as_in_wasm(name: &str) -> String {
    match name.strip_prefix(NATIVE_METRICS).and_then(|name| name.split_once('.')) {
        Some((family, labels)) => format!("wasmcustom.tidegate.{labels}.{family}"),
        None => name.into(),
    }
}

/// Killed when dropped. A drop during a panic prints the end of its log.
pub struct Envoy {
    child: Child,
    dir: TempDir,
    admin: Port,
    listeners: BTreeMap<String, SocketAddr>,
}

impl Envoy {
    /// The address of a listener that existed at start-up. Panics on an unknown name.
    pub fn address(&self, listener: &str) -> SocketAddr {
        *self
            .listeners
            .get(listener)
            .unwrap_or_else(|| panic!("no listener {listener} in {:?}", self.listeners))
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin.address()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Everything written to stdout and stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.dir.path().join(LOG)).unwrap_or_default())
            .into_owned()
    }

    /// Waits for a log line containing `text`, and returns it.
    pub async fn log_line(&self, text: &str) -> Result<String> {
        let find = async || self.log().lines().find(|line| line.contains(text)).map(str::to_owned);
        eventually(&format!("{text:?} in Envoy's log"), find).await
    }

    /// GETs a page of the admin interface.
    pub async fn admin(&self, path: &str) -> Result<Reply> {
        Client::new(self.admin_address()).send(get(path, &[])).await
    }

    /// The counters and gauges whose names contain `text`, which must be safe in a URL. Those of
    /// the native build go by the names that the wasm build gives them.
    pub async fn stats(&self, text: &str) -> Result<BTreeMap<String, u64>> {
        let filter = text.replace('|', "%5C%7C");
        let page = self.admin(&format!("/stats?filter={filter}%7C{NATIVE_METRICS}")).await?;
        ensure!(page.status() == 200, "admin answered {}: {}", page.status(), page.text());
        let parse = |line: &str| {
            let (name, value) = line.rsplit_once(": ")?;
            Some((as_in_wasm(name), value.parse().ok()?))
        };
        Ok(page.text().lines().filter_map(parse).filter(|(name, _)| name.contains(text)).collect())
    }

    /// One counter or gauge, by its whole name.
    pub async fn stat(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.stats(name).await?.remove(name))
    }

    /// Such as `1.36.4`.
    pub async fn version(&self) -> Result<String> {
        let info: Value = serde_json::from_slice(&self.admin("/server_info").await?.body)?;
        let version = info["version"].as_str().and_then(|build| build.split('/').nth(1));
        Ok(version.context("admin gave no version")?.to_owned())
    }

    /// The sum of the ceilings in force, if there are any. A gauge at zero means none.
    pub async fn ceiling(&self) -> Result<Option<u64>> {
        let gauges = self.stats(".ceiling").await?;
        Ok(gauges
            .into_iter()
            .filter(|(name, rate)| name.ends_with(".ceiling") && *rate > 0)
            .map(|(_, rate)| rate)
            .reduce(u64::saturating_add))
    }

    /// Fails unless Tidegate has been deciding requests: a module that fails open looks like a fast one.
    pub async fn ensure_tidegate_ran(&self) -> Result<()> {
        // The native build's counts reach Envoy on a tick.
        let decided = async || {
            let stats = self.stats("wasmcustom.tidegate").await.ok()?;
            stats.into_iter().find(|(name, count)| name.ends_with(".requests") && *count > 0)
        };
        eventually("Tidegate to count a request", decided)
            .await
            .with_context(|| self.log_tail())?;
        ensure!(!self.log().contains(PANIC), "Tidegate panicked:\n{}", self.log_tail());
        if let Some((_, trap)) = self.log().split_once("Function: proxy_on_") {
            bail!("Tidegate trapped in proxy_on_{trap:.2000}");
        }
        Ok(())
    }

    /// The addresses of the listeners active now.
    pub async fn listeners(&self) -> Result<BTreeMap<String, SocketAddr>> {
        let page: Value =
            serde_json::from_slice(&self.admin("/listeners?format=json").await?.body)?;
        let parse = |status: &Value| {
            let socket = &status["local_address"]["socket_address"];
            let port = socket["port_value"].as_u64()?.try_into().ok()?;
            Some((
                status["name"].as_str()?.to_owned(),
                SocketAddr::new(socket["address"].as_str()?.parse().ok()?, port),
            ))
        };
        Ok(page["listener_statuses"].as_array().into_iter().flatten().filter_map(parse).collect())
    }

    fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(40)..].join("\n")
    }

    async fn wait_until_live(&mut self) -> Result<()> {
        let settled = async || {
            if let Ok(Some(status)) = self.child.try_wait() {
                return Some(Err(status));
            }
            // Admin says LIVE before the workers have taken their listeners.
            let started = self.stat("listener_manager.workers_started").await.ok()?;
            (started == Some(1)).then_some(Ok(()))
        };
        match eventually("Envoy's workers", settled).await? {
            Ok(()) => Ok(()),
            Err(status) => bail!("{status}"),
        }
    }
}

impl Drop for Envoy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("The end of Envoy's log:\n{}", self.log_tail());
        }
    }
}
