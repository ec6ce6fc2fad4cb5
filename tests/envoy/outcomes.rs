//! Which endings of a request count as the upstream's trouble.

use std::time::Duration;
use tidegate_lab::{Client, Port, Protocol};
use tidegate_tests::*;

fn grpc(place: &str, status: u8) -> Call {
    nobody()
        .to("/grpc")
        .with("content-type", "application/grpc")
        .with(place, format!("grpc-status: {status}"))
}

/// Envoy's `grpc_web` filter, behind Tidegate, moves the upstream's trailers into the body.
fn web(place: &str, status: u8, form: &str) -> Call {
    let media = format!("application/grpc-web{form}");
    let call = nobody().to("/grpc").with("content-type", &media).with("accept", &media);
    call.with(script::HEADER, "content-type: application/grpc")
        .with(script::MESSAGE, "")
        .with(place, format!("grpc-status: {status}"))
}

#[tokio::test]
async fn only_the_upstreams_failures_are_trouble() -> Result<()> {
    let held = || nobody().with(script::PAUSE, "headers");
    // Each with the error rate it should show; `None` if it is no sample at all.
    let cases = [
        ("served", nobody(), Some(0.0)),
        ("not_found", nobody().with(script::STATUS, "404"), Some(0.0)),
        ("error", nobody().with(script::STATUS, "500"), Some(1.0)),
        ("timeout", held().to("/timeout"), Some(1.0)),
        ("per_try", held().to("/per-try"), Some(1.0)),
        ("reset", nobody().with(script::RESET, "headers"), Some(1.0)),
        ("refused", nobody().to("/refused"), Some(1.0)),
        ("overflow", nobody().to("/overflow"), Some(1.0)),
        ("empty", nobody().to("/empty"), Some(1.0)),
        ("abandoned", held(), Some(1.0)),
        ("stream_cancelled", nobody().with(script::PAUSE, "body"), Some(0.0)),
        ("grpc_ok", grpc(script::TRAILER, 0), Some(0.0)),
        ("grpc_not_found", grpc(script::TRAILER, 5), Some(0.0)),
        ("grpc_exhausted", grpc(script::TRAILER, 8), Some(1.0)),
        ("grpc_unavailable", grpc(script::HEADER, 14), Some(1.0)),
        ("grpc_reset", grpc(script::TRAILER, 0).with(script::RESET, "body"), Some(1.0)),
        ("grpc_cancelled", grpc(script::TRAILER, 0).with(script::PAUSE, "body"), Some(0.0)),
        ("max_duration", held().to("/deadline"), Some(1.0)),
        (
            "grpc_deadline",
            held().to("/deadline").with("content-type", "application/grpc"),
            Some(1.0),
        ),
        ("idle", held().to("/idle"), Some(1.0)),
        ("idle_stream", nobody().to("/idle").with(script::PAUSE, "body"), Some(0.0)),
        ("web_ok", web(script::TRAILER, 0, "+proto"), Some(0.0)),
        ("web_in_headers", web(script::HEADER, 14, "+proto"), Some(1.0)),
        ("web_in_body", web(script::TRAILER, 14, "+proto"), Some(1.0)),
        ("web_in_text", web(script::TRAILER, 14, "-text"), Some(1.0)),
        ("later_filter", nobody().with("x-envoy-fault-abort-request", "503"), None),
        ("direct", nobody().to("/direct"), None),
        ("exempt", nobody().to("/healthz").with(script::STATUS, "500"), None),
    ];
    let (mut setup, closed) = (Setup::new()?, Port::reserve()?);
    let upstream = setup.upstream.address();
    let no_room = json!({"circuit_breakers": {"thresholds": [{"max_pending_requests": 0}]}});
    setup = setup.edit(|envoy| {
        envoy
            .cluster(config::http2_cluster("grpc", upstream))
            .cluster(config::cluster("refused", closed.address()))
            .cluster(merge(config::cluster("overflow", upstream), no_room))
            .cluster(json!({"name": "empty", "load_assignment": {"cluster_name": "empty"}}))
    });
    let config = json!({"exempt_paths": ["/healthz"], "ceiling": {"rate": 1000, "per": "limiter"}, "adapt": {"policy": "off"}});
    let abort = json!({"abort": {"header_abort": {}, "percentage": {"numerator": 100}}});
    for (name, ..) in &cases {
        let timed = |path, route| merge(config::route(path, UPSTREAM), json!({"route": route}));
        let listener = Listener::new(name)
            .filters([filter(name, config.clone()), config::http_filter("fault", "HTTPFault", abort.clone()), config::http_filter("grpc_web", "GrpcWeb", json!({}))])
            .route(timed("/timeout", json!({"timeout": "0.05s"})))
            .route(timed("/per-try", json!({"retry_policy": {"retry_on": "reset", "num_retries": 0, "per_try_timeout": "0.05s"}})))
            .route(timed("/deadline", json!({"max_stream_duration": {"max_stream_duration": "0.3s"}})))
            .route(timed("/idle", json!({"idle_timeout": "0.3s"})))
            .route(config::direct_route("/direct", 503));
        let routed =
            ["grpc", "refused", "overflow", "empty"].iter().fold(listener, |listener, cluster| {
                listener.route(config::route(&format!("/{cluster}"), cluster))
            });
        setup = setup.listener(routed);
    }
    let proxy = setup.start().await?;
    let check = async |(name, call, error_rate): &(&str, Call, Option<f64>)| {
        let limiter = proxy.limiter(name).await?;
        let client = Client::speaking(proxy.envoy.address(name), Protocol::Http2);
        let round = async || {
            let sends = (0..10)
                .map(|_| tokio::time::timeout(Duration::from_secs(2), client.send(call.request())));
            futures_util::future::join_all(sends).await;
            pause(0.5).await;
            limiter.cluster("default").await
        };
        let seen = until(name, round, |seen| {
            !seen.cluster.is_empty() && (error_rate.is_none() || seen.signals.error_rate.is_some())
        })
        .await?;
        anyhow::Ok(
            (seen.signals.error_rate != *error_rate).then(|| format!("{name}: {:?}", seen.signals)),
        )
    };
    let wrong = futures_util::future::try_join_all(cases.iter().map(check)).await?;
    assert_eq!(wrong.into_iter().flatten().collect::<Vec<_>>(), [""; 0]);
    Ok(())
}
