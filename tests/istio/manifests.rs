//! What must hold of the shipped files, where no proxy here could show it.

use anyhow::Result;
use serde_json::Value;
use std::process::Command;
use tidegate_lab::repository_path;
use tidegate_tests::istio::{documents, shipped};

fn spec(file: &str, document: usize) -> Result<Value> {
    Ok(documents(&shipped(file))?[document]["spec"].take())
}

#[test]
fn every_plugin_lists_every_variable() -> Result<()> {
    let mut grep = Command::new("grep");
    grep.args(["-rlE", r"tidegate(\.wasm|:[0-9])", "."]).current_dir(repository_path("envoy"));
    let files = String::from_utf8(super::output(&mut grep)?)?;
    assert!(files.lines().count() >= 15, "{files}");
    for file in files.lines() {
        let text = shipped(file);
        let settings = text.lines().filter(|line| !line.trim().starts_with('#'));
        let settings: String = settings.collect();
        let listed = |name: &str| settings.contains(&format!("TIDEGATE_{name}"));
        assert!(
            ["SECRET", "REDIS_USERNAME", "REDIS_PASSWORD", "ADMIN_TOKEN"].into_iter().all(listed),
            "{file}"
        );
        assert_eq!(listed("ON_BAD_CONFIG"), file.contains("istio"), "{file}");
    }
    Ok(())
}

#[test]
fn each_traffic_extension_says_what_its_wasm_plugin_does() -> Result<()> {
    for workload in ["sidecar", "gateway", "waypoint"] {
        let mut extension = spec(&format!("istio/trafficextension-{workload}.yaml"), 0)?;
        let wasm = extension.as_object_mut().unwrap().remove("wasm").unwrap();
        assert!(wasm["pluginConfig"]["name"].is_string());
        let plugin = spec(&format!("istio/wasmplugin-{workload}.yaml"), 0)?;
        assert_eq!(tidegate_tests::merge(extension, wasm), plugin);
    }
    Ok(())
}

/// Istio's locality balancing is on by default, and waits only for a rule with outlier detection.
#[test]
fn ejecting_pods_does_not_turn_on_same_zone_routing() -> Result<()> {
    let policy = &spec("istio/callers.yaml", 0)?["trafficPolicy"];
    assert_eq!(policy["loadBalancer"]["localityLbSetting"]["enabled"], false);
    Ok(())
}

/// Envoy Gateway takes `mergeType` only on a route's policy, whose lists replace the Gateway's.
#[test]
fn a_routes_policies_keep_the_gateways() -> Result<()> {
    for (document, parent, kept) in [(0, "jwt", "jwt"), (1, "policy", "wasm")] {
        let route = spec("envoy-gateway/route-policies.yaml", document)?;
        let gateway = spec(&format!("envoy-gateway/{parent}.yaml"), 0)?;
        assert!(route["mergeType"] == "StrategicMerge" && gateway["mergeType"].is_null());
        assert!(route[kept].is_null() && !gateway[kept].is_null());
    }
    Ok(())
}
