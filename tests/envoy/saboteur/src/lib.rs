//! Tidegate's own adapter with a saboteur in the same VM, so that the shipped module needs no hook.
//!
//! A plugin whose `root_id` is `saboteur` obeys these requests; any other is plain Tidegate.
//!
//! | Path | Effect |
//! |---|---|
//! | `/trap` | Traps this worker's VM. |
//! | `/trap-service` | Traps the main thread's VM, if a saboteur ticks there. |
//! | `/write/LIMITER/KIND/ID` | Sets the record to the bytes that `x-value` lists in JSON. |
//! | `/size/LIMITER/KIND/ID` | Answers with the record's size. |
//!
//! The kind `clients` stands for every set of the client table.
#![cfg(target_arch = "wasm32")]

#[path = "../../../../plugin/src/abi.rs"]
mod abi;
#[path = "../../../../plugin/src/envoy.rs"]
mod envoy;
#[path = "../../../../plugin/src/header_map.rs"]
mod header_map;
#[path = "../../../../plugin/src/root.rs"]
mod root;
#[path = "../../../../plugin/src/stream.rs"]
mod stream;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType, LogLevel};

const TRAP_SERVICE: &[u8] = b"saboteur";

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|id| match abi::property(b"plugin_root_id").as_deref() {
        Some(b"saboteur") => Box::new(Saboteur),
        _ => Box::new(root::Root::new(id)),
    });
}}

struct Saboteur;

impl Context for Saboteur {}

impl RootContext for Saboteur {
    fn on_configure(&mut self, _: usize) -> bool {
        if self.get_plugin_configuration().as_deref() == Some(b"service") {
            abi::set_tick_period(0.05);
        }
        true
    }

    fn on_tick(&mut self) {
        assert!(abi::shared_data(TRAP_SERVICE).is_none(), "told to trap");
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, _: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Saboteur))
    }
}

impl HttpContext for Saboteur {
    fn on_http_request_headers(&mut self, _: usize, _: bool) -> Action {
        let path = self.get_http_request_header(":path").unwrap_or_default();
        let count = match path.split('/').collect::<Vec<_>>()[1..] {
            ["trap"] => panic!("told to trap"),
            ["trap-service"] => abi::set_shared_data(TRAP_SERVICE, b"1", 0).into(),
            ["write", limiter, kind, id] => {
                let text = self.get_http_request_header("x-value").unwrap_or_default();
                let value: Vec<u8> = serde_json::from_str(&text).expect("a list of bytes");
                records(limiter, kind, id)
                    .filter(|(key, _)| abi::set_shared_data(key, &value, 0))
                    .count()
            }
            ["size", limiter, kind, id] => records(limiter, kind, id).map(|(_, size)| size).sum(),
            _ => return Action::Continue,
        };
        self.send_http_response(200, Vec::new(), Some(count.to_string().as_bytes()));
        Action::Pause
    }
}

/// The keys and sizes of the records that exist.
fn records(limiter: &str, kind: &str, id: &str) -> impl Iterator<Item = (Vec<u8>, usize)> {
    let ids: Vec<Vec<u8>> = match kind {
        "clients" => (0..=u16::MAX).map(|set| set.to_le_bytes().into()).collect(),
        _ => vec![id.into()],
    };
    let prefix = format!("tidegate\0{limiter}\0{kind}\0");
    ids.into_iter().filter_map(move |id| {
        let key = [prefix.as_bytes(), &id].concat();
        abi::shared_data(&key).map(|(value, _)| (key, value.len()))
    })
}
