//! gRPC-Web and Connect, and quota headers that are not Tidegate's own.

use base64::prelude::{BASE64_STANDARD, Engine};
use tidegate_lab::Reply;
use tidegate_tests::*;

fn call(content_type: &str) -> Call {
    by("ann").method("POST").to("/test.Service/Call").with("content-type", content_type)
}

/// The body's one frame, which must have this flag.
fn frame(body: &[u8], flag: u8) -> &str {
    assert_eq!(body[..5], [&[flag], &(body.len() as u32 - 5).to_be_bytes()[..]].concat());
    str::from_utf8(&body[5..]).unwrap()
}

#[tokio::test]
async fn a_grpc_web_client_gets_resource_exhausted_wherever_the_filter_stands() -> Result<()> {
    let web = || config::http_filter("grpc_web", "GrpcWeb", json!({}));
    let closed = |name| filter(name, keyed(json!({"client": {"burst": 0}})));
    let proxy = Setup::new()?
        .chain("before", [closed("before"), web()])
        .chain("after", [web(), closed("after")])
        .chain("without", [closed("without")])
        .start()
        .await?;
    for limiter in proxy.limiters(["before", "after", "without"]).await? {
        for kind in
            ["application/grpc-web", "application/grpc-web+proto", "application/grpc-web-text"]
        {
            let reply = limiter.send(&call(kind).with("accept", kind)).await?;
            let told = ["grpc-status", "grpc-message", "grpc-retry-pushback-ms"]
                .map(|name| reply.header(name));
            assert_eq!(
                (reply.status(), told),
                (200, [Some("8"), Some("Quota exceeded"), Some("-1")]),
                "{}: {reply:?}",
                limiter.name
            );
            assert!(reply.header("content-type").unwrap().starts_with(kind), "{reply:?}");
            let body = if kind.ends_with("text") {
                BASE64_STANDARD.decode(&reply.body)?
            } else {
                reply.body.to_vec()
            };
            assert!(body.is_empty() || frame(&body, 0x80).starts_with("grpc-status:8\r\n"));
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_connect_client_gets_resource_exhausted_or_for_a_503_unavailable() -> Result<()> {
    let closed = |quota| keyed(json!({"client": {"burst": 0}, "response": {"quota": quota}}));
    let proxy = Setup::new()?
        .limiter("plain", closed(json!({})))
        .limiter("custom", closed(json!({"status": 503, "body": "100% \"full\"\n"})))
        .start()
        .await?;
    for (name, status, error, grpc) in [
        (
            "plain",
            429,
            json!({"code": "resource_exhausted", "message": "Quota exceeded"}),
            ["8", "Quota exceeded"],
        ),
        (
            "custom",
            503,
            json!({"code": "unavailable", "message": "100% \"full\"\n"}),
            ["14", "100%25 \"full\"%0A"],
        ),
    ] {
        let limiter = proxy.limiter(name).await?;
        for unary in [
            call("application/json").with("connect-protocol-version", "1"),
            call("application/proto"),
            by("ann").to("/test.Service/Call?connect=v1&encoding=json&message=%7B%7D"),
        ] {
            let reply = limiter.send(&unary).await?;
            assert_eq!(
                (reply.status(), reply.header("content-type")),
                (status, Some("application/json"))
            );
            assert_eq!(serde_json::from_slice::<Value>(&reply.body)?, error);
        }
        let reply = limiter.send(&call("application/connect+json")).await?;
        assert_eq!(
            (reply.status(), reply.header("content-type")),
            (200, Some("application/connect+json"))
        );
        assert_eq!(serde_json::from_str::<Value>(frame(&reply.body, 2))?, json!({"error": error}));
        let reply = limiter.send(&call("application/grpc")).await?;
        assert_eq!(["grpc-status", "grpc-message"].map(|name| reply.header(name)), grpc.map(Some));
    }
    Ok(())
}

fn field(reply: &Reply, name: &str) -> String {
    let lines = reply.headers.get_all(name).iter().map(|line| line.to_str().unwrap());
    Vec::from_iter(lines).join(", ")
}

#[tokio::test]
async fn a_tighter_limit_further_in_is_never_hidden() -> Result<()> {
    let limiter = |name, burst, dialect| {
        filter(name, merge(allowing(burst), json!({"response": {"dialect": dialect}})))
    };
    let proxy = Setup::new()?
        .chain("ietf", [limiter("ietf", 9, "ietf"), limiter("ietf_inner", 1, "ietf")])
        .chain("envoy", [limiter("envoy", 9, "envoy"), limiter("envoy_inner", 1, "envoy")])
        .chain("alone", [limiter("alone", 9, "ietf")])
        .start()
        .await?;
    let [ietf, envoy, alone] = proxy.limiters(["ietf", "envoy", "alone"]).await?;
    for (status, left) in [(200, 8), (429, 7)] {
        let reply = ietf.send(&by("ann")).await?;
        let list: sfv::List = sfv::Parser::new(&field(&reply, "ratelimit")).parse()?;
        let told = field(&reply, "ratelimit");
        assert_eq!((reply.status(), list.len()), (status, 2));
        assert!(
            told.starts_with(r#""default";r=0;"#)
                && told.contains(&format!(r#""default-2";r={left};"#)),
            "{told}"
        );
        let reply = envoy.send(&by("ann")).await?;
        assert_eq!((reply.status(), field(&reply, "x-ratelimit-remaining")), (status, "0".into()));
    }
    for (theirs, expected) in [
        ("limit=5, remaining=0, reset=9", "limit=5, remaining=0, reset=9"),
        ("limit=500, remaining=400, reset=9", r#""default";r=8;t=86400"#),
    ] {
        let reply =
            alone.send(&by(theirs).with(script::HEADER, format!("ratelimit: {theirs}"))).await?;
        assert_eq!(field(&reply, "ratelimit"), expected);
    }
    Ok(())
}
