//! The limiter as a whole, on a simulated clock.

#[cfg(not(target_arch = "wasm32"))]
mod accuracy;
mod additions;
mod configs;
mod costs;
mod fairness;
#[cfg(not(target_arch = "wasm32"))]
mod history;
mod idle;
mod layers;
mod layout;
mod limits;
mod lost_workers;
mod orders;
mod plans;
mod prepaid;
mod public_config;
mod queue;
mod quotas;
mod races;
mod records;
mod removal;
mod responses;
mod step;
mod windows;
