//! A limiter's name, under which its state, metrics and Redis keys are kept.

use super::registry;
use crate::config::Config;
use crate::host::Host;
use std::rc::Rc;

/// From 1.30, Istio appends this to the name of every WasmPlugin.
const ISTIO_SUFFIX: &str = "~istio-translated-wasmplugin";

pub fn limiter(host: &Rc<dyn Host>, config: &Config, plugin_name: &str) -> String {
    // State may already be stored under the longer name: in this proxy, or out of sight in Redis.
    let in_use =
        || config.fleet.is_some() || registry::names(host).iter().any(|n| n == plugin_name);
    let short = plugin_name.strip_suffix(ISTIO_SUFFIX).filter(|_| !in_use());
    match config.name.as_deref().or(short).unwrap_or(plugin_name) {
        "" => "default".into(),
        name => name.replace('\0', "_"),
    }
}
