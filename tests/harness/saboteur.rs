//! Drives the test-only build in `tests/fixtures/saboteur.rs`.

use super::*;
use tidegate_lab::{Client, Reply, repository_path};

const NAME: &str = "saboteur";

/// The same plugin, from the build that shares its VM with the saboteur.
pub fn rebuilt(plugin: Plugin) -> Plugin {
    plugin.module(&repository_path("target/wasm32-unknown-unknown/module/examples/saboteur.wasm"))
}

/// `role` is `service` for the one that traps the main thread's VM.
pub fn plugin(role: &str) -> Plugin {
    rebuilt(Plugin::from_text(role)).name(NAME).with(json!({"root_id": NAME}))
}

pub fn listen(setup: Setup) -> Setup {
    setup.chain(NAME, [plugin("filter").filter()])
}

pub async fn order(proxy: &Proxy, call: Call) -> Result<Reply> {
    Client::new(proxy.envoy.address(NAME)).send(call.request()).await
}

/// `record` is `LIMITER/KIND/ID`. Fails unless it exists.
pub async fn write(proxy: &Proxy, record: &str, value: &[u8]) -> Result<()> {
    let call = nobody().to(&format!("/write/{record}")).with("x-value", json!(value).to_string());
    let written: usize = order(proxy, call).await?.text().parse()?;
    anyhow::ensure!(written > 0, "there is no record {record}");
    Ok(())
}

pub async fn size(proxy: &Proxy, record: &str) -> Result<usize> {
    Ok(order(proxy, nobody().to(&format!("/size/{record}"))).await?.text().parse()?)
}
