//! The smoothing queue.

use std::time::Instant;
use tidegate_tests::*;

fn queueing(rate: f64, max_length: u32, max_wait: &str) -> Value {
    keyed(
        json!({"ceiling": {"rate": rate}, "adapt": {"policy": "off"}, "queue": {"max_length": max_length, "max_wait": max_wait}}),
    )
}

/// Sends a clump. Returns when each was served and when each was refused, in order.
async fn clump(limiter: &Limiter, count: usize) -> Result<(Vec<f64>, Vec<f64>)> {
    let (began, mut calls) = (Instant::now(), limiter.begin(count, &by("ann")));
    let (mut served, mut refused) = (Vec::new(), Vec::new());
    while let Some(code) = calls.join_next().await {
        if code? == 200 { &mut served } else { &mut refused }.push(began.elapsed().as_secs_f64());
    }
    Ok((served, refused))
}

#[tokio::test]
async fn a_clump_becomes_an_even_stream_within_both_bounds() -> Result<()> {
    let proxy = Setup::new()?
        .limiter("even", queueing(10.0, 100, "10s"))
        .limiter("short", queueing(1.0, 3, "10s"))
        .limiter("brief", queueing(2.0, 100, "3s"))
        .start()
        .await?;
    let [even, short, brief] = proxy.limiters(["even", "short", "brief"]).await?;
    let ((served, _), by_length, by_wait) =
        tokio::try_join!(clump(&even, 30), clump(&short, 20), clump(&brief, 20))?;

    assert_eq!(served.len(), 30);
    assert!(
        served.iter().zip(0..).all(|(at, index)| *at >= f64::from(index - 1) / 10.0),
        "{served:?}"
    );
    let steady = served.windows(2).filter(|pair| (0.05..0.2).contains(&(pair[1] - pair[0])));
    assert!(steady.count() >= 20, "{served:?}");
    even.counts_at_least("default", "admitted", "queued", 25).await?;

    for ((served, refused), expected) in [(by_length, 4..=5), (by_wait, 6..=9)] {
        assert!(expected.contains(&served.len()), "{served:?}");
        assert!(refused.iter().all(|at| *at < 2.0), "refused only after waiting: {refused:?}");
    }
    short.counts_at_least("default", "rejected", "queue_full", 15).await?;
    Ok(())
}

#[tokio::test]
async fn clients_take_turns_and_one_that_hangs_up_frees_its_place() -> Result<()> {
    let proxy = Setup::new()?
        .limiter("fair", queueing(5.0, 40, "20s"))
        .limiter("stuck", merge(queueing(0.04, 2, "60s"), allowing(3)))
        .start()
        .await?;
    let [fair, stuck] = proxy.limiters(["fair", "stuck"]).await?;

    let waiting = fair.begin(60, &by("ann"));
    fair.shows("a long queue", |seen| seen.queued >= 30).await?;
    assert_eq!(fair.begin(2, &by("bob")).join_all().await, [200, 200]);
    let behind = fair.cluster(UPSTREAM).await?.queued;
    assert!(behind >= 15, "bob waited for all but {behind} of ann's");
    drop(waiting);

    assert_eq!(stuck.code(&by("ann")).await?, 200);
    // The second round finds both the places and ann's quota given back.
    for _ in 0..2 {
        let waiting = stuck.begin(2, &by("ann"));
        stuck.shows("a full queue", |seen| seen.queued == 2).await?;
        assert_eq!(stuck.code(&by("ann").with(KEY, "bob")).await?, 429);
        drop(waiting);
        stuck.shows("an empty queue", |seen| seen.queued == 0).await?;
    }
    stuck.counts("default", "admitted", "queued", 0).await?;
    Ok(())
}

#[tokio::test]
async fn a_queued_request_waits_with_its_body() -> Result<()> {
    use http_body_util::BodyExt;
    use tidegate_lab::hyper::{Request, Response, body::Incoming};
    use tidegate_lab::{Client, Protocol, Server};

    let echo = Server::start(Server::ANY_LOOPBACK_PORT, async |request: Request<Incoming>| {
        let body = request.into_body().collect().await?.to_bytes();
        Ok(Response::new(http_body_util::Full::new(body).map_err(Into::into).boxed_unsync()))
    })?;
    let listener = Listener::new("posts")
        .filters([filter("posts", queueing(5.0, 10, "10s"))])
        .route(config::route("/", "echo"));
    let proxy = Setup::new()?
        .listener(listener)
        .edit(|envoy| envoy.cluster(config::cluster("echo", echo.address())))
        .start()
        .await?;
    let began = Instant::now();
    let post = async |(protocol, size)| {
        let request = Request::post("/").body(vec![b'x'; size].into())?;
        let reply = Client::speaking(proxy.envoy.address("posts"), protocol).send(request).await?;
        assert_eq!((reply.status(), reply.body.len()), (200, size));
        anyhow::Ok(())
    };
    // The larger is more than Envoy buffers for one request.
    let posts = [10, 10, 3 << 20]
        .into_iter()
        .flat_map(|size| [(Protocol::Http1, size), (Protocol::Http2, size)]);
    futures_util::future::try_join_all(posts.map(post)).await?;
    assert!(began.elapsed().as_secs_f64() > 0.9, "a body carried its request past the queue");
    Ok(())
}
