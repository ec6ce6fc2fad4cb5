//! A live upgrade from the first release, and its rollback. Run it with `make test-upgrade`.
//!
//! Envoy loads a bootstrap service only when it starts, so the old service stays throughout.

use tidegate_lab::shipped::STATUS;
use tidegate_lab::{Client, repository_path};
use tidegate_tests::fleet::{Kind, SECRET, Store, redis_cluster};
use tidegate_tests::xds::{Channel, LIVE, Xds};
use tidegate_tests::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Release {
    Old,
    New,
}
use Release::{New, Old};

impl Release {
    /// In a fleet each release logs in as its own Redis user, which shows who is syncing.
    fn plugin(self, config: &Value, in_fleet: bool) -> Plugin {
        let mut plugin = Plugin::tidegate(config.clone());
        if self == Old {
            plugin = plugin.module(&repository_path("target/released.wasm"));
        }
        if !in_fleet {
            return plugin;
        }
        plugin
            .env("TIDEGATE_SECRET", SECRET)
            .env("TIDEGATE_REDIS_USERNAME", &format!("{self:?}"))
            .env("TIDEGATE_REDIS_PASSWORD", "password")
    }

    fn leader(self) -> &'static str {
        if self == Old { "service" } else { "filter" }
    }
}

/// An Envoy with the old service, whose filter can be replaced by either release's.
struct Host {
    proxy: Proxy,
    limiter: Limiter,
    xds: Xds,
    config: Value,
    in_fleet: bool,
}

impl Host {
    async fn start(
        release: Release,
        config: Value,
        channel: Channel,
        store: Option<&Store>,
    ) -> Result<Self> {
        let in_fleet = store.is_some();
        let role = |release: Release, role| release.plugin(&json!({"role": role}), in_fleet);
        let mut setup = Setup::viewed_by(role(New, STATUS))?
            .edit(|envoy| envoy.service(role(Old, "controller").name("controller")));
        if let Some(store) = store {
            let cluster = redis_cluster(store.address())?;
            setup = setup.edit(|envoy| envoy.cluster(cluster));
        }
        let (setup, xds) = Xds::attach(setup, channel, release.plugin(&config, in_fleet))?;
        let proxy = setup.start().await?;
        let limiter = proxy.limiter(LIVE).await?;
        limiter.is_run_by(release.leader()).await?;
        Ok(Self { proxy, limiter, xds, config, in_fleet })
    }

    /// Returns the client from before, whose connections keep an old listener draining.
    async fn switch_to(&mut self, release: Release) -> Result<Client> {
        assert!(self.xds.push(&self.proxy, release.plugin(&self.config, self.in_fleet)).await?);
        let client = Client::new(self.proxy.envoy.address(LIVE));
        Ok(std::mem::replace(&mut self.limiter.client, client))
    }

    /// A rollback shows only in where new connections go, so this keeps making them.
    async fn is_led_as(&self, release: Release) -> Result<()> {
        let read = async || {
            Client::new(self.proxy.envoy.address(LIVE)).send(by("passer-by").request()).await?;
            Ok(self.limiter.status().await?.controller)
        };
        let leader = release.leader();
        until(leader, read, |lease| lease.run_by == leader && lease.age < 1.0).await.map(drop)
    }

    async fn admitted(&self, client: &str, count: usize) -> Result<usize> {
        self.limiter.race(count, |_| by(client)).await
    }

    /// Waits until Redis has all that was admitted here, and this proxy all that Redis had.
    async fn synced(&self) -> Result<()> {
        let wanted = self.limiter.metric("fleet_syncs").await? + 4;
        self.limiter.reaches("fleet_syncs", |syncs| syncs >= wanted).await.map(drop)
    }

    /// The old release does report the newer records that it finds.
    async fn assert_nothing_was_corrupt(&self) -> Result<()> {
        let mut faults = self.limiter.faults().await?;
        faults.retain(|fault| !fault.contains("newer_record"));
        assert_eq!(faults, [""; 0]);
        Ok(())
    }
}

