//! The scoreboard's overloads, through three replicas that share one ceiling.

use anyhow::{Context, Result};
use serde_json::json;
use tidegate_lab::Upstream;
use tidegate_lab::config::{MAIN, merge};
use tidegate_lab::driver::{Run, Target};
use tidegate_lab::model::catalog;
use tidegate_tests::fleet::{Kind, Replica, Store, limiter};

pub async fn run(kind: Kind) -> Result<()> {
    for name in ["slowdown", "spike"] {
        let scenario = catalog::named(name).context(name)?;
        let (store, upstream) = (Store::start(kind).await?, Upstream::instant()?);
        let config =
            limiter(merge(scenario.limiter_config(), json!({"ceiling": {"scope": "fleet"}})));
        let replicas = Replica::three(&config, upstream.address(), store.address()).await?;
        let targets: Vec<Target> =
            replicas.iter().map(|replica| replica.envoy.address(MAIN).into()).collect();
        let run = Run::start(&scenario, 1, &upstream, &targets).await?;
        run.drive().await;
        let score = run.record().score();
        println!(
            "  {name}: {:.1}% lost, {:.1}% of quiet requests failed; the driver lagged by {:.0} ms",
            100.0 * score.lost,
            100.0 * score.quiet_failed,
            1e3 * run.lag()
        );
        for replica in &replicas {
            replica.envoy.ensure_tidegate_ran().await?;
        }
    }
    Ok(())
}
