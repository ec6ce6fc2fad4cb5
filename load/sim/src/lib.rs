//! A discrete-event simulation of a scenario, through any [`Proxy`].

mod contender;
mod engine;
mod fixed;
pub mod model;
mod proxy;
mod reference;
pub mod report;
mod tidegate;
mod trace;
mod trial;

pub use contender::Contender;
pub use engine::{Probe, Run};
pub use fixed::Fixed;
pub use proxy::{Arrival, Decision, Proxy, Stream};
pub use trace::trace;
pub use trial::Trial;
