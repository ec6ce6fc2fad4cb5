//! Who runs the controller.

use tidegate_tests::xds::{Channel, Xds};
use tidegate_tests::*;

#[tokio::test]
async fn a_filter_takes_over_from_a_trapped_service() -> Result<()> {
    let mut proxy = saboteur::listen(Setup::new()?)
        .edit(|envoy| {
            envoy
                .service(saboteur::rebuilt(Plugin::controller()))
                .service(saboteur::plugin("service"))
        })
        .limiter("one", restless())
        .limiter("two", restless())
        .start()
        .await?;
    proxy.may_trap = true;
    let limiters = proxy.limiters(["one", "two"]).await?;
    for limiter in &limiters {
        limiter.is_run_by("service").await?;
        limiter.sink().await?;
    }
    saboteur::order(&proxy, nobody().to("/trap-service")).await?;
    for limiter in &limiters {
        limiter.is_run_by("filter").await?;
        limiter.reports("service_lost", "a filter has taken over").await?;
        assert_eq!(
            limiter.cluster(UPSTREAM).await?.ceiling,
            Some(200.0),
            "what was learned is lost"
        );
        limiter.rise().await?;
    }
    Ok(())
}

/// A bootstrap service cannot arrive late, so here the controller role is loaded through ECDS.
#[tokio::test]
async fn a_service_that_appears_takes_the_lease_back() -> Result<()> {
    let idle = || Plugin::tidegate(json!({"role": "status"}));
    let (setup, xds) =
        Xds::attach(Setup::new()?.limiter("api", restless()), Channel::Ecds, idle())?;
    let proxy = setup.start().await?;
    let limiter = proxy.limiter("api").await?;
    for (plugin, holder) in
        [(idle(), "filter"), (Plugin::controller(), "service"), (idle(), "filter")]
    {
        assert!(xds.push(&proxy, plugin).await?);
        limiter.is_run_by(holder).await?;
        limiter.adapts().await?;
    }
    Ok(())
}
