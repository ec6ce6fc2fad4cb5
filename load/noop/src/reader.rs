//! What it costs a module to read each chunk of a response, and do nothing with it.

use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;

struct Reader;

impl Context for Reader {}

impl HttpContext for Reader {
    fn on_http_response_body(&mut self, size: usize, _: bool) -> Action {
        std::hint::black_box(self.get_http_response_body(0, size));
        Action::Continue
    }
}

proxy_wasm::main! {{
    proxy_wasm::set_http_context(|_, _| Box::new(Reader));
}}
