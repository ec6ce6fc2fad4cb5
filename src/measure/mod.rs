//! What is seen of an upstream and of its clients.

pub mod cost;
pub mod endpoints;
pub mod flights;
pub mod heavy;
pub mod last_frame;
pub mod outcome;
pub mod samples;
pub mod upstream_stats;
