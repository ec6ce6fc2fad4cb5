//! The limiter as a whole, on a simulated clock.

mod configs;
mod fairness;
mod layout;
mod leases;
mod lost_workers;
mod plans;
mod queue;
mod quotas;
mod races;
mod records;
mod responses;
mod step;
