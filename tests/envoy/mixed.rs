//! The `auto` policy in front of services whose requests differ: short, light versions of the
//! scoreboard's mixed scenarios.

use std::ops::Range;
use tidegate::runtime::status::{LimiterStatus, UpstreamStatus};
use tidegate_lab::driver::Run;
use tidegate_lab::model::{
    Body, Call, Cancels, Curve, Group, Outcome, Pool, Request, Role, Scenario, Time, catalog,
};
use tidegate_tests::*;
use tokio::task::JoinSet;
use tokio::time::Instant;

/// The name of the limiter and of its cluster.
const SHOP: &str = "shop";
/// When the [`joining`] clients send. It outlasts the patience of [`until`].
const DISTURBED: Range<f64> = 3.0..90.0;
/// An answer is prompt if it takes no more than this beyond its time in an idle upstream.
const PROMPT: f64 = 0.7;

/// A call that uses no worker.
fn cached(path: &str) -> Call {
    Call::new(path, Time::around(0.002))
}

fn pooled(path: &str, time: f64) -> Call {
    Call::new(path, Time::around(time)).on(0)
}

fn clients(count: usize, each: Curve, call: Call) -> Group {
    Group { calls: vec![call], timeout: 3.0, ..Group::new(Role::Quiet, count, each) }
}

/// Ten clients that send `rate` calls a second between them, from the start.
fn regulars(rate: f64, call: Call) -> Group {
    clients(10, Curve::flat(rate / 10.0), call)
}

fn joining(count: usize, rate: f64, call: Call) -> Group {
    clients(count, Curve::pulse(0.0, rate / count as f64, &DISTURBED), call)
}

/// What became of a group's requests.
#[derive(Debug)]
struct Shares {
    refused: f64,
    prompt: f64,
}

/// An Envoy under the load of `N` groups of clients.
struct Shop<const N: usize> {
    _load: JoinSet<()>,
    run: Run,
    began: Instant,
    limiter: Limiter,
    _proxy: Proxy,
}

impl<const N: usize> Shop<N> {
    async fn open(setup: Setup, adapt: Value, pool: Pool, groups: [Group; N]) -> Result<Self> {
        let config = json!({"client": {"key": [{"header": KEY, "show": true}]}, "adapt": adapt});
        let listener =
            Listener::new(SHOP).filters([filter(SHOP, config)]).route(config::route("/", SHOP));
        let cluster = config::either_protocol_cluster(SHOP, setup.upstream.address());
        let proxy = setup.listener(listener).edit(|envoy| envoy.cluster(cluster)).start().await?;
        let limiter = proxy.limiter(SHOP).await?;
        let scenario = Scenario {
            duration: DISTURBED.end,
            groups: groups.into(),
            pools: vec![pool],
            ..catalog::named("shop").unwrap()
        };
        let target = proxy.envoy.address(SHOP).into();
        let run = Run::start(&scenario, 1, &proxy.upstream, &[target]).await?;
        let driver = run.clone();
        let load = JoinSet::from_iter([async move { driver.drive().await }]);
        Ok(Self { _load: load, run, began: Instant::now(), limiter, _proxy: proxy })
    }

    fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// For each group, what becomes of the requests that are due in `span`.
    async fn during(&self, span: Range<f64>) -> Result<[Shares; N]> {
        let requests = self.run.requests();
        let is_due = |request: &Request| span.contains(&request.at);
        let ended = || {
            let mut attempts = self.run.attempts();
            attempts.retain(|attempt| is_due(&requests[attempt.request]));
            attempts
        };
        self.run.until(span.end).await;
        let due = requests.iter().filter(|request| is_due(request)).count();
        until("answers", async || Ok(ended().len()), |count| *count == due).await?;
        Ok(std::array::from_fn(|group| {
            let (mut sent, mut refused, mut prompt) = (0.0, 0.0, 0.0);
            for attempt in ended().iter().filter(|it| requests[it.request].group == group) {
                let delay = attempt.ended - attempt.sent - requests[attempt.request].unloaded;
                sent += 1.0;
                refused += f64::from(attempt.outcome == Outcome::Rejected);
                prompt += f64::from(attempt.outcome == Outcome::Answered(200) && delay < PROMPT);
            }
            Shares { refused: refused / sent, prompt: prompt / sent }
        }))
    }

