//! Costs that only the response tells. Those of language models are in `llm.rs`.

use tidegate_lab::{Client, Protocol, Server, whole};
use tidegate_tests::*;

fn charging(rate: &str, cost: Value) -> Value {
    keyed(json!({"limits": [{"name": "spend", "rate": rate, "cost": cost}]}))
}

async fn settles(limiter: &Limiter, basis: &str, count: u64, tokens: u64) -> Result<()> {
    for (what, expected) in [("settlements", count), ("tokens", tokens)] {
        let metric = format!("rule.spend.basis.{basis}.cost_{what}");
        assert_eq!(limiter.reaches(&metric, |it| it >= expected).await?, expected, "{metric}");
    }
    Ok(())
}

#[tokio::test]
async fn a_header_or_trailer_settles_what_was_reserved() -> Result<()> {
    let cost = json!({"from": {"header": "x-cost"}, "estimate": 250});
    let setup = Setup::new()?;
    let cluster = config::http2_cluster("h2", setup.upstream.address());
    let listener = Listener::new("stated").filters([filter("stated", charging("1000/day", cost))]);
    let proxy = setup
        .edit(|envoy| envoy.cluster(cluster))
        .listener(listener.route(config::route("/h2", "h2")))
        .start()
        .await?;
    let limiter = proxy.limiter("stated").await?;
    let costing = |client, cost| by(client).with(script::HEADER, format!("x-cost: {cost}"));

    let held = limiter.begin(4, &costing("ann", "10").with(script::PAUSE, "headers"));
    proxy.holding(4).await?;
    assert_eq!(limiter.code(&by("ann")).await?, 429);
    proxy.upstream.release();
    assert_eq!(held.join_all().await, [200; 4]);
    let reply = limiter.send(&costing("ann", "60")).await?;
    assert!(reply.header("ratelimit").unwrap().starts_with(r#""spend";r=900;"#), "{reply:?}");

    let trailing = by("bob").to("/h2").with(script::TRAILER, "x-cost: 300");
    let client = Client::speaking(proxy.envoy.address("stated"), Protocol::Http2);
    assert!(client.send(trailing.request()).await?.trailers.contains_key("x-cost"));
    limiter
        .allows([(costing("bob", "300"), 2), (by("cat"), 4), (costing("dan", "1e99"), 1)])
        .await?;
    settles(&limiter, "reported", 8, 1000).await?;
    settles(&limiter, "silent", 4, 1000).await?;
    settles(&limiter, "bounded", 1, 2000).await?;

    assert_eq!(limiter.code(&by("eve").with(script::STATUS, "500")).await?, 500);
    assert_eq!(limiter.code(&by("eve").with(script::RESET, "headers")).await?, 503);
    settles(&limiter, "refunded", 2, 0).await?;
    let abandoned = limiter.begin(1, &by("eve").with(script::PAUSE, "headers"));
    proxy.holding(1).await?;
    drop(abandoned);
    settles(&limiter, "aborted", 1, 250).await?;
    limiter.allows([(costing("eve", "250"), 3)]).await
}

#[tokio::test]
async fn a_large_body_gives_its_cost_or_its_size() -> Result<()> {
    let page = format!(r#"{{"data":"{}","extensions":{{"cost":400}}}}"#, "é".repeat(4 << 20));
    let (size, served) = (page.len() as u64, tidegate_lab::bytes::Bytes::from(page.clone()));
    let serve = move |_| std::future::ready(Ok(whole(Default::default(), served.clone())));
    let server = Server::start(Server::ANY_LOOPBACK_PORT, serve)?;
    let listener = |name, rate, from| {
        let filter = filter(name, charging(rate, json!({"from": from, "estimate": 70})));
        Listener::new(name).filters([filter]).route(config::route("/page", "page"))
    };
    let proxy = Setup::new()?
        .edit(|envoy| envoy.cluster(config::cluster("page", server.address())))
        .listener(listener("points", "1000/day", json!({"json_pointer": "/extensions/cost"})))
        .listener(listener("bytes", "20000000/day", json!("response_bytes")))
        .start()
        .await?;
    let [points, bytes] = proxy.limiters(["points", "bytes"]).await?;
    for (limiter, cost) in [(&points, 400), (&bytes, size)] {
        assert!(limiter.send(&by("ann").to("/page")).await?.body == page);
        limiter.allows([(by("ann").to("/page"), 1)]).await?;
        settles(limiter, "reported", 2, 2 * cost).await?;
    }

    let offering = by("bob").with(script::ECHO, "1").with("accept-encoding", "br");
    assert!(bytes.send(&offering).await?.text().contains("accept-encoding: br\n"));
    let reply = points.send(&offering.with(script::HEADER, "content-encoding: br")).await?;
    assert!(reply.text().contains("accept-encoding: identity\n"), "{reply:?}");
    settles(&points, "compressed", 1, 70).await
}

#[tokio::test]
async fn only_failed_logins_count_even_when_they_race() -> Result<()> {
    let config = charging("5/15min", json!({"only_status": [401]}));
    let proxy = Setup::new()?.limiter("guesses", config).start().await?;
    let limiter = proxy.limiter("guesses").await?;
    limiter.allows([(by("ann"), 50)]).await?;
    assert_eq!(limiter.race(200, |_| by("ann").with(script::STATUS, "401")).await?, 5);
    limiter.allows([(by("ann"), 0), (by("bob"), 50)]).await?;
    settles(&limiter, "reported", 5, 5).await
}
