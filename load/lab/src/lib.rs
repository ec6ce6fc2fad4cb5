//! Real Envoys on loopback, with an upstream behind them and clients in front.
//!
//! ```no_run
//! use serde_json::json;
//! use tidegate_lab::config::{self, Bootstrap, Plugin};
//! use tidegate_lab::{Client, Upstream, get};
//!
//! # async fn example() -> anyhow::Result<()> {
//! let upstream = Upstream::instant()?;
//! let filter = Plugin::tidegate(json!({"ceiling": {"rate": 100}})).filter();
//! let envoy = Bootstrap::proxy(upstream.address(), [filter]).controller().start().await?;
//! let reply = Client::new(envoy.address(config::MAIN)).send(get("/", &[])).await?;
//! assert_eq!(reply.status(), 200);
//! # Ok(()) }
//! ```

pub mod browser;
mod client;
pub mod config;
pub mod driver;
mod envoy;
pub mod jwt;
pub mod llm;
mod port;
mod server;
pub mod shipped;
pub mod upstream;
mod wait;

pub use client::{Client, Connection, Protocol, Reply, Request, get};
pub use envoy::{Envoy, Launch, PANIC};
pub use port::Port;
pub use server::{Body, Server, whole};
pub use upstream::Upstream;
pub use wait::{PATIENCE, eventually};
pub use {bytes, hyper, tidegate_sim::model};

/// A path under the root of this repository.
pub fn repository_path(relative: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(relative)
}
