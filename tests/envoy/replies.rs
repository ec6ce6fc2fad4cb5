//! What clients are told.

use http_body_util::{BodyExt, Full};
use std::collections::BTreeSet;
use tidegate_lab::bytes::Bytes;
use tidegate_lab::hyper::{HeaderMap, Response};
use tidegate_lab::shipped::Shipped;
use tidegate_lab::{Client, Reply, Server, Upstream};
use tidegate_tests::*;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::{Code, Status};

/// A structured-field list of strings, each with two integer parameters.
fn items(reply: &Reply, header: &str, parameters: [&str; 2]) -> Result<Vec<(String, [i64; 2])>> {
    let list: sfv::List = sfv::Parser::new(reply.header(header).unwrap_or_default()).parse()?;
    let read = |entry: &sfv::ListEntry| {
        let sfv::ListEntry::Item(item) = entry else { panic!("{entry:?} is not an item") };
        let number = |name| item.params[sfv::key_ref(name)].as_integer().unwrap().into();
        (item.bare_item.as_string().unwrap().as_str().into(), parameters.map(number))
    };
    Ok(list.iter().map(read).collect())
}

fn quota_headers(reply: &Reply) -> BTreeSet<String> {
    let told = reply
        .headers
        .iter()
        .filter(|(name, _)| name.as_str().contains("ratelimit") && *name != "x-envoy-ratelimited");
    told.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect()
}

#[tokio::test]
async fn headers_describe_the_clients_own_quota() -> Result<()> {
    let dialect =
        |name| keyed(json!({"client": {"rate": 0.001, "burst": 3}, "response": {"dialect": name}}));
    let proxy = Setup::new()?
        .limiter("ietf", keyed(json!({"client": {"rate": "2/h", "windows": ["100/day"]}})))
        .limiter("envoy", dialect("envoy"))
        .limiter("spring", dialect("spring"))
        .limiter("none", dialect("none"))
        .limiter("capacity", keyed(pinned("1/day", 1)))
        .start()
        .await?;
    let [ietf, envoy, spring, none, capacity] =
        proxy.limiters(["ietf", "envoy", "spring", "none", "capacity"]).await?;

    for (status, hourly, daily) in [(200, 1, 99), (200, 0, 98), (429, 0, 98)] {
        let reply = ietf.send(&by("ann")).await?;
        assert_eq!(reply.status(), status);
        let policies = [("default".into(), [2, 3600]), ("default-86400s".into(), [100, 86_400])];
        assert_eq!(items(&reply, "ratelimit-policy", ["q", "w"])?, policies);
        let left = items(&reply, "ratelimit", ["r", "t"])?;
        assert_eq!((left[0].1[0], left[1].1[0]), (hourly, daily));
        assert!((1750..=1800).contains(&left[0].1[1]), "{left:?}");
        assert_eq!(reply.headers.get_all("ratelimit").iter().count(), 1);
    }
    let spring_headers =
        ["burst-capacity: 3", "remaining: 2", "replenish-rate: 0.001", "requested-tokens: 1"];
    for (limiter, headers) in [
        (&envoy, &["limit: 3, 3;w=3000", "remaining: 2", "reset: 1000"][..]),
        (&spring, &spring_headers),
        (&none, &[]),
    ] {
        let expected = headers.iter().map(|header| format!("x-ratelimit-{header}")).collect();
        assert_eq!(quota_headers(&limiter.send(&by("ann")).await?), expected);
        limiter.spend(&by("ann")).await?;
        assert_eq!(quota_headers(&limiter.send(&by("ann")).await?).len(), headers.len());
    }
    for status in [200, 429] {
        let reply = capacity.send(&by("ann")).await?;
        assert_eq!((reply.status(), quota_headers(&reply).len()), (status, 0));
    }
    for (header, told) in [
        ("cache-control: public", false),
        ("cache-control: Max-Age=60", false),
        ("cache-control: s-maxage=60", false),
        ("expires: Thu, 01 Jan 2099 00:00:00 GMT", false),
        ("cache-control: private, max-age=60", true),
        ("cache-control: no-store", true),
    ] {
        let reply = ietf.send(&by(header).with(script::HEADER, header)).await?;
        assert_eq!(reply.header("ratelimit").is_some(), told, "{header}");
    }
    Ok(())
}