    /// Waits for three seconds of the disturbance of which `holds` is true.
    async fn settles(&self, what: &str, holds: impl Fn(&[Shares; N]) -> bool) -> Result<()> {
        let window = async || {
            let start = self.now().max(DISTURBED.start + 2.0);
            self.during(start..start + 3.0).await
        };
        until(what, window, holds).await.map(drop)
    }

    async fn refuses_nothing(&self, span: Range<f64>) -> Result<[Shares; N]> {
        let shares = self.during(span).await?;
        let seen = self.limiter.cluster(SHOP).await?;
        assert!(shares.iter().all(|group| group.refused == 0.0), "{shares:?} {seen:?}");
        Ok(shares)
    }

    async fn shows(&self, what: &str, holds: impl Fn(&UpstreamStatus) -> bool) -> Result<()> {
        until(what, async || self.limiter.cluster(SHOP).await, holds).await.map(drop)
    }

    /// Whether `status` gives the client of the last group as the heaviest.
    fn blames_hog(&self, status: &LimiterStatus) -> bool {
        let hog = self.run.requests().iter().find(|request| request.group == N - 1).unwrap();
        status.heaviest.first().is_some_and(|first| first.key == Some(hog.id.to_string()))
    }
}

#[tokio::test]
async fn slow_and_impatient_clients_get_nobody_refused() -> Result<()> {
    let upload = Call { upload: Some(Time::around(1.0)), ..pooled("/upload", 0.02) };
    let download = Call { body: Body::Trailing(Time::around(1.5)), ..pooled("/files/{id}", 0.01) };
    let cancels = Some(Cancels { share: 0.6, after: Time::around(0.04) });
    let groups = [
        regulars(40.0, pooled("/orders/{id}", 0.02)),
        joining(10, 15.0, upload),
        joining(10, 15.0, download),
        joining(10, 30.0, Call { cancels, ..pooled("/suggest", 0.08) }),
    ];
    let shop = Shop::open(Setup::new()?, json!({}), Pool::of(12), groups).await?;
    let [orders, uploads, downloads, _] = shop.refuses_nothing(0.0..9.0).await?;
    assert!(
        [&orders, &uploads, &downloads].iter().all(|group| group.prompt > 0.9),
        "{orders:?} {uploads:?} {downloads:?}"
    );
    Ok(())
}

#[tokio::test]
async fn pauses_of_the_upstream_get_nobody_refused() -> Result<()> {
    let pool = Pool { pauses: [3.0, 5.5, 8.0].map(|at| at..at + 0.4).into(), ..Pool::of(8) };
    let groups = [regulars(150.0, pooled("/orders/{id}", 0.02))];
    let shop = Shop::open(Setup::new()?, json!({}), pool, groups).await?;
    let [orders] = shop.refuses_nothing(0.0..10.0).await?;
    assert!(orders.prompt > 0.9, "{orders:?}");
    Ok(())
}

#[tokio::test]
async fn errors_that_shedding_does_not_reduce_are_reported_and_not_shed() -> Result<()> {
    let groups = [regulars(120.0, Call { error_share: 0.3, ..pooled("/orders/{id}", 0.03) })];
    let shop = Shop::open(Setup::new()?, json!({"error_rate": 0.05}), Pool::of(12), groups).await?;
    shop.shows("a reason", |seen| seen.unrelieved.as_deref() == Some("no_effect")).await?;
    let concluded = shop.now();
    shop.limiter.reaches("upstream.shop.unrelieved", |reason| reason == 1).await?;
    let [orders] = shop.refuses_nothing(concluded..concluded + 6.0).await?;
    assert!((0.55..0.8).contains(&orders.prompt), "{orders:?}");
    Ok(())
}

