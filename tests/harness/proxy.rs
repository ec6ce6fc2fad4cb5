use super::*;
use std::rc::Rc;
use tidegate_lab::config::Bootstrap;
use tidegate_lab::{Client, Envoy, Upstream};

pub(super) const STATUS: &str = "status";
const TRAP: &str = "Function: proxy_on_";

/// The filter of the limiter `name`.
pub fn filter(name: &str, config: Value) -> Value {
    Plugin::tidegate(config).name(name).filter()
}

/// An Envoy yet to start, with the status view, the admin cluster and the cluster [`UPSTREAM`].
pub struct Setup {
    bootstrap: Bootstrap,
    pub upstream: Upstream,
}

impl Setup {
    pub fn new() -> Result<Self> {
        Self::viewed_by(Plugin::tidegate(json!({"role": "status"})))
    }

    /// For limiters that have this `TIDEGATE_SECRET`. Envoy 1.36 gives all the plugins of a `vm_id`
    /// the environment of the first.
    pub fn with_secret(secret: &str) -> Result<Self> {
        Self::viewed_by(
            Plugin::tidegate(json!({"role": "status"}))
                .env(tidegate::request::digest::SECRET_VARIABLE, secret),
        )
    }

    /// For limiters in another VM than the usual one.
    pub fn viewed_by(status: Plugin) -> Result<Self> {
        let upstream = Upstream::instant()?;
        let bootstrap = Bootstrap::default()
            .listener(Listener::new(STATUS).filters([status.name(STATUS).filter()]))
            .cluster(config::cluster(UPSTREAM, upstream.address()))
            .admin_cluster();
        Ok(Self { bootstrap, upstream })
    }

    /// A limiter on a listener of the same name, in front of [`UPSTREAM`].
    pub fn limiter(self, name: &str, config: Value) -> Self {
        self.chain(name, [filter(name, config)])
    }

    /// A listener with these filters, in front of [`UPSTREAM`].
    pub fn chain(self, name: &str, filters: impl IntoIterator<Item = Value>) -> Self {
        self.listener(Listener::new(name).filters(filters))
    }

    /// Adds a listener whose last route leads to [`UPSTREAM`].
    pub fn listener(self, listener: Listener) -> Self {
        self.edit(|envoy| envoy.listener(listener.route(config::route("/", UPSTREAM))))
    }

    /// A further cluster for the same upstream, with stats of its own.
    pub fn cluster(self, name: &str) -> Self {
        let cluster = config::cluster(name, self.upstream.address());
        self.edit(|envoy| envoy.cluster(cluster))
    }

    pub fn controller(self) -> Self {
        self.edit(Bootstrap::controller)
    }

    pub fn workers(self, workers: usize) -> Self {
        self.edit(|envoy| envoy.workers(workers))
    }

    pub fn edit(self, edit: impl FnOnce(Bootstrap) -> Bootstrap) -> Self {
        Self { bootstrap: edit(self.bootstrap), ..self }
    }

    pub async fn start(self) -> Result<Proxy> {
        Ok(Proxy {
            envoy: Rc::new(self.bootstrap.start().await?),
            upstream: self.upstream,
            may_trap: false,
        })
    }
}

/// Dropping it fails the test if a VM trapped, which failing open would otherwise hide.
pub struct Proxy {
    pub envoy: Rc<Envoy>,
    pub upstream: Upstream,
    pub may_trap: bool,
}

impl Proxy {
    /// The limiter on the listener `name`, over enough connections to meet every worker.
    pub async fn limiter(&self, name: &str) -> Result<Limiter> {
        Ok(Limiter {
            name: name.into(),
            client: Client::new(self.envoy.address(name)).connect(8).await?,
            envoy: self.envoy.clone(),
        })
    }

    pub async fn limiters<const N: usize>(&self, names: [&str; N]) -> Result<[Limiter; N]> {
        let limiters =
            futures_util::future::try_join_all(names.map(|name| self.limiter(name))).await?;
        Ok(limiters.try_into().ok().unwrap())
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

    /// Waits until the upstream holds exactly `count` requests paused.
    pub async fn holding(&self, count: u64) -> Result<()> {
        until("paused requests", async || Ok(self.upstream.paused()), |held| *held == count)
            .await
            .map(drop)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if !self.may_trap && !std::thread::panicking() {
            assert_eq!(self.lines(TRAP), [""; 0], "a VM trapped");
        }
    }
}
