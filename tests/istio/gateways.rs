use super::{exhaust_a_quota, istio, remaining};
use anyhow::Result;
use tidegate_lab::Upstream;
use tidegate_tests::istio::{Proxy, Workload, envoy_gateway};

async fn limits_subjects_and_lets_browsers_read_why(proxy: &Proxy) -> Result<()> {
    let rejection = exhaust_a_quota(proxy, 100).await?;
    assert!(rejection.header("access-control-allow-origin").is_some());
    assert_eq!(remaining(&proxy.get("/", &[]).await?), Some(199));
    Ok(())
}

#[tokio::test]
async fn an_istio_gateway_limits_every_way() -> Result<()> {
    let upstream = Upstream::instant()?;
    for file in ["wasmplugin-gateway", "envoyfilter-gateway", "trafficextension-gateway"] {
        let proxy = istio(Workload::Gateway, &[file])?.start(upstream.address()).await?;
        limits_subjects_and_lets_browsers_read_why(&proxy).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_waypoint_limits() -> Result<()> {
    let upstream = Upstream::instant()?;
    let proxy =
        istio(Workload::Waypoint, &["wasmplugin-waypoint"])?.start(upstream.address()).await?;
    exhaust_a_quota(&proxy, 200).await.map(drop)
}

#[tokio::test]
async fn envoy_gateway_limits() -> Result<()> {
    let upstream = Upstream::instant()?;
    limits_subjects_and_lets_browsers_read_why(&envoy_gateway::start(upstream.address()).await?)
        .await
}
