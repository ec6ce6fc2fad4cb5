//! What a plugin does with a config that it cannot accept.
//!
//! Plain Envoy is told so, and refuses to start or rejects the update. Under Istio that makes each
//! new pod answer 500, and under Envoy Gateway it goes unseen. There the plugin stays in service,
//! with the config that this proxy last ran or else with none, and reports a fault.
//!
//! That config is in the VM's memory, so an update that also brings a new module or environment
//! cannot reach it. Envoy is then told after all, if it can still keep the running plugin.

use super::election::{Election, PublicConfig};
use super::naming;
use crate::config::Config;
use crate::host::{Host, MetricId};
use crate::request::digest::fingerprint;
use crate::store::{Key, Kind, Store};
use crate::telemetry::Fault;
use crate::units::{Seconds, seconds};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

/// `serve` or `refuse`. It overrules what the control plane would imply.
const CHOICE_VARIABLE: &str = "TIDEGATE_ON_BAD_CONFIG";
/// The name of the limiter that each plugin last ran.
const LIMITER_OF_PLUGIN: Kind = Kind::new("limiter_of_plugin");
/// A mark of the VM in which each plugin last ran.
const VM_OF_PLUGIN: Kind = Kind::new("vm_of_plugin");
/// A longer `name` is itself a mistake, and is kept out of metric names.
const LONGEST_NAME: usize = 64;

/// The fault is counted again this often, so that an alert on its increase lasts as long as it does.
const REPORT_EVERY: Seconds = seconds(1.0);

const CONFIGS_KEPT: usize = 100;

thread_local! {
    /// Each limiter's name and last good config, newest first. A config can hold keys, so it stays
    /// in this VM's memory, where other modules cannot read it. The VM outlives a config update.
    static ACCEPTED: RefCell<Vec<(String, Arc<Vec<u8>>)>> = RefCell::default();
}

/// One of Envoy's plugins, and the VM that it is being configured in.
pub struct Plugin {
    pub name: String,
    pub environment: Vec<u8>,
}

impl Plugin {
    pub fn note_vm(&self, host: &Rc<dyn Host>) {
        let shared = Store::process_wide(host.clone());
        shared.write_bytes(&shared.key(&VM_OF_PLUGIN, self.name.as_bytes()), &self.vm_mark());
    }

    /// Too short to tell anything of the secrets in the environment.
    fn vm_mark(&self) -> [u8; 2] {
        (fingerprint([crate::VERSION.as_bytes(), &self.environment].concat()) as u16).to_le_bytes()
    }

    fn runs_in_another_vm(&self, limiter: &Store) -> bool {
        let shared = Store::process_wide(limiter.host.clone());
        match shared.read_bytes(&shared.key(&VM_OF_PLUGIN, self.name.as_bytes())) {
            // The first release left no mark.
            mark if mark.is_empty() => {
                PublicConfig::read(limiter).is_some_and(|it| !it.by_this_release)
            }
            mark => mark != self.vm_mark(),
        }
    }
}

pub struct RefusedConfig {
    store: Store,
    reported: Option<Seconds>,
}

impl RefusedConfig {
    /// `None` if Envoy should be told to refuse `text`.
    pub fn tolerate(
        host: &Rc<dyn Host>,
        text: &[u8],
        plugin: &Plugin,
        now: Seconds,
    ) -> Option<Self> {
        if !must_serve(&**host) {
            return None;
        }
        // The mistake may be in `name` itself, so the plugin's last limiter is a candidate too.
        let shared = Store::process_wide(host.clone());
        let last = String::from_utf8(shared.read_bytes(&limiter_key(&shared, &plugin.name))).ok();
        let stated = Config { name: stated_name(text), ..Config::default() };
        let own = Store::new(host.clone(), &naming::limiter(host, &stated, &plugin.name));
        let last = last.map(|name| Store::new(host.clone(), &name));
        let is_running = |store: &Store| Election::read(store).removed_for(now).is_none();
        let has_run = |store: &Store| is_running(store) || !last_good_config(store).is_empty();
        let store = last.filter(|last| has_run(last) && !has_run(&own)).unwrap_or(own);
        // Envoy Gateway's proxies load a new module only after they have accepted its listener.
        if is_running(&store) && plugin.runs_in_another_vm(&store) && !is_envoy_gateway(&**host) {
            store.telemetry.fault(Fault::ConfigRefused, "");
            return None;
        }
        Some(Self { store, reported: None })
    }

    /// The limiter's name and the text of its config, if this proxy has run one.
    pub fn last_accepted(&self) -> Option<(&str, Arc<Vec<u8>>)> {
        let text = last_good_config(&self.store);
        (!text.is_empty()).then_some((&self.store.telemetry.name, text))
    }

    pub fn tick(&mut self, now: Seconds) {
        if self.reported.is_none_or(|reported| now - reported >= REPORT_EVERY) {
            self.reported = Some(now);
            self.store.telemetry.fault(Fault::ConfigRefused, "");
            self.store.host.record(gauge(&self.store), 1);
        }
    }
}

impl Drop for RefusedConfig {
    fn drop(&mut self) {
        // The VM that Envoy configures only to test a config never ticks.
        if self.reported.is_some() {
            self.store.host.record(gauge(&self.store), 0);
        }
    }
}

/// Notes what a plugin runs, for when its next config is refused.
pub(super) fn note_accepted(store: &Store, plugin_name: &str, text: &Arc<Vec<u8>>) {
    gauge(store);
    ACCEPTED.with_borrow_mut(|accepted| {
        accepted.retain(|(name, _)| *name != store.telemetry.name);
        accepted.insert(0, (store.telemetry.name.clone(), text.clone()));
        accepted.truncate(CONFIGS_KEPT);
    });
    let shared = Store::process_wide(store.host.clone());
    shared.update_bytes(&limiter_key(&shared, plugin_name), &mut |name| {
        *name = store.telemetry.name.clone().into();
        true
    });
}

fn must_serve(host: &dyn Host) -> bool {
    match host.env(CHOICE_VARIABLE).unwrap_or_default().trim_ascii().to_ascii_lowercase().as_slice()
    {
        b"serve" => true,
        b"refuse" => false,
        _ => {
            host.property(b"xds\0node\0metadata\0ISTIO_VERSION").is_some() || is_envoy_gateway(host)
        }
    }
}

fn is_envoy_gateway(host: &dyn Host) -> bool {
    host.property(b"plugin_vm_id").is_some_and(|id| id.starts_with(b"envoyextensionpolicy/"))
}

fn stated_name(text: &[u8]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Named {
        name: String,
    }
    let Named { name } = serde_json::from_slice(text).ok()?;
    (name.len() <= LONGEST_NAME).then_some(name)
}

fn limiter_key(shared: &Store, plugin_name: &str) -> Key {
    shared.key(&LIMITER_OF_PLUGIN, plugin_name.as_bytes())
}

fn last_good_config(store: &Store) -> Arc<Vec<u8>> {
    ACCEPTED.with_borrow(|accepted| {
        let own = accepted.iter().find(|(name, _)| *name == store.telemetry.name);
        own.map(|(_, text)| text.clone()).unwrap_or_default()
    })
}

fn gauge(store: &Store) -> MetricId {
    store.telemetry.gauge("config_refused")
}
