use super::flow::Flow;
use super::*;
use futures_util::{StreamExt, TryStreamExt, stream};
use std::rc::Rc;
use tidegate::runtime::status::{LimiterStatus, Status, UpstreamStatus};
use tidegate_lab::{Client, Envoy, Reply};
use tokio::task::JoinSet;

/// One limiter, as its clients and its operator see it.
pub struct Limiter {
    pub name: String,
    pub client: Client,
    pub envoy: Rc<Envoy>,
    pub(super) status_listener: &'static str,
}

impl Limiter {
    pub async fn send(&self, call: &Call) -> Result<Reply> {
        self.client.send(call.request()).await
    }

    pub async fn code(&self, call: &Call) -> Result<u16> {
        Ok(self.send(call).await?.status())
    }

    /// Sends `call` until it is refused, and says how often it was not. It stops at 50.
    pub async fn spend(&self, call: &Call) -> Result<usize> {
        for admitted in 0..50 {
            match self.code(call).await? {
                200 => {}
                429 => return Ok(admitted),
                other => anyhow::bail!("{call:?} got {other}"),
            }
        }
        Ok(50)
    }

    /// Checks how many requests each call gets, in order.
    pub async fn allows(&self, allowances: impl IntoIterator<Item = (Call, usize)>) -> Result<()> {
        for (call, allowed) in allowances {
            assert_eq!(self.spend(&call).await?, allowed, "{}: {call:?}", self.name);
        }
        Ok(())
    }

    /// Sends `count` calls over 40 connections at once, and says how many were not refused.
    pub async fn race(&self, count: usize, call: impl Fn(usize) -> Call) -> Result<usize> {
        let codes = stream::iter(0..count).map(async |index| self.code(&call(index)).await);
        codes
            .buffer_unordered(40)
            .try_fold(0, async |admitted, code| Ok(admitted + usize::from(code != 429)))
            .await
    }

    /// Sends `count` calls in the background. Dropping the set hangs up.
    pub fn begin(&self, count: usize, call: &Call) -> JoinSet<u16> {
        let send = |_| {
            let (client, request) = (self.client.clone(), call.request());
            async move { client.send(request).await.unwrap().status() }
        };
        (0..count).map(send).collect()
    }

    /// Sends `rate` calls a second until the flow is dropped.
    pub fn flow(&self, rate: f64, call: impl Fn(usize) -> Call + Send + 'static) -> Flow {
        Flow::start(self.client.clone(), rate, call)
    }

    /// A flow shared evenly by ten clients, each of whose calls goes through `shape`.
    pub fn crowd(&self, rate: f64, shape: impl Fn(Call) -> Call + Send + 'static) -> Flow {
        self.flow(rate, move |index| shape(by(format!("crowd-{}", index % 10))))
    }

    pub async fn status_page(&self) -> Result<Reply> {
        running::status_page(&self.envoy, self.status_listener).await
    }

    /// Empty until the limiter has announced itself.
    pub async fn status(&self) -> Result<LimiterStatus> {
        let status: Status = serde_json::from_slice(&self.status_page().await?.body)?;
        Ok(status
            .limiters
            .into_iter()
            .find(|limiter| limiter.name == self.name)
            .unwrap_or_default())
    }

    pub async fn cluster(&self, name: &str) -> Result<UpstreamStatus> {
        let upstreams = self.status().await?.upstreams;
        Ok(upstreams.into_iter().find(|upstream| upstream.cluster == name).unwrap_or_default())
    }

    /// Waits until the status of the cluster [`UPSTREAM`] is as wanted.
    pub async fn shows(
        &self,
        what: &str,
        holds: impl Fn(&UpstreamStatus) -> bool,
    ) -> Result<UpstreamStatus> {
        until(&format!("{what} in {}", self.name), async || self.cluster(UPSTREAM).await, holds)
            .await
    }

