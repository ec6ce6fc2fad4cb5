//! Envoy's own rate limit filters, keyed on the same header as Tidegate.

use serde_json::{Value, json};
use tidegate_lab::config::{http_filter, merge};
use tidegate_lab::model::CLIENT_HEADER;

/// Makes a descriptor of the client's id.
pub fn per_client() -> Value {
    json!([{"actions": [{"request_headers": {"header_name": CLIENT_HEADER, "descriptor_key": "client"}}]}])
}

/// A `quota` bucket for each client, in front of a `shared` one.
pub fn local_ratelimit(quota: Option<Value>, shared: Value) -> Value {
    let always = json!({"default_value": {"numerator": 100}});
    let config = json!({"stat_prefix": "local", "token_bucket": shared, "filter_enabled": always, "filter_enforced": always});
    let quotas = quota.map_or(json!({}), |quota| {
        json!({
            "rate_limits": per_client(),
            "descriptors": [{"entries": [{"key": "client"}], "token_bucket": quota}],
            "max_dynamic_descriptors": 100_000,
        })
    });
    http_filter("local_ratelimit", "LocalRateLimit", merge(config, quotas))
}