/// The hog asks for twice what the pool can do. Unchecked, nobody's answer would be prompt.
async fn only_the_hog_is_refused(call: Call) -> Result<()> {
    let groups = [regulars(40.0, pooled("/orders/{id}", 0.03)), joining(1, 40.0, call)];
    let shop = Shop::open(Setup::new()?, json!({}), Pool::of(4), groups).await?;
    shop.settles("shedding", |[quiet, hog]| quiet.prompt > 0.95 && hog.refused > 0.3).await?;
    until("the hog", async || shop.limiter.status().await, |status| shop.blames_hog(status))
        .await
        .map(drop)
}

#[tokio::test]
async fn hanging_up_hides_no_work() -> Result<()> {
    let cancels = Some(Cancels { share: 1.0, after: Time::exactly(0.1) });
    only_the_hog_is_refused(Call { cancels, ..pooled("/reports/{id}", 0.2) }).await
}

#[tokio::test]
async fn calling_by_grpc_hides_no_work() -> Result<()> {
    only_the_hog_is_refused(Call { grpc: true, ..pooled("/shop.Reports/Build", 0.2) }).await
}

#[tokio::test]
async fn varying_the_path_hides_no_work() -> Result<()> {
    only_the_hog_is_refused(pooled("/{slug}/{slug}", 0.2)).await
}

#[tokio::test]
async fn long_streams_are_not_slow_answers() -> Result<()> {
    let stream = |path| Call { body: Body::Trailing(Time::around(1.5)), ..cached(path) };
    let groups = [
        regulars(30.0, pooled("/orders/{id}", 0.02)),
        joining(10, 15.0, stream("/events")),
        joining(10, 15.0, Call { grpc: true, ..stream("/shop.Orders/Watch") }),
    ];
    let adapt = json!({"latency_p95": "500ms"});
    let shop = Shop::open(Setup::new()?, adapt, Pool::of(8), groups).await?;
    let shares = shop.refuses_nothing(0.0..8.0).await?;
    assert!(shares.iter().all(|group| group.prompt > 0.9), "{shares:?}");
    shop.shows("the latency of headers", |seen| {
        seen.signals.latency_p95.is_some_and(|p95| p95 < 0.5) && seen.unrelieved.is_none()
    })
    .await
}

#[tokio::test]
async fn sixteen_workers_under_a_flood_leave_the_controller_running() -> Result<()> {
    let order = || pooled("/orders/{id}", 0.04);
    let groups = [regulars(30.0, order()), joining(1, 300.0, order())];
    let shop = Shop::open(Setup::new()?.workers(16), json!({}), Pool::of(4), groups).await?;
    shop.settles("shedding", |[quiet, flood]| {
        quiet.prompt > 0.9 && flood.refused > 0.6 && flood.prompt > 0.1
    })
    .await?;
    let beats = async || {
        let before = shop.limiter.metric("controller_heartbeats").await?;
        pause(3.0).await;
        Ok(shop.limiter.metric("controller_heartbeats").await? - before)
    };
    until("about a heartbeat a second", beats, |beats| *beats >= 2).await?;
    shop.shows("the bound", |seen| seen.state == "overloaded" && seen.in_flight_limit.is_some())
        .await
}

#[tokio::test]
async fn a_hog_that_fills_a_pool_costs_the_cached_endpoint_nothing() -> Result<()> {
    let report = || pooled("/reports/{id}", 0.1);
    let groups =
        [regulars(80.0, cached("/catalog")), regulars(15.0, report()), joining(1, 60.0, report())];
    let shop = Shop::open(Setup::new()?.controller(), json!({}), Pool::of(4), groups).await?;
    shop.settles("shedding", |[cached, quiet, hog]| {
        cached.prompt == 1.0 && quiet.prompt > 0.9 && hog.refused > 0.4 && hog.prompt > 0.15
    })
    .await?;

    let explains = |status: &LimiterStatus| {
        let endpoints = status.endpoints.iter().map(|it| (it.template.as_str(), it.bounded));
        endpoints.eq([("GET /reports/*", true), ("GET /catalog", false)]) && shop.blames_hog(status)
    };
    until("the pool and its hog", async || shop.limiter.status().await, explains).await?;
    let [cached, quiet, hog] = shop.during(0.0..shop.now()).await?;
    assert!(
        cached.refused == 0.0 && quiet.refused < hog.refused / 4.0,
        "{cached:?} {quiet:?} {hog:?}"
    );
    Ok(())
}
