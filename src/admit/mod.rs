//! Whether a request goes upstream: its terms, its client's quota, the upstream's gate, and the reply if it does not.

pub mod cost;
pub mod decision;
pub mod gate;
pub mod orders;
pub mod quota;
pub mod reply;
pub mod terms;
