use super::{MAIN, UPSTREAM, merge, socket_address, typed};
use crate::Server;
use serde_json::{Value, json};

/// One of Envoy's own HTTP filters, such as `http_filter("cors", "Cors", json!({}))`.
pub fn http_filter(name: &str, message: &str, config: Value) -> Value {
    json!({
        "name": format!("envoy.filters.http.{name}"),
        "typed_config": typed(&format!("envoy.extensions.filters.http.{name}.v3.{message}"), config),
    })
}

pub fn route(prefix: &str, cluster: &str) -> Value {
    json!({"match": {"prefix": prefix}, "route": {"cluster": cluster}})
}

/// A route that Envoy answers itself.
pub fn direct_route(prefix: &str, status: u16) -> Value {
    json!({"match": {"prefix": prefix}, "direct_response": {"status": status}})
}

/// An HTTP/1.1 and h2c listener on a free loopback port. Its stats are under `http.<name>.`.
#[derive(Clone)]
pub struct Listener {
    name: String,
    filters: Vec<Value>,
    routes: Vec<Value>,
    manager: Value,
    chain: Value,
    listener: Value,
}

impl Listener {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            filters: Vec::new(),
            routes: Vec::new(),
            manager: json!({}),
            chain: json!({}),
            listener: json!({}),
        }
    }

    /// The listener [`MAIN`], which sends everything through `filters` to the cluster [`UPSTREAM`].
    pub fn proxy(filters: impl IntoIterator<Item = Value>) -> Self {
        Self::new(MAIN).filters(filters).route(route("/", UPSTREAM))
    }

    /// Appends HTTP filters. The router always comes last.
    pub fn filters(mut self, filters: impl IntoIterator<Item = Value>) -> Self {
        self.filters.extend(filters);
        self
    }

    /// Appends a route; the first match wins.
    pub fn route(mut self, route: Value) -> Self {
        self.routes.push(route);
        self
    }

    /// [`merge`]s `patch` into the HTTP connection manager.
    pub fn with_manager(self, patch: Value) -> Self {
        Self { manager: merge(self.manager, patch), ..self }
    }

    /// [`merge`]s `patch` into the filter chain, where TLS is set.
    pub fn with_chain(self, patch: Value) -> Self {
        Self { chain: merge(self.chain, patch), ..self }
    }

    /// [`merge`]s `patch` into the listener.
    pub fn with(self, patch: Value) -> Self {
        Self { listener: merge(self.listener, patch), ..self }
    }
}

impl From<Listener> for Value {
    fn from(mut parts: Listener) -> Self {
        parts.filters.push(http_filter("router", "Router", json!({})));
        let manager = typed(
            "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
            json!({
                "stat_prefix": parts.name,
                "http_filters": parts.filters,
                "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": parts.routes}]},
            }),
        );
        let chain =
            json!({"filters": [{"name": "http", "typed_config": merge(manager, parts.manager)}]});
        let listener = json!({
            "name": parts.name,
            "address": socket_address(Server::ANY_LOOPBACK_PORT),
            // With SO_REUSEPORT two Envoys that ask for port 0 can be given the same one.
            "enable_reuse_port": false,
            // Each new connection goes to the worker that has fewest.
            "connection_balance_config": {"exact_balance": {}},
            "filter_chains": [merge(chain, parts.chain)],
        });
        merge(listener, parts.listener)
    }
}