/// There is no `TIDEGATE_SECRET` here, so the proxy's own secret must carry over too.
async fn upgrade_and_roll_back(channel: Channel) -> Result<()> {
    let config = merge(restless(), json!({"client": {"burst": 50, "windows": ["40/day"]}}));
    let mut host = Host::start(Old, config, channel, None).await?;
    assert_eq!((host.limiter.spend(&by("ann")).await?, host.admitted("bob", 10).await?), (40, 10));
    host.limiter.sink().await?;

    let mut draining = Vec::new();
    for (turn, release) in [New, Old, New].into_iter().enumerate() {
        let debtor = host.limiter.flow(20.0, |_| by("ann"));
        draining.push(host.switch_to(release).await?);
        assert_eq!((host.admitted("ann", 5).await?, host.admitted("bob", 10).await?), (0, 10));
        let tally = debtor.so_far().await?;
        assert_eq!((tally.served, tally.failed), (0.0, 0), "{tally:?}");
        drop(debtor);

        host.is_led_as(release).await?;
        host.limiter.rise().await?;
        if turn == 0 {
            let changes = host.limiter.cluster(UPSTREAM).await?.changes;
            let moves: Vec<_> = changes.iter().map(|change| (change.from, change.to)).collect();
            let [high, low] = [Some(1000.0), Some(200.0)];
            assert_eq!(moves, [(low, high), (high, low)], "what the old release learned is lost");
        }
        host.limiter.sink().await?;
    }
    assert_eq!(host.admitted("bob", 5).await?, 0);
    host.assert_nothing_was_corrupt().await
}

#[tokio::test]
async fn no_bucket_refills_when_the_listener_is_replaced() -> Result<()> {
    upgrade_and_roll_back(Channel::Lds).await
}

#[tokio::test]
async fn no_bucket_refills_when_the_filter_is_replaced() -> Result<()> {
    upgrade_and_roll_back(Channel::Ecds).await
}

async fn store() -> Result<Store> {
    let store = Store::start(Kind::Valkey).await?;
    for user in [Old, New] {
        store.run(&format!("ACL SETUSER {user:?} on >password ~* +@all"))?;
    }
    Ok(store)
}

async fn join(release: Release, store: &Store) -> Result<Host> {
    let config = merge(allowing(40), json!({"fleet": {"cluster": "redis", "timeout": "5s"}}));
    let host = Host::start(release, config, Channel::Ecds, Some(store)).await?;
    host.synced().await?;
    Ok(host)
}

#[tokio::test]
async fn a_fleet_of_both_releases_holds_one_quota() -> Result<()> {
    let store = store().await?;
    let (mut changing, old) = tokio::try_join!(join(Old, &store), join(Old, &store))?;
    assert_eq!(changing.admitted("ann", 10).await?, 10);
    changing.synced().await?;
    for release in [New, Old] {
        changing.switch_to(release).await?;
        changing.is_led_as(release).await?;
        let newcomer = format!("{release:?}-{}", fastrand::u64(..));
        for (host, wanted, admitted) in [(&changing, 25, 25), (&old, 25, 15), (&changing, 5, 0)] {
            tokio::try_join!(changing.synced(), old.synced())?;
            // One request makes the proxy ask Redis about the client.
            let first = host.admitted(&newcomer, 1).await?;
            host.synced().await?;
            assert_eq!(first + host.admitted(&newcomer, wanted - 1).await?, admitted);
        }
        assert_eq!(changing.admitted("ann", 10).await?, 10);
        changing.synced().await?;
    }

    // A new proxy has only Redis to go by.
    let fresh = join(New, &store).await?;
    assert_eq!(fresh.admitted("ann", 1).await?, 1);
    fresh.synced().await?;
    assert_eq!(fresh.admitted("ann", 20).await?, 9);
    changing.assert_nothing_was_corrupt().await
}

#[tokio::test]
async fn only_the_release_of_the_filters_syncs() -> Result<()> {
    let store = store().await?;
    let mut host = join(Old, &store).await?;
    for (release, other) in [(New, Old), (Old, New)] {
        store.run(&format!("ACL SETUSER {release:?} on"))?;
        host.switch_to(release).await?;
        host.is_led_as(release).await?;
        host.synced().await?;
        store.run(&format!("ACL SETUSER {other:?} off"))?;
        let refused_logins = || store.info("acl_access_denied_auth");
        let before = refused_logins()?;
        host.synced().await?;
        host.synced().await?;
        assert_eq!(refused_logins()?, before, "{other:?} is syncing too");
    }
    Ok(())
}
