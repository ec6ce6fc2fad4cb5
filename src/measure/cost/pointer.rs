//! The number that a JSON pointer names.

use super::json::{ELSEWHERE, Place, Step, Watcher};

/// A place is the number of names that have matched.
pub struct Pointer {
    names: Vec<String>,
    /// The last one found.
    pub value: Option<f64>,
}

impl Pointer {
    pub fn new(names: Vec<String>) -> Self {
        Self { names, value: None }
    }
}

impl Watcher for Pointer {
    fn step(&mut self, from: Place, step: Step) -> Place {
        let matches = self.names.get(usize::from(from)).is_some_and(|wanted| match step {
            Step::Name(name) => wanted.as_bytes() == name,
            Step::Index(index) => wanted == itoa::Buffer::new().format(index),
        });
        if matches { from + 1 } else { ELSEWHERE }
    }

    fn holds_number(&self, place: Place) -> bool {
        usize::from(place) == self.names.len()
    }

    fn number(&mut self, _: Place, value: f64) {
        self.value = Some(value);
    }
}
