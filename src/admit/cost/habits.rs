//! What one client's requests usually cost under one limit. It is kept in the client's slot.

use crate::admit::quota::{Client, scope};
use crate::units::{Seconds, Tokens, seconds, tokens};

/// One response moves a mean of what text is worth this far, so that about the last ten count.
const STEP: f64 = 0.2;
/// Costs vary far more, and an error in their mean recurs in every reservation. The first this many
/// count alike, and each later one has the weight of the last of those.
const MOST_RESPONSES: f64 = 32.0;
/// After this long with no response the configured estimate applies again. So a client that has
/// less left than its usual cost is not refused for the rest of a month.
const KEPT_FOR: Seconds = seconds(600.0);
/// Text shorter than this many tokens says little about its density.
const LEAST_SAMPLE: f64 = 8.0;
/// A client can pad what a model writes, so the lower bound is tight. Hidden reasoning needs the upper.
const DENSITIES: (f64, f64) = (0.5, 32.0);

#[derive(Clone, Copy, Default)]
pub struct Habits {
    cost: Option<f64>,
    /// How many responses that is the mean of.
    responses: Option<f64>,
    /// A prompt's tokens beyond the text of the request: a template, files, earlier turns.
    unseen_prompt: Option<f64>,
    /// The tokens that a model reports, for each one that its text looks like.
    density: Option<f64>,
}

fn blend(mean: &mut Option<f64>, value: f64, step: f64) {
    // A slot keeps no zero.
    let value = value.max(f64::MIN_POSITIVE);
    *mean = Some(mean.map_or(value, |mean| mean + step * (value - mean)));
}

impl Habits {
    fn fields(&mut self, limit: u32) -> impl Iterator<Item = (u32, &mut Option<f64>)> {
        let fields =
            [&mut self.cost, &mut self.unseen_prompt, &mut self.density, &mut self.responses];
        (0..).map(move |index| scope(limit, 6 << 48 | index)).zip(fields)
    }

    /// `limit` is the limit's scope.
    pub fn read(client: &Client, limit: u32) -> Self {
        let mut habits = Self::default();
        habits.fields(limit).for_each(|(scope, field)| *field = client.value(scope));
        habits
    }

    pub fn write(mut self, client: &mut Client, limit: u32) {
        for (scope, field) in self.fields(limit) {
            field.iter().for_each(|value| client.set_value(scope, *value, KEPT_FOR));
        }
    }

    /// At least 1, or a client in debt would never be refused.
    pub fn usual_cost(&self) -> Option<Tokens> {
        self.cost.map(|cost| tokens(cost.round().max(1.0)))
    }

    pub fn learn_cost(&mut self, cost: Tokens) {
        let responses = MOST_RESPONSES.min(self.responses.unwrap_or(0.0) + 1.0);
        self.responses = Some(responses);
        blend(&mut self.cost, cost.0, responses.recip());
    }

    /// Cheap responses end first, so their mean is too low while dearer ones run. One that has
    /// outgrown it counts at once.
    pub fn learn_running(&mut self, used: Tokens) {
        if self.cost.is_some_and(|mean| used.0 > mean) {
            blend(&mut self.cost, used.0, self.responses.unwrap_or(1.0).recip());
        }
    }

    /// The tokens of a prompt whose text looks like `seen` tokens.
    pub(super) fn prompt(&self, seen: f64) -> f64 {
        seen + self.unseen_prompt.unwrap_or(0.0)
    }

    /// The same for what the model wrote.
    pub(super) fn output(&self, seen: f64) -> f64 {
        seen * self.density.unwrap_or(1.0)
    }

    pub(super) fn learn_prompt(&mut self, seen: f64, reported: f64) {
        blend(&mut self.unseen_prompt, reported - seen, STEP);
    }

    pub(super) fn learn_output(&mut self, seen: f64, reported: f64) {
        if seen >= LEAST_SAMPLE {
            blend(&mut self.density, (reported / seen).max(DENSITIES.0).min(DENSITIES.1), STEP);
        }
    }
}
