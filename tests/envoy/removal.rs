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

#[tokio::test]
async fn new_clusters_get_their_own_ceilings_after_thousands_have_fallen_idle() -> Result<()> {
    const OLD: usize = 2_100;
    let names = (0..OLD).map(|number| number.to_string()).chain(["a".into(), "b".into()]);
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster_header": "x-cluster"}});
    let listener = Listener::new("api").filters([filter("api", pinned("1/day", 2))]).route(route);
    let setup = names.fold(Setup::new()?.workers(1), |setup, name| setup.cluster(&name));
    let proxy = setup.listener(listener).start().await?;
    let limiter = proxy.limiter("api").await?;
    let to = |cluster: &str| nobody().with("x-cluster", cluster);
    assert_eq!(limiter.race(OLD, |number| to(&number.to_string())).await?, OLD);
    let listed = async || Ok(limiter.status().await?.upstreams.len());
    until("idle gates to be released", listed, |count| *count <= 2_000).await?;
    assert_eq!((limiter.spend(&to("a")).await?, limiter.spend(&to("b")).await?), (2, 2));
    Ok(())
}
