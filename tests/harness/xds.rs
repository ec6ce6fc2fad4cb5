//! Changing a running Envoy's limiter through file-based xDS.

use super::*;
use std::path::PathBuf;
use tempfile::TempDir;
use tidegate_lab::config::typed;

/// The name of the listener, and of its limiter.
pub const LIVE: &str = "live";

#[derive(Clone, Copy, PartialEq)]
pub enum Channel {
    /// Replaces the listener, and drains the old one.
    Lds,
    /// Replaces the filter's config under open connections.
    Ecds,
}

pub struct Xds {
    channel: Channel,
    dir: TempDir,
}

impl Xds {
    /// Adds the listener [`LIVE`] to `setup`, at first with `plugin`.
    pub fn attach(setup: Setup, channel: Channel, plugin: Plugin) -> Result<(Setup, Self)> {
        let xds = Self { channel, dir: tempfile::tempdir()? };
        let setup = xds
            .write(plugin)?
            .iter()
            .fold(setup, |setup, (name, value)| setup.edit(|envoy| envoy.env(name, value)));
        let source = json!({"path_config_source": {"path": xds.path()}});
        let setup = match channel {
            Channel::Lds => setup.edit(|envoy| {
                envoy
                    .with(json!({"dynamic_resources": {"lds_config": source}}))
                    .args(&["--drain-strategy", "immediate"])
            }),
            Channel::Ecds => {
                let mut filter = Plugin::from_text("").filter();
                Build::chosen().adapt(&mut filter);
                let kind = &filter["typed_config"]["@type"];
                let discovery = json!({"config_source": source, "type_urls": [kind]});
                setup.chain(LIVE, [json!({"name": LIVE, "config_discovery": discovery})])
            }
        };
        Ok((setup, xds))
    }

    /// Says whether Envoy accepted the update.
    pub async fn push(&self, proxy: &Proxy, plugin: Plugin) -> Result<bool> {
        let prefix = match self.channel {
            Channel::Lds => "listener_manager.lds.update_",
            Channel::Ecds => "extension_config_discovery.http_filter.live.update_",
        };
        let counts = async || {
            let stats = proxy.envoy.stats(prefix).await?;
            Ok(["success", "rejected", "failure"].map(|name| stats[&format!("{prefix}{name}")]))
        };
        let before = counts().await?;
        self.write(plugin)?;
        let after = until("Envoy to read the update", counts, |after| *after != before).await?;
        let warming = async || proxy.envoy.stat("listener_manager.total_listeners_warming").await;
        until("the listener to warm", warming, |count| *count == Some(0)).await?;
        Ok(after[0] > before[0])
    }

    fn path(&self) -> PathBuf {
        self.dir.path().join("resources.json")
    }

    /// Returns the variables that Envoy needs for it.
    fn write(&self, plugin: Plugin) -> Result<Vec<(String, String)>> {
        let mut filter = plugin.name(LIVE).filter();
        let variables = Build::chosen().adapt(&mut filter);
        let resource = match self.channel {
            Channel::Lds => {
                let listener =
                    Listener::new(LIVE).filters([filter]).route(config::route("/", UPSTREAM));
                typed("envoy.config.listener.v3.Listener", listener.into())
            }
            Channel::Ecds => typed(
                "envoy.config.core.v3.TypedExtensionConfig",
                merge(filter, json!({"name": LIVE})),
            ),
        };
        // Envoy watches for a rename.
        let draft = self.dir.path().join("draft");
        std::fs::write(&draft, json!({"resources": [resource]}).to_string())?;
        std::fs::rename(draft, self.path())?;
        Ok(variables)
    }
}
