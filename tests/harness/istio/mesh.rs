//! Istio's part: istiod's filter order and translation, and the agent's bootstrap and fetching.

use super::proxy::{Proxy, cors_route, on_a_free_port};
use super::waypoint::behind_a_tunnel;
use super::{documents, items, text};
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use tidegate_lab::config::{Listener, MAIN, Plugin, cluster, http_filter, merge, typed};
use tidegate_lab::jwt;

const WASM: &str = "envoy.extensions.filters.http.wasm.v3.Wasm";
const RBAC: &str = "envoy.extensions.filters.http.rbac.v3.RBAC";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Sidecar,
    /// A sidecar, on a port that no Service names.
    Passthrough,
    Gateway,
    Waypoint,
}

impl Workload {
    pub fn cluster(self) -> &'static str {
        match self {
            Self::Sidecar => "inbound|8080||",
            Self::Passthrough => "InboundPassthroughCluster",
            Self::Gateway => "outbound|80||my-app.default.svc.cluster.local",
            Self::Waypoint => "inbound-vip|80|http|my-app.default.svc.cluster.local",
        }
    }
}

/// One proxy's config, as manifests are applied to it.
#[derive(Clone)]
pub struct Istio {
    workload: Workload,
    /// The filters of each plugin phase, and last those that patches put before the router.
    filters: [Vec<Value>; 4],
    /// By name, so that applying a manifest again replaces its filter's config.
    extensions: BTreeMap<String, Value>,
    listeners: Vec<Value>,
    clusters: Vec<Value>,
    container_env: Vec<(String, String)>,
    /// From 1.30, Istio turns each WasmPlugin into a TrafficExtension of another name.
    translates: bool,
    stat_prefixes: Vec<Value>,
    bootstrap_override: Option<String>,
    chain: Value,
    registry_is_up: bool,
    revision: u32,
}

impl Istio {
    pub fn new(workload: Workload) -> Self {
        let prefixes =
            ["cluster_manager", "listener_manager", "server", "cluster.xds-grpc", "wasm"];
        Self {
            workload,
            filters: Default::default(),
            extensions: BTreeMap::new(),
            listeners: Vec::new(),
            clusters: Vec::new(),
            container_env: Vec::new(),
            translates: false,
            stat_prefixes: prefixes.map(Value::from).into(),
            bootstrap_override: None,
            chain: json!({}),
            registry_is_up: true,
            revision: 0,
        }
    }

    pub fn with_registry_down(self) -> Self {
        Self { registry_is_up: false, ..self }
    }

    pub fn at_1_30(self) -> Self {
        Self { translates: true, ..self }
    }