    /// A metric by the name that follows the limiter's. One that does not exist reads as zero.
    pub async fn metric(&self, name: &str) -> Result<u64> {
        let name = format!("wasmcustom.tidegate.limiter.{}.{name}", self.name);
        Ok(self.envoy.stat(&name).await?.unwrap_or(0))
    }

    pub async fn reaches(&self, metric: &str, holds: impl Fn(u64) -> bool) -> Result<u64> {
        let what = format!("{metric} of {}", self.name);
        until(&what, async || self.metric(metric).await, |value| holds(*value)).await
    }

    pub async fn ceiling(&self) -> Result<u64> {
        self.metric("upstream.upstream.ceiling").await
    }

    pub async fn ceiling_reaches(&self, holds: impl Fn(u64) -> bool) -> Result<u64> {
        self.reaches("upstream.upstream.ceiling", |ceiling| ceiling > 0 && holds(ceiling)).await
    }

    /// Waits for a decision's counter, which at high rates moves only on a worker's tick.
    pub async fn counts_at_least(
        &self,
        rule: &str,
        decision: &str,
        reason: &str,
        least: u64,
    ) -> Result<u64> {
        let counter = format!("rule.{rule}.decision.{decision}.reason.{reason}.requests");
        self.reaches(&counter, |count| count >= least).await
    }

    pub async fn counts(
        &self,
        rule: &str,
        decision: &str,
        reason: &str,
        exactly: u64,
    ) -> Result<()> {
        let count = self.counts_at_least(rule, decision, reason, exactly).await?;
        assert_eq!(count, exactly, "{}: {rule} {decision} {reason}", self.name);
        Ok(())
    }

    /// Waits for the fault's counter, and checks that exactly one log line has `text`.
    pub async fn reports(&self, fault: &str, text: &str) -> Result<()> {
        self.reaches(&format!("fault.{fault}.faults"), |count| count > 0).await?;
        let own = format!("tidegate {}: ", self.name);
        let count = async || {
            Ok(self
                .envoy
                .log()
                .lines()
                .filter(|line| line.contains(&own) && line.contains(text))
                .count())
        };
        assert_eq!(until(text, count, |lines| *lines > 0).await?, 1, "log lines with {text:?}");
        Ok(())
    }

    /// The faults counted so far, but for `service_lost`: compiling a module on a busy machine
    /// holds up Envoy's main thread for longer than the lease lasts.
    pub async fn faults(&self) -> Result<Vec<String>> {
        let counters = self.envoy.stats(&format!("limiter.{}.fault.", self.name)).await?;
        Ok(counters
            .into_iter()
            .filter(|(name, count)| *count > 0 && !name.contains("service_lost"))
            .map(|(name, _)| name)
            .collect())
    }

    /// Waits until `who`, `service` or `filter`, holds the lease. The native build always has a service.
    pub async fn is_run_by(&self, who: &str) -> Result<()> {
        let who = if Build::chosen() == Build::Native { "service" } else { who };
        let read = async || Ok(self.status().await?.controller);
        until(who, read, |controller| controller.run_by == who && controller.age < 1.0).await?;
        self.reaches("controller_is_service", |flag| (flag == 1) == (who == "service"))
            .await
            .map(drop)
    }

    /// Shows that some controller is at work on a [`restless`] limiter, in both directions.
    pub async fn adapts(&self) -> Result<()> {
        self.sink().await?;
        self.rise().await
    }

    /// Fails requests until a [`restless`] ceiling is at its floor.
    pub async fn sink(&self) -> Result<()> {
        let _failing =
            self.flow(50.0, |_| by(fastrand::u64(..).to_string()).with(script::STATUS, "500"));
        self.ceiling_reaches(|ceiling| ceiling == 200).await.map(drop)
    }

    pub async fn rise(&self) -> Result<()> {
        let _healthy = self.flow(50.0, |_| by(fastrand::u64(..).to_string()));
        self.ceiling_reaches(|ceiling| ceiling == 1000).await.map(drop)
    }
}
