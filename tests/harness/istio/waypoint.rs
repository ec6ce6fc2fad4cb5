//! A waypoint ends mTLS on one listener, and runs its HTTP filters on an internal one.

use serde_json::{Value, json};
use tidegate_lab::config::{Listener, MAIN, http_filter, merge, route, typed};

const INNER: &str = "main_internal";

/// Makes the first listener internal, and puts one with the filter chain `tls` in front of it.
pub fn behind_a_tunnel(mut bootstrap: Value, tls: Value) -> Value {
    let inner = &mut bootstrap["static_resources"]["listeners"][0];
    *inner =
        json!({"name": INNER, "internal_listener": {}, "filter_chains": inner["filter_chains"]});

    let principal = json!({
        "object_key": "io.istio.peer_principal",
        "factory_key": "envoy.string",
        "format_string": {"text_format_source": {"inline_string": "%DOWNSTREAM_PEER_URI_SAN%"}, "omit_empty_values": true},
        "shared_with_upstream": "ONCE",
    });
    let hand_on =
        http_filter("set_filter_state", "Config", json!({"on_request_headers": [principal]}));
    let outer: Value =
        Listener::new(MAIN).filters([hand_on]).route(route("/", INNER)).with_chain(tls).into();

    let raw = typed("envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer", json!({}));
    let transport = typed(
        "envoy.extensions.transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
        json!({"transport_socket": {"name": "raw", "typed_config": raw}}),
    );
    let address = json!({"envoy_internal_address": {"server_listener_name": INNER}});
    let cluster = json!({
        "name": INNER,
        // As with a tunnel, no two callers share an inner connection.
        "connection_pool_per_downstream_connection": true,
        "transport_socket": {"name": "internal", "typed_config": transport},
        "load_assignment": {"cluster_name": INNER, "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address}}]}]},
    });
    let registry =
        typed("envoy.extensions.bootstrap.internal_listener.v3.InternalListener", json!({}));
    let additions = json!({
        "bootstrap_extensions": [{"name": "internal_listener", "typed_config": registry}],
        "static_resources": {"listeners": [outer], "clusters": [cluster]},
    });
    merge(bootstrap, additions)
}
