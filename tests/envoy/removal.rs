//! Limiters and clusters that are gone.

use tidegate_tests::xds::{Channel, LIVE, Xds};
use tidegate_tests::*;

#[tokio::test]
async fn the_service_stops_syncing_a_removed_limiter() -> Result<()> {
    const SECRET: &str = "a secret for this test";
    let plugin = |config| Plugin::tidegate(config).env("TIDEGATE_SECRET", SECRET);
    // Any cluster will do to count the calls.
    let limiting = plugin(merge(allowing(3), json!({"fleet": {"cluster": "redis"}})));
    let setup = Setup::with_secret(SECRET)?
        .cluster("redis")
        .edit(|envoy| envoy.service(plugin(json!({"role": "controller"})).name("controller")));
    let (setup, xds) = Xds::attach(setup, Channel::Ecds, limiting.clone())?;
    let proxy = setup.start().await?;
    let calls = async || proxy.envoy.stat("cluster.redis.upstream_rq_total").await;
    let syncs = async || {
        let before = calls().await?;
        pause(3.0).await;
        Ok(calls().await? > before)
    };
    proxy.limiter(LIVE).await?.is_run_by("service").await?;
    for (plugin, exists) in [(plugin(json!({"role": "status"})), false), (limiting, true)] {
        until("the syncs as they were", syncs, |syncs| *syncs != exists).await?;
        assert!(xds.push(&proxy, plugin).await?);
        until("the syncs to follow", syncs, |syncs| *syncs == exists).await?;
    }
    Ok(())
}
