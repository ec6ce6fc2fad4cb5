//! Any text is refused, or makes a filter that runs.
#![no_main]

use tidegate::config::{Config, Role};
use tidegate::request::digest::SECRET_VARIABLE;
use tidegate::testing::Proxy;

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    match Config::parse(text) {
        Ok(config) if config.role == Role::Filter => {
            let mut proxy = Proxy::default();
            let secret = (SECRET_VARIABLE.into(), b"a secret for fuzzing".into());
            proxy.host.env.borrow_mut().extend([secret]);
            proxy.configure_from_text(1, text);
            tidegate_fuzz::exercise(&proxy);
        }
        Ok(_) => {}
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
