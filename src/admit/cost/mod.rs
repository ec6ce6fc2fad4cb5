//! Costs that only the response tells: what is reserved, what is learned, and what is charged.

mod evidence;
mod habits;

pub use evidence::{Basis, Ending, Evidence};
pub use habits::Habits;
