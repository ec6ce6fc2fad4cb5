//! The shop's endpoints. They know nothing of scenarios.

use anyhow::Result;
use bytes::Bytes;
use deadpool_postgres::{Pool, PoolError};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use std::sync::Arc;
use tidegate_lab::upstream::SERVED;
use tidegate_lab::{Body, whole};
use tokio::sync::OnceCell;
use tokio_postgres::types::ToSql;

const LARGEST_UPLOAD: usize = 1 << 20;

const CATALOG: &str = "SELECT json_agg(DISTINCT cents / 1000)::text FROM orders";
const ORDER: &str = "SELECT row_to_json(orders)::text, wait_for_disk(0.015)
    FROM orders WHERE id = $1::int % 20000";
const REPORT: &str = "SELECT json_build_object('orders', count(*), 'cents', sum(cents))::text,
    wait_for_disk(0.3) FROM orders WHERE customer = $1::int % 1000";
const UPLOAD: &str = "INSERT INTO uploads (content) VALUES ($1)
    RETURNING json_build_object('bytes', length(content))::text, wait_for_disk(0.015)";

pub struct Service {
    pool: Pool,
    catalog: OnceCell<String>,
}

impl Service {
    pub fn new(pool: Pool) -> Arc<Self> {
        Arc::new(Self { pool, catalog: OnceCell::new() })
    }

    /// As in most frameworks, a handler runs to its end even if its client has gone.
    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let mut response = match tokio::spawn(self.route(request)).await? {
            Ok(Some(json)) => whole(StatusCode::OK, json),
            Ok(None) => whole(StatusCode::NOT_FOUND, "{}"),
            Err(error) if error.is::<PoolError>() => whole(StatusCode::SERVICE_UNAVAILABLE, "{}"),
            // Not 500, which the score takes for an error that no limiter could have prevented.
            Err(_) => whole(StatusCode::BAD_GATEWAY, "{}"),
        };
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response.headers_mut().insert(SERVED, HeaderValue::from_static("1"));
        Ok(response)
    }

    async fn route(self: Arc<Self>, request: Request<Incoming>) -> Result<Option<String>> {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let id = |prefix| path.strip_prefix(prefix)?.parse().ok().filter(|id: &i32| *id >= 0);
        Ok(Some(if path == "/catalog" {
            self.catalog.get_or_try_init(|| self.query(CATALOG, &[])).await?.clone()
        } else if let Some(id) = id("/orders/") {
            self.query(ORDER, &[&id]).await?
        } else if let Some(id) = id("/reports/") {
            self.query(REPORT, &[&id]).await?
        } else if path == "/uploads" {
            let body = Limited::new(body, LARGEST_UPLOAD).collect().await;
            let content: Bytes = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
            self.query(UPLOAD, &[&&content[..]]).await?
        } else {
            return Ok(None);
        }))
    }

    async fn query(&self, sql: &str, values: &[&(dyn ToSql + Sync)]) -> Result<String> {
        let connection = self.pool.get().await?;
        let statement = connection.prepare_cached(sql).await?;
        Ok(connection.query_one(&statement, values).await?.try_get(0)?)
    }
}