    /// Sets a variable on the `istio-proxy` container.
    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.container_env.push((name.into(), value.into()));
        self
    }

    pub fn with_tls(self, transport_socket: Value) -> Self {
        Self { chain: json!({"transport_socket": transport_socket}), ..self }
    }

    /// Applies a file of manifests, or a patch to the workload's Deployment.
    pub fn apply(mut self, manifests: &str) -> Result<Self> {
        for manifest in documents(manifests)? {
            self.revision += 1;
            match manifest["kind"].as_str() {
                Some("WasmPlugin") => {
                    let suffix = if self.translates { "~istio-translated-wasmplugin" } else { "" };
                    self.wasm_plugin(&manifest, &manifest["spec"], suffix)?
                }
                Some("TrafficExtension") => {
                    self.wasm_plugin(&manifest, &manifest["spec"]["wasm"], "")?
                }
                Some("EnvoyFilter") => items(&manifest["spec"]["configPatches"])
                    .try_for_each(|patch| self.envoy_filter(patch))?,
                Some("ConfigMap") => {
                    self.bootstrap_override =
                        Some(text(&manifest["data"]["custom_bootstrap.json"]).into());
                }
                None => self.annotate(&manifest["spec"]["template"]["metadata"]["annotations"])?,
                Some(kind) => bail!("nothing here stands in for a {kind}"),
            }
        }
        Ok(self)
    }

    fn add_extension(&mut self, extension: Value) {
        self.extensions.insert(file_name(&extension["name"]), extension);
    }

    fn annotate(&mut self, annotations: &Value) -> Result<()> {
        let config = documents(text(&annotations["proxy.istio.io/config"]))?;
        let prefixes = &config[0]["proxyStatsMatcher"]["inclusionPrefixes"];
        self.stat_prefixes.extend(items(prefixes).cloned());
        Ok(())
    }

    fn wasm_plugin(&mut self, manifest: &Value, spec: &Value, suffix: &str) -> Result<()> {
        let object = text(&manifest["metadata"]["name"]);
        let name = format!("extensions.istio.io/wasmplugin/default.{object}");
        let mut environment = json!({"key_values": {}, "host_env_keys": []});
        for entry in items(&spec["vmConfig"]["env"]) {
            let patch = match entry["valueFrom"] == "HOST" {
                true => json!({"host_env_keys": [entry["name"]]}),
                false => json!({"key_values": {text(&entry["name"]): entry["value"]}}),
            };
            environment = merge(environment, patch);
        }
        let failure_policy = match spec["failStrategy"].as_str() {
            None | Some("FAIL_CLOSE") => "FAIL_CLOSED",
            Some(other) => other,
        };
        let config = json!({
            "name": format!("default.{object}{suffix}"),
            "failure_policy": failure_policy,
            "configuration": typed("google.protobuf.StringValue", json!({"value": spec["pluginConfig"].to_string()})),
            "vm_config": {
                "runtime": "envoy.wasm.runtime.v8",
                "code": {"remote": {"http_uri": {"uri": spec["url"]}}},
                "environment_variables": environment,
            },
        });
        self.add_extension(
            json!({"name": name, "typed_config": typed(WASM, json!({"config": config}))}),
        );
        let phase = match manifest["spec"]["phase"].as_str() {
            Some("AUTHN") => 0,
            Some("AUTHZ") => 1,
            Some("STATS") | None => 2,
            Some(other) => bail!("no phase {other}"),
        };
        let type_urls = [WASM, RBAC].map(|message| format!("type.googleapis.com/{message}"));
        self.filters[phase]
            .push(json!({"name": name, "config_discovery": {"type_urls": type_urls}}));
        Ok(())
    }

    fn envoy_filter(&mut self, patch: &Value) -> Result<()> {
        let value = patch["patch"]["value"].clone();
        match (text(&patch["applyTo"]), text(&patch["patch"]["operation"])) {
            ("EXTENSION_CONFIG", "ADD") => self.add_extension(value),
            ("CLUSTER", "ADD") => self.clusters.push(value),
            ("LISTENER", "ADD") => self.listeners.push(on_a_free_port(value)),
            ("HTTP_FILTER", "INSERT_BEFORE") => {
                let context = match self.workload {
                    Workload::Sidecar | Workload::Passthrough => "SIDECAR_INBOUND",
                    Workload::Gateway => "GATEWAY",
                    Workload::Waypoint => bail!("a waypoint takes a WasmPlugin"),
                };
                let filter = json!({
                    "name": "envoy.filters.network.http_connection_manager",
                    "subFilter": {"name": "envoy.filters.http.router"},
                });
                let expected =
                    json!({"context": context, "listener": {"filterChain": {"filter": filter}}});
                ensure!(patch["match"] == expected, "{} matches nothing", patch["match"]);
                self.filters[3].push(value);
            }
            other => bail!("nothing here stands in for {other:?}"),
        }
        Ok(())
    }

    pub async fn start(&self, upstream: SocketAddr) -> Result<Proxy> {
        let extensions = tempfile::tempdir()?;
        self.deliver(extensions.path())?;
        let mut listeners = json!([vec![self.listener()], self.listeners.clone()].concat());
        discover_from_files(&mut listeners, extensions.path());
        let patterns: Vec<_> =
            self.stat_prefixes.iter().map(|prefix| json!({"prefix": prefix})).collect();
        let clusters = [vec![self.cluster(upstream)], self.clusters.clone()].concat();
        let mut bootstrap = json!({
            "node": {"metadata": {"ISTIO_VERSION": "1.29.0"}},
            "static_resources": {"listeners": listeners, "clusters": clusters},
            "deferred_stat_options": {"enable_deferred_creation_stats": true},
            "stats_config": {
                "use_all_default_tags": false,
                // Those of Istio's tag rules that are loose enough to touch another plugin's stats.
                "stats_tags": [
                    {"tag_name": "cluster_name", "regex": r"^cluster(\.(.+);)"},
                    {"tag_name": "cache", "regex": r"(cache\.(.+?)\.)"},
                    {"tag_name": "component", "regex": r"(component\.(.+?)\.)"},
                    {"tag_name": "tag", "regex": r"(tag\.(.+?);\.)"},
                    {"tag_name": "wasm_filter", "regex": r"(wasm_filter\.(.+?)\.)"},
                    {"tag_name": "authz_dry_run_result", "regex": r"(\.shadow_(allowed|denied))"},
                ],
                "stats_matcher": {"inclusion_list": {"patterns": patterns}},
            },
        });
        if self.workload == Workload::Waypoint {
            bootstrap = behind_a_tunnel(bootstrap, self.chain.clone());
        }
        let args = (self.bootstrap_override.iter())
            .flat_map(|json| ["--config-yaml".into(), json.clone()]);
        Proxy::start(bootstrap, args.collect(), self.container_env.clone(), extensions).await
    }

    /// Sends a running proxy these filters' configs, as when a manifest is applied again.
    pub fn update(&self, proxy: &Proxy) -> Result<()> {
        self.deliver(proxy.extensions.path())
    }

    fn deliver(&self, directory: &Path) -> Result<()> {
        for extension in self.extensions.values() {
            let resource =
                typed("envoy.config.core.v3.TypedExtensionConfig", self.fetch(extension.clone())?);
            let response =
                json!({"version_info": self.revision.to_string(), "resources": [resource]});
            // Envoy notices only a file that is moved into place.
            let draft = directory.join("draft");
            std::fs::write(&draft, response.to_string())?;
            std::fs::rename(draft, directory.join(file_name(&extension["name"])))?;
        }
        Ok(())
    }

    /// The agent turns a remote module into a local file, or else into a filter that allows all.
    fn fetch(&self, mut extension: Value) -> Result<Value> {
        let config = &mut extension["typed_config"]["config"];
        let code = &mut config["vm_config"]["code"];
        let image = concat!("oci://REGISTRY/tidegate:", env!("CARGO_PKG_VERSION"));
        ensure!(code["remote"]["http_uri"]["uri"] == image, "{code} is not {image}");
        if self.registry_is_up {
            *code = json!({"local": {"filename": Plugin::module_path()}});
        } else {
            ensure!(config["failure_policy"] == "FAIL_OPEN", "the agent would deny all traffic");
            extension["typed_config"] = typed(RBAC, json!({}));
        }
        Ok(extension)
    }

    fn listener(&self) -> Value {
        let [authn, authz, stats, before_router] = self.filters.clone();
        let filters = [
            authn,
            vec![jwt::filter("payload")],
            authz,
            vec![http_filter("rbac", "RBAC", json!({}))],
            stats,
            vec![
                http_filter("grpc_stats", "FilterConfig", json!({"emit_filter_state": true})),
                http_filter("fault", "HTTPFault", json!({})),
                http_filter("cors", "Cors", json!({})),
            ],
            before_router,
        ];
        let manager = json!({"normalize_path": true, "use_remote_address": self.workload == Workload::Gateway});
        Listener::new(MAIN)
            .filters(filters.concat())
            .route(cors_route(self.workload.cluster()))
            .with_manager(manager)
            .with_chain(match self.workload {
                Workload::Waypoint => json!({}),
                _ => self.chain.clone(),
            })
            .into()
    }

    fn cluster(&self, upstream: SocketAddr) -> Value {
        let name = self.workload.cluster();
        merge(
            cluster(name, upstream),
            json!({"alt_stat_name": format!("{name};"), "circuit_breakers": no_breakers()}),
        )
    }
}

pub(crate) fn no_breakers() -> Value {
    let most = u32::MAX;
    let limits = json!({"max_connections": most, "max_pending_requests": most, "max_requests": most, "max_retries": most, "track_remaining": true});
    json!({"thresholds": [limits]})
}

fn file_name(extension: &Value) -> String {
    format!("{}.json", text(extension).replace('/', "_"))
}

/// Files stand in for istiod's stream.
fn discover_from_files(value: &mut Value, directory: &Path) {
    if value.get("config_discovery").is_some() {
        let path = directory.join(file_name(&value["name"]));
        value["config_discovery"]["config_source"] = json!({"path_config_source": {"path": path}});
        return;
    }
    match value {
        Value::Array(items) => {
            items.iter_mut().for_each(|item| discover_from_files(item, directory))
        }
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| discover_from_files(field, directory))
        }
        _ => {}
    }
}
