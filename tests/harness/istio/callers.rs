//! The sidecars of a service's callers: Istio's outbound balancing, retries and outlier detection.

use super::mesh::no_breakers;
use super::{documents, items, text};
use anyhow::Result;
use serde_json::{Value, json};
use std::net::SocketAddr;
use tidegate_lab::Envoy;
use tidegate_lab::config::{
    Bootstrap, Listener, MAIN, cluster, merge, route, socket_address, typed,
};

const DEFAULT_RETRY_ON: &str = "connect-failure,refused-stream,unavailable,cancelled";

pub fn caller_path(caller: usize) -> String {
    format!("/caller{caller}/")
}

/// One Envoy with a cluster for each caller, so that each knows only its own requests.
/// `manifests` may hold a DestinationRule and a VirtualService.
pub async fn callers(count: usize, pods: &[SocketAddr], manifests: &str) -> Result<Envoy> {
    let manifests = documents(manifests)?;
    let spec = |kind: &str| manifests.iter().find(|m| m["kind"] == kind).map(|m| &m["spec"]);
    let rules = spec("VirtualService").map_or(json!([{}]), |spec| spec["http"].clone());
    let ejection = spec("DestinationRule")
        .map_or(json!({}), |spec| outlier_detection(&spec["trafficPolicy"]["outlierDetection"]));
    let others = pods[1..].iter().map(|pod| json!({"endpoint": {"address": socket_address(*pod)}}));
    let balancing = json!({
        "lb_policy": "LEAST_REQUEST",
        "circuit_breakers": no_breakers(),
        "load_assignment": {"endpoints": [{"lb_endpoints": others.collect::<Vec<_>>()}]},
    });
    let balancing = merge(balancing, ejection);

    let (mut bootstrap, mut listener) = (Bootstrap::default().workers(1), Listener::new(MAIN));
    for caller in 0..count {
        let name = format!("caller{caller}");
        bootstrap = bootstrap.cluster(merge(cluster(&name, pods[0]), balancing.clone()));
        for rule in items(&rules) {
            let methods = items(&rule["match"]).map(|matched| {
                json!({"name": ":method", "string_match": {"safe_regex": matched["method"]}})
            });
            let settings = json!({
                "match": {"headers": methods.collect::<Vec<_>>()},
                "route": {"retry_policy": retry_policy(rule.get("retries"))},
            });
            listener = listener.route(merge(route(&caller_path(caller), &name), settings));
        }
    }
    let mut listener = Value::from(listener);
    let manager = &mut listener["filter_chains"][0]["filters"][0]["typed_config"];
    manager["route_config"]["virtual_hosts"][0]["include_request_attempt_count"] = json!(true);
    bootstrap.listener(listener).start().await
}

fn retry_policy(retries: Option<&Value>) -> Value {
    let retry_on = retries.map_or(DEFAULT_RETRY_ON, |retries| text(&retries["retryOn"]));
    let (codes, words): (Vec<_>, Vec<_>) =
        retry_on.split(',').partition(|part| part.parse::<u16>().is_ok());
    json!({
        "retry_on": format!("{},retriable-status-codes", words.join(",")),
        "retriable_status_codes": codes,
        "num_retries": retries.map_or(json!(2), |retries| retries["attempts"].clone()),
        "host_selection_retry_max_attempts": 5,
        "retry_host_predicate": [{
            "name": "envoy.retry_host_predicates.previous_hosts",
            "typed_config": typed("envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate", json!({})),
        }],
    })
}

fn outlier_detection(rule: &Value) -> Value {
    json!({
        "common_lb_config": {"healthy_panic_threshold": {"value": 0}},
        "outlier_detection": {
            "consecutive_5xx": rule["consecutive5xxErrors"],
            "base_ejection_time": rule["baseEjectionTime"],
            "max_ejection_percent": rule["maxEjectionPercent"],
            "enforcing_success_rate": 0,
        },
    })
}
