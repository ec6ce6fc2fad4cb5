//! A small real service: cached, read, report and upload endpoints on a PostgreSQL pool.

mod postgres;
mod service;

use anyhow::{Context, Result, ensure};
use deadpool_postgres::{Manager, Runtime};
use postgres::Postgres;
use service::Service;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tidegate_lab::driver::Backend;
use tidegate_lab::model::{Call, Phase, Scenario, percentile};
use tidegate_lab::{Client, Server, get};
use tokio::time::{Instant, sleep_until};
use tokio_postgres::NoTls;

/// A request that has waited this long for a connection is answered 503.
const POOL_TIMEOUT: Duration = Duration::from_secs(5);

/// Stops, with its database, when dropped.
pub struct Shop {
    server: Server,
    /// A connection outside the pool.
    admin: Arc<tokio_postgres::Client>,
    /// What the `disk` table is set to, and when.
    phases: Vec<Phase>,
    _postgres: Postgres,
}

impl Shop {
    /// Has a connection for each worker of the scenario's pool, and slows when that does.
    pub async fn start(scenario: &Scenario) -> Result<Self> {
        let postgres = Postgres::start().await?;
        let (admin, connection) = postgres.config().connect(NoTls).await?;
        tokio::spawn(connection);
        admin.batch_execute(include_str!("schema.sql")).await?;
        let pool = deadpool_postgres::Pool::builder(Manager::new(postgres.config(), NoTls))
            .max_size(scenario.workers())
            .wait_timeout(Some(POOL_TIMEOUT))
            .runtime(Runtime::Tokio1)
            .build()?;
        let service = Service::new(pool);
        let answer = move |request| service.clone().answer(request);
        let server = Server::start(Server::ANY_LOOPBACK_PORT, answer)?;
        let phases = scenario.pools[0].phases.clone();
        Ok(Self { server, admin: Arc::new(admin), phases, _postgres: postgres })
    }

    /// The scenario with the times that the idle service really takes, for the oracle to go by.
    pub async fn calibrate(&self, mut scenario: Scenario) -> Result<Scenario> {
        for call in scenario.groups.iter_mut().flat_map(|group| &mut group.calls) {
            call.time.mean = self.time(call).await?;
        }
        let mut calls = scenario.groups[0].calls.iter();
        let read = calls.find(|call| call.pool.is_some()).context("no call uses the pool")?;
        for phase in scenario.pools[0].phases.iter_mut().filter(|phase| phase.slowdown != 1.0) {
            set_slowdown(&self.admin, phase.slowdown).await?;
            phase.slowdown = self.time(read).await? / read.time.mean;
        }
        set_slowdown(&self.admin, 1.0).await?;
        Ok(scenario)
    }

    /// The median over half a second of requests, one at a time.
    async fn time(&self, call: &Call) -> Result<f64> {
        let (client, began) = (Client::new(self.address()), Instant::now());
        let mut times = Vec::new();
        while times.len() < 3 || (times.len() < 25 && began.elapsed().as_secs_f64() < 0.5) {
            let (path, sent) = (call.path_for(times.len() as u64), Instant::now());
            let status = client.send(get(&path, &[])).await?.status();
            ensure!(status == 200, "the shop answered {path} with {status}");
            times.push(sent.elapsed().as_secs_f64());
        }
        percentile(&mut times, 0.5).context("nothing was timed")
    }
}

impl Backend for Shop {
    fn address(&self) -> SocketAddr {
        self.server.address()
    }

    fn begin(&self, _: &Scenario, _seed: u64) {
        let (admin, phases, began) = (self.admin.clone(), self.phases.clone(), Instant::now());
        tokio::spawn(async move {
            for phase in phases {
                sleep_until(began + Duration::from_secs_f64(phase.start)).await;
                if let Err(error) = set_slowdown(&admin, phase.slowdown).await {
                    eprintln!("warning: the database kept its speed: {error}");
                }
            }
        });
    }
}

async fn set_slowdown(admin: &tokio_postgres::Client, slowdown: f64) -> Result<()> {
    admin.execute("UPDATE disk SET slowdown = $1", &[&slowdown]).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::future::try_join_all;
    use tidegate_lab::model::catalog;

    #[tokio::test]
    async fn the_shop_answers_from_its_database_through_a_bounded_pool() -> Result<()> {
        let scenario = catalog::named("pg-slow").unwrap();
        let shop = Shop::start(&scenario).await?;
        let client = Client::new(shop.address());
        let text = async |request| anyhow::Ok(client.send(request).await?.text());
        assert_eq!(text(get("/orders/7", &[])).await?, r#"{"id":7,"customer":7,"cents":107}"#);
        let upload = hyper::Request::post("/uploads").body("hello".into())?;
        assert_eq!(text(upload).await?, r#"{"bytes" : 5}"#);
        assert_eq!(client.send(get("/orders/x", &[])).await?.status(), 404);

        let began = Instant::now();
        let reports = try_join_all((0..21).map(|_| text(get("/reports/1", &[])))).await?;
        assert!(reports.iter().all(|report| report.contains(r#""orders" : 20"#)), "{reports:?}");
        assert!(began.elapsed().as_secs_f64() > 0.9, "21 reports take three turns of the pool");

        let measured = shop.calibrate(scenario).await?;
        let read = measured.groups[0].calls[1].time.mean;
        assert!(
            read > 0.015 && read * measured.pools[0].phases[1].slowdown > 0.075,
            "{measured:?}"
        );
        Ok(())
    }
}
