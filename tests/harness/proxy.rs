use super::*;
use derive_more::{Deref, DerefMut};
use tidegate_lab::Upstream;
use tidegate_lab::config::Bootstrap;
use tidegate_lab::shipped::STATUS;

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
        let view = Listener::new(STATUS).filters([status.name(STATUS).filter()]);
        Ok(Self::unviewed()?.edit(|envoy| envoy.listener(view)))
    }

    /// With no status view.
    pub fn unviewed() -> Result<Self> {
        let upstream = Upstream::instant()?;
        let cluster = config::cluster(UPSTREAM, upstream.address());
        Ok(Self { bootstrap: Bootstrap::default().cluster(cluster).admin_cluster(), upstream })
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
        let running = Running::new(self.bootstrap.start().await?, STATUS);
        Ok(Proxy { running, upstream: self.upstream })
    }
}

/// An Envoy started from a [`Setup`], and the upstream behind it.
#[derive(Deref, DerefMut)]
pub struct Proxy {
    #[deref]
    #[deref_mut]
    running: Running,
    pub upstream: Upstream,
}

impl Proxy {
    /// Waits until the upstream holds exactly `count` requests paused.
    pub async fn holding(&self, count: u64) -> Result<()> {
        until("paused requests", async || Ok(self.upstream.paused()), |held| *held == count)
            .await
            .map(drop)
    }
}
