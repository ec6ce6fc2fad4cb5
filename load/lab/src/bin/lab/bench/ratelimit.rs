//! The cheapest possible rate limit service: it reads nothing and always says yes.

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{HeaderMap, Request, Response};
use tidegate_lab::Server;

/// A gRPC frame of two bytes: `RateLimitResponse { overall_code: OK }`.
const YES: &[u8] = &[0, 0, 0, 0, 2, 0x08, 0x01];

pub fn start() -> Result<Server> {
    Server::start(Server::ANY_LOOPBACK_PORT, |request: Request<Incoming>| async move {
        request.into_body().collect().await?;
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]);
        let body = Full::new(Bytes::from_static(YES)).with_trailers(async { Some(Ok(trailers)) });
        let response = Response::builder().header("content-type", "application/grpc");
        Ok(response.body(body.map_err(anyhow::Error::from).boxed_unsync())?)
    })
}
