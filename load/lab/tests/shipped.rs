//! `envoy/envoy.yaml` with the built module.

use anyhow::Result;
use hyper::Method;
use tidegate_lab::config::MAIN;
use tidegate_lab::shipped::{STATUS, Shipped};
use tidegate_lab::{Client, Envoy, Reply, Request, Upstream, eventually, get};

const PAGE: &str = "http://localhost:3000";

fn from_page(path: &str) -> Request {
    get(path, &[("x-client-id", "a-secret-key"), ("origin", PAGE)])
}

/// Starts the stack and sends until the client's quota runs out.
async fn exhausted() -> Result<(Upstream, Envoy, Client, Reply)> {
    let upstream = Upstream::instant()?;
    let envoy = Shipped::start(upstream.address(), true).await?;
    let client = Client::new(envoy.address(MAIN));
    let rejection = eventually("a 429", async || {
        let burst = futures_util::future::join_all(
            (0..30).map(|_| client.send(from_page("/api?token=a-secret-query"))),
        );
        burst.await.into_iter().flatten().find(|reply| reply.status() == 429)
    })
    .await?;
    Ok((upstream, envoy, client, rejection))
}

#[tokio::test]
async fn a_page_on_another_origin_can_read_a_rejection() -> Result<()> {
    let (_upstream, _envoy, client, rejection) = exhausted().await?;
    assert_eq!(rejection.header("access-control-allow-origin"), Some(PAGE));
    let exposed: Vec<_> =
        rejection.header("access-control-expose-headers").unwrap().split(", ").collect();
    for name in ["retry-after", "ratelimit", "ratelimit-policy"] {
        assert!(
            exposed.contains(&name) && rejection.header(name).is_some(),
            "{name}: {rejection:?}"
        );
    }

    let mut preflight = get("/api", &[("origin", PAGE), ("access-control-request-method", "GET")]);
    *preflight.method_mut() = Method::OPTIONS;
    let allowed = client.send(preflight).await?;
    assert!(allowed.header("access-control-allow-headers").unwrap().contains("x-client-id"));

    let stranger = client.send(get("/api", &[("origin", "http://localhost.example")])).await?;
    assert_eq!(stranger.header("access-control-allow-origin"), None);
    Ok(())
}

#[tokio::test]
async fn health_checks_pass_while_their_client_is_refused() -> Result<()> {
    let (_upstream, _envoy, client, _) = exhausted().await?;
    for _ in 0..200 {
        assert_eq!(client.send(from_page("/healthz")).await?.status(), 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_rejection_shows_in_the_log_the_metrics_and_the_status_view() -> Result<()> {
    let (_upstream, envoy, _client, _) = exhausted().await?;
    let logged = envoy.log_line("GET /api 429").await?;
    assert!(logged.contains("quota"), "{logged}");
    assert!(!envoy.log().contains("a-secret"));

    let series = async |name: &str, labels: &[&str]| {
        let find = async || {
            let page = envoy.admin("/stats/prometheus?filter=tidegate").await.ok()?.text();
            let matches = |line: &str| {
                line.starts_with(name) && labels.iter().all(|label| line.contains(label))
            };
            page.lines().any(matches).then_some(())
        };
        eventually(name, find).await
    };
    let labels = ["limiter=\"api\"", "rule=\"", "decision=\"", "reason=\"quota\""];
    series("tidegate_requests{", &labels).await?;
    series("tidegate_ceiling{", &["limiter=\"api\"", "upstream=\"upstream\""]).await?;

    let status = Client::new(envoy.address(STATUS));
    let shown =
        async || status.send(get("/", &[])).await.ok().filter(|view| view.text().contains("api"));
    assert_eq!(eventually("the limiter in the status view", shown).await?.status(), 200);
    Ok(())
}
