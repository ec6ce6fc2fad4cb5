//! A discrete-event simulation of a scenario, through any [`Proxy`].

mod contender;
mod engine;
mod fixed;
mod fleet;
mod ideal;
mod proxy;
pub mod report;
mod tidegate;
mod trial;
mod world;

pub use contender::Contender;
pub use engine::{Probe, Run};
pub use fixed::Fixed;
pub use proxy::{End, Proxy};
pub use trial::Trial;
pub use world::world;
