//! `tidegate client` and `tidegate ceiling` against one proxy.

use tidegate::request::digest::{SECRET_VARIABLE, Secret};
use tidegate_lab::{Connection, Protocol, jwt};
use tidegate_tests::xds::{Channel, LIVE, Xds};
use tidegate_tests::*;

async fn start(config: Value) -> Result<(Proxy, Limiter)> {
    start_with(config, with_token).await
}

async fn start_with(config: Value, dress: fn(Plugin) -> Plugin) -> Result<(Proxy, Limiter)> {
    let setup = Setup::viewed_by(dress(Plugin::tidegate(json!({"role": "status"}))))?;
    let filter = dress(Plugin::tidegate(config)).name("api").filter();
    let proxy = setup.chain("api", [filter]).workers(2).start().await?;
    let api = proxy.limiter("api").await?;
    api.is_run_by("filter").await?;
    Ok((proxy, api))
}

#[tokio::test]
async fn a_client_is_shown_reset_granted_and_blocked() -> Result<()> {
    let terms = json!({"pro": {"rate": "2/day", "burst": 5}});
    let plans = json!({"plans": {"from": [{"header": "x-plan"}], "terms": terms}});
    let (proxy, api) = start(merge(allowing(3), plans)).await?;
    let ann = by("key-of-ann").with("x-plan", "pro");
    assert_eq!(api.spend(&ann).await?, 5);
    let shown = api.command("client show URL key-of-ann").await?;
    assert_says(&shown, &["Plan: pro.", "default 0 of 5 - 2/day 2days 11h"]);

    let said = api.command("client reset URL key-of-ann").await?;
    assert_says(said, &["x-client-id. This changed one proxy"]);
    assert_eq!(api.spend(&ann).await?, 5);

    api.command("client grant URL key-of-ann 4").await?;
    let told = api.send(&ann).await?;
    assert_says(format!("{told:?}"), &["r=3"]);
    api.command("client grant URL key-of-ann 2").await?;
    assert_says(api.command("client show URL key-of-ann").await?, &["Granted 6", "0 of 5 5"]);
    api.allows([(ann.clone(), 5), (by("bob"), 3)]).await?;

    let digest = shown.split(' ').nth(1).unwrap();
    api.command("client reset URL key-of-ann").await?;
    api.command(&format!("client block URL {digest}")).await?;
    assert_eq!(api.race(20, |_| ann.clone()).await?, 0);
    assert_eq!(api.code(&by("eve").with(KEY, "key-of-ann")).await?, 429);
    let orders = api.status().await?.orders;
    let listed = Vec::from_iter(orders.iter().map(|it| (it.kind.as_str(), it.digest.as_str())));
    assert_eq!(listed, [("grant", digest), ("block", digest)]);
    api.command("client unblock URL key-of-ann").await?;
    assert_eq!(api.spend(&ann).await?, 5);

    assert_eq!(proxy.lines("an operator").len(), 6);
    assert_eq!(proxy.lines("key-of-ann"), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn orders_end_and_name_one_source_and_one_limit() -> Result<()> {
    let key = json!([{"header": KEY}, {"address": {"ipv4_prefix": 24}}]);
    let client = json!({"key": key, "rate": "1/day", "burst": 2, "windows": ["9/day"]});
    let (_proxy, api) = start(json!({"client": client})).await?;
    let refused = async |words| api.command(words).await.unwrap_err();
    assert_says(refused("client block URL ann").await, &["--source: address, header:x-client-id"]);
    let grant = "client grant URL ann 3 --source X-Client-Id";
    let keyless = "client block URL 0000000000000000 --source x-client-id";
    assert_says(refused(keyless).await, &["requests with no key"]);
    assert_says(refused(grant).await, &["--limit: default, default-86400s"]);
    assert_says(refused("client block URL ::1 --source address --for 1y").await, &["31 days"]);

    api.command(&format!("{grant} --limit default --for 1s")).await?;
    api.command("client block URL 127.0.0.7 --source address --for 4s").await?;
    api.allows([(nobody(), 0), (by("bob"), 0)]).await?;
    until("the block's end", async || api.code(&nobody()).await, |code| *code == 200).await?;
    // The other worker lifts it on its own next tick.
    pause(1.0).await;
    assert_eq!(api.spend(&by("ann")).await?, 2);
    assert!(api.status().await?.orders.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_key_that_looks_like_a_digest_is_never_sent() -> Result<()> {
    const KEY: &str = "0123456789abcdef";
    let dress = |plugin| with_token(plugin).env(SECRET_VARIABLE, "secret");
    let (proxy, api) = start_with(allowing(2), dress).await?;
    let digest = |key: &str| Secret::new(b"secret").digest(key.as_bytes()).to_string();
    let run =
        async |action: &str, word: &str| api.command(&format!("client {action} URL {word}")).await;

    // Unseen, either may be a key or a digest.
    assert_says(run("reset", KEY).await.unwrap_err(), &["--is-key or --is-digest"]);
    tokio::try_join!(run("block", KEY), async { run("block", &digest("ann")).await })?;
    api.allows([(by(KEY), 0), (by("ann"), 0), (by("bob"), 2)]).await?;
    assert_says(run("show", "ann").await?, &["Blocked by an operator"]);
    assert!(!api.status_page().await?.text().contains(KEY));
    tokio::try_join!(run("unblock", KEY), run("unblock", "ann"))?;
    api.allows([(by(KEY), 2), (by("ann"), 2)]).await?;

    // Too many to be ranked, so that only the table knows some.
    let keys = Vec::from_iter((0..40).map(|index| format!("abcdef{index:010}")));
    api.allows(keys.iter().map(|key| (by(key), 2))).await?;
    let page = api.status_page().await?.text();
    let unranked = Vec::from_iter(keys.iter().filter(|key| !page.contains(&digest(key))));
    tokio::try_join!(run("reset", unranked[0]), async {
        run("reset", &digest(unranked[1])).await
    })?;
    api.allows([(by(unranked[0]), 2), (by(unranked[1]), 2), (by(unranked[2]), 0)]).await?;
    assert_eq!([proxy.lines(KEY), proxy.lines("abcdef0000")].concat(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn orders_reach_a_number_that_envoy_rounds() -> Result<()> {
    let config = json!({"client": {"key": [{"jwt_claim": "id"}], "rate": "1/day", "burst": 2}});
    let setup = Setup::viewed_by(with_token(Plugin::tidegate(json!({"role": "status"}))))?;
    let filter = with_token(Plugin::tidegate(config)).name("api").filter();
    let proxy = setup.chain("api", [jwt::filter("payload"), filter]).start().await?;
    let api = proxy.limiter("api").await?;
    api.is_run_by("filter").await?;
    let token = |id: Value| nobody().with("authorization", jwt::bearer(&json!({"id": id})));
    let run = async |action: &str, id: u64| api.command(&format!("client {action} URL {id}")).await;

    // The second has sixteen digits, as a digest does.
    for id in [1_234_567_890_123_456_789, (1 << 53) + 1] {
        let call = token(id.into());
        run("block", id).await?;
        assert_eq!(api.spend(&call).await?, 0, "{id}");
        run("unblock", id).await?;
        assert!(api.status().await?.orders.is_empty());
        assert_eq!(api.spend(&call).await?, 2);
        let shown = run("show", id).await?;
        assert_says(&shown, &["which Envoy rounds", "default 0 of 2"]);
        assert_eq!(shown.matches("Client ").count(), 1, "{shown}");
        run("reset", id).await?;
        assert_eq!(api.spend(&call).await?, 2);
    }

    // An id that comes as a string is exact, and its neighbour is someone else.
    let id = 2_234_567_890_123_456_789_u64;
    let [own, neighbour] = [id.to_string(), (id as f64).to_string()].map(|id| token(id.into()));
    assert_eq!(api.code(&own).await?, 200);
    run("block", id).await?;
    api.allows([(own, 0), (neighbour, 2)]).await
}

#[tokio::test]
async fn orders_reach_the_key_of_a_limit() -> Result<()> {
    let org = json!({"name": "org", "key": [{"path": "/orgs/{org}"}], "windows": ["4/month"]});
    let all = json!({"name": "all", "key": "everyone", "rate": "90/day"});
    let (_proxy, api) = start(json!({"limits": [org, all]})).await?;
    let acme = nobody().to("/orgs/acme");
    assert_eq!(api.spend(&acme).await?, 4);
    assert_says(
        api.command("client show URL Acme").await?,
        &["org 0 of 4 - 4/month", "all (everyone) 86 of 90"],
    );
    api.command("client grant URL acme 2").await?;
    assert_eq!(api.spend(&acme).await?, 2);
    api.command("client reset URL acme --limit org").await?;
    assert_eq!(api.spend(&acme).await?, 4);
    api.command("client reset URL acme").await?;
    assert_says(api.command("client show URL acme").await?, &["org 4 of 4", "(everyone) 80 of 90"]);
    api.command("client block URL zenith").await?;
    api.allows([(nobody().to("/orgs/zenith"), 0), (nobody().to("/orgs/other"), 4)]).await
}

#[tokio::test]
async fn a_listener_that_drains_obeys_a_block_and_answers_no_command() -> Result<()> {
    let plugin = |burst| with_token(Plugin::tidegate(allowing(burst)));
    let setup = Setup::viewed_by(with_token(Plugin::tidegate(json!({"role": "status"}))))?;
    let (setup, xds) = Xds::attach(setup, Channel::Lds, plugin(3))?;
    let proxy = setup.start().await?;
    let api = proxy.limiter(LIVE).await?;
    // A response that is under way keeps the old listener, and its roots tick fast.
    let _held = api.begin(1, &by("bob").with(script::PAUSE, "headers"));
    proxy.holding(1).await?;
    let mut open = Connection::open(proxy.envoy.address(LIVE), Protocol::Http1).await?;
    assert_eq!(open.send(by("ann").request()).await?.status(), 200);
    assert!(xds.push(&proxy, plugin(7)).await?);
    let configs = async || Ok(proxy.lines("is running config").len());
    until("the new config", configs, |count| *count == 2).await?;
    for _ in 0..4 {
        assert_says(api.command("client show URL ann").await?, &["6 of 7"]);
    }
    api.command("client block URL ann").await?;
    assert_eq!(open.send(by("ann").request()).await?.status(), 429);
    Ok(())
}

#[tokio::test]
async fn the_ceiling_is_capped_and_freed() -> Result<()> {
    let (_proxy, api) = start(keyed(json!({}))).await?;
    let flood = async || api.race(80, |index| by(index.to_string())).await;
    assert_eq!(flood().await?, 80);
    assert_says(api.command("ceiling URL 60/min --for 10m").await?, &["1/s for 10m", "one proxy"]);
    until("the cap", flood, |admitted| *admitted < 20).await?;
    api.command("ceiling URL none").await?;
    until("no cap", flood, |admitted| *admitted == 80).await.map(drop)
}

#[tokio::test]
async fn nothing_changes_without_the_token() -> Result<()> {
    let (_proxy, api) = start(allowing(2)).await?;
    let open = Setup::new()?.limiter("api", allowing(2)).start().await?;
    let read_only = open.limiter("api").await?;
    read_only.is_run_by("filter").await?;
    for (limiter, token, why) in [
        (&api, "", "is missing"),
        (&api, &TOKEN[1..], "is not the proxy's"),
        (&read_only, "", "read-only"),
        (&read_only, TOKEN, "read-only"),
    ] {
        for words in ["client block URL ann", "client block URL 0123456789abcdef", "ceiling URL 1"]
        {
            assert_says(limiter.command_with(token, words).await.unwrap_err(), &[why]);
        }
        assert!(limiter.status().await?.orders.is_empty());
    }
    assert_says(
        read_only.command("client show URL 0123456789abcdef --is-digest").await?,
        &["2 of 2"],
    );
    assert_eq!(api.spend(&by("ann")).await? + read_only.spend(&by("ann")).await?, 4);
    Ok(())
}
