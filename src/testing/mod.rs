//! A host in memory and a simulated proxy, for tests and simulations. The module is built without them.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

mod host;
#[cfg(test)]
mod property;
mod proxy;

pub use host::MemoryHost;
#[cfg(test)]
pub use property::for_all;
pub use proxy::*;

#[cfg(all(test, not(target_arch = "wasm32")))]
pub use core::prelude::v1::test;
#[cfg(all(test, target_arch = "wasm32"))]
pub use wasm_bindgen_test::wasm_bindgen_test as test;
