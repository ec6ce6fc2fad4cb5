//! The status view: who is throttled, and why the ceiling moved.

mod view;

pub use view::*;
