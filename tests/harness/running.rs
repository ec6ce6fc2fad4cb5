//! A running Envoy with Tidegate in it, however it was configured.

use super::*;
use std::rc::Rc;
use tidegate_lab::{Client, Envoy, Reply};

const TRAP: &str = "Function: proxy_on_";

/// Dropping it fails the test if a VM trapped, which failing open would otherwise hide.
pub struct Running {
    pub envoy: Rc<Envoy>,
    pub may_trap: bool,
    status_listener: &'static str,
}

impl Running {
    pub fn new(envoy: Envoy, status_listener: &'static str) -> Self {
        Self { envoy: Rc::new(envoy), may_trap: false, status_listener }
    }

    /// The limiter on the listener of the same name.
    pub async fn limiter(&self, name: &str) -> Result<Limiter> {
        self.limiter_on(name, name).await
    }

    /// Its client has enough connections to meet every worker.
    pub async fn limiter_on(&self, listener: &str, name: &str) -> Result<Limiter> {
        Ok(Limiter {
            name: name.into(),
            client: Client::new(self.envoy.address(listener)).connect(8).await?,
            envoy: self.envoy.clone(),
            status_listener: self.status_listener,
        })
    }

    pub async fn limiters<const N: usize>(&self, names: [&str; N]) -> Result<[Limiter; N]> {
        let limiters =
            futures_util::future::try_join_all(names.map(|name| self.limiter(name))).await?;
        Ok(limiters.try_into().ok().unwrap())
    }

    /// The status view of all limiters.
    pub async fn status(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&status_page(&self.envoy, self.status_listener).await?.body)?)
    }

    /// All metrics, as Prometheus would scrape them.
    pub async fn metrics(&self) -> Result<String> {
        Ok(self.envoy.admin("/stats/prometheus").await?.text())
    }

    pub fn lines(&self, text: &str) -> Vec<String> {
        self.envoy.log().lines().filter(|line| line.contains(text)).map(Into::into).collect()
    }

    /// Waits for a log line that contains `text`.
    pub async fn logged(&self, text: &str) -> Result<String> {
        Ok(until(text, async || Ok(self.lines(text)), |lines| !lines.is_empty()).await?.remove(0))
    }

    /// The bytes on Envoy's heap, which holds the shared data but not the VMs' own memory.
    pub async fn allocated(&self) -> Result<u64> {
        let page: Value = serde_json::from_slice(&self.envoy.admin("/memory").await?.body)?;
        let bytes = page["allocated"].as_str().unwrap().parse()?;
        anyhow::ensure!(bytes > 0, "this Envoy does not report its memory");
        Ok(bytes)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.may_trap && !std::thread::panicking() {
            assert_eq!(self.lines(TRAP), [""; 0], "a VM trapped");
            assert_eq!(self.lines(tidegate_lab::PANIC), [""; 0], "the native build panicked");
        }
    }
}

pub(crate) async fn status_page(envoy: &Envoy, listener: &str) -> Result<Reply> {
    Client::new(envoy.address(listener)).send(nobody().request()).await
}