#[tokio::test]
async fn rejections_say_why_and_when_to_return() -> Result<()> {
    let response = json!({"response": {
        "quota": {"status": 403, "body": "slow down", "headers": {"X-Plan": "free", "x-envoy-ratelimited": ""}},
        "capacity": {"status": 503},
        "missing_key": {"status": 401},
    }, "client": {"missing": "deny"}});
    let tight = merge(keyed(json!({"client": {"rate": "1/100s"}})), pinned("1/day", 1));
    let proxy = Setup::new()?
        .limiter("plain", tight.clone())
        .limiter("custom", merge(tight, response))
        .limiter("brief", keyed(json!({"client": {"rate": "1/1900ms"}})))
        .start()
        .await?;
    let [plain, custom, brief] = proxy.limiters(["plain", "custom", "brief"]).await?;
    let wait = |reply: Reply| reply.header("retry-after").unwrap().parse::<u32>().unwrap();

    let began = std::time::Instant::now();
    assert_eq!(plain.code(&by("ann")).await?, 200);
    for (client, kind) in [("ann", "quota-exceeded"), ("bob", "temporary-reduced-capacity")] {
        let reply = plain.send(&by(client)).await?;
        let problem: Value = serde_json::from_slice(&reply.body)?;
        assert_eq!(
            problem["type"],
            format!("https://iana.org/assignments/http-problem-types#{kind}")
        );
        assert_eq!((reply.status(), &problem["status"]), (429, &json!(429)));
        assert_eq!(reply.header("content-type"), Some("application/problem+json"));
        assert_eq!(reply.header("cache-control"), Some("no-store"));
        assert_eq!(reply.header("x-envoy-ratelimited"), Some("true"));
        assert!(wait(reply) > 0);
    }
    let mut waits = BTreeSet::new();
    for _ in 0..40 {
        waits.insert(wait(plain.send(&by("ann")).await?));
    }
    let allowed = 100 - began.elapsed().as_secs() as u32..=120;
    assert!(waits.len() > 5 && waits.iter().all(|wait| allowed.contains(wait)), "{waits:?}");

    brief.spend(&by("ann")).await?;
    let told = wait(brief.send(&by("ann")).await?);
    assert!(told <= 3, "{told}");
    pause(told.into()).await;
    assert_eq!(brief.code(&by("ann")).await?, 200);

    assert_eq!(custom.code(&by("ann")).await?, 200);
    let reply = custom.send(&by("ann")).await?;
    assert_eq!((reply.status(), reply.text().as_str()), (403, "slow down"));
    assert_eq!((reply.header("x-plan"), reply.header("x-envoy-ratelimited")), (Some("free"), None));
    assert_eq!(custom.code(&by("bob")).await?, 503);
    assert_eq!(custom.code(&nobody()).await?, 401);
    Ok(())
}

#[tokio::test]
async fn a_browser_can_read_the_shipped_configs_rejection() -> Result<()> {
    const ORIGIN: &str = "http://localhost:3000";
    let upstream = Upstream::instant()?;
    let envoy = Shipped::start(upstream.address(), true).await?;
    let client = Client::new(envoy.address(config::MAIN));
    let call = by("ann").with("origin", ORIGIN);
    let batch = async || {
        futures_util::future::try_join_all((0..50).map(|_| client.send(call.request()))).await
    };
    let replies =
        until("a rejection", batch, |replies| replies.iter().any(|reply| reply.status() == 429))
            .await?;
    let refused = replies.iter().find(|reply| reply.status() == 429).unwrap();
    assert_eq!(refused.header("access-control-allow-origin"), Some(ORIGIN));
    assert!(refused.header("access-control-expose-headers").unwrap().contains("retry-after"));
    envoy.ensure_tidegate_ran().await
}

/// The codec of a method that takes and returns an empty message.
struct Empty;

impl Codec for Empty {
    type Encode = ();
    type Decode = ();
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Empty {
    type Item = ();
    type Error = Status;

    fn encode(&mut self, (): (), _: &mut EncodeBuf) -> Result<(), Status> {
        Ok(())
    }
}

impl Decoder for Empty {
    type Item = ();
    type Error = Status;

    fn decode(&mut self, _: &mut DecodeBuf) -> Result<Option<()>, Status> {
        Ok(Some(()))
    }
}

#[tokio::test]
async fn a_grpc_client_gets_resource_exhausted_and_pushback() -> Result<()> {
    let service = Server::start(Server::ANY_LOOPBACK_PORT, async |_| {
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]);
        let body =
            Full::new(Bytes::from_static(&[0; 5])).with_trailers(async { Some(Ok(trailers)) });
        Ok(Response::builder()
            .header("content-type", "application/grpc")
            .body(body.map_err(Into::into).boxed_unsync())?)
    })?;
    let config =
        keyed(json!({"client": {"rate": "1/100s"}, "overrides": [{"key": "scraper", "burst": 0}]}));
    let proxy = Setup::new()?
        .edit(|envoy| envoy.cluster(config::http2_cluster("grpc", service.address())))
        .listener(
            Listener::new("grpc")
                .filters([filter("grpc", config)])
                .route(config::route("/", "grpc")),
        )
        .start()
        .await?;
    let endpoint =
        tonic::transport::Endpoint::try_from(format!("http://{}", proxy.envoy.address("grpc")))?;
    let mut grpc = tonic::client::Grpc::new(endpoint.connect().await?);
    let mut call = async |client: &str| {
        let mut request = tonic::Request::new(());
        request.metadata_mut().insert(KEY, client.parse().unwrap());
        grpc.ready().await.unwrap();
        grpc.unary(request, "/test.Service/Call".parse().unwrap(), Empty).await
    };
    assert!(call("ann").await?.metadata().contains_key("ratelimit"));
    for (client, pushback) in [("ann", 60_000..=120_001), ("scraper", -1..=-1)] {
        let status = call(client).await.unwrap_err();
        assert_eq!((status.code(), status.message()), (Code::ResourceExhausted, "Quota exceeded"));
        let told: i32 =
            status.metadata().get("grpc-retry-pushback-ms").unwrap().to_str()?.parse()?;
        assert!(pushback.contains(&told), "{client}: {told}");
    }
    Ok(())
}
