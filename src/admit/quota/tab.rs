//! A charge that stays open, and moves as the request's cost comes to light.

use super::{Client, Quota, Window};
use crate::units::Tokens;

#[derive(Clone)]
pub struct Tab {
    quota: Quota,
    /// What the request stands charged.
    held: Tokens,
    /// For each bucket, how much of that it can give back: none of what an earlier period took.
    returnable: Vec<Tokens>,
}

impl Tab {
    /// For a quota that has just been charged `cost`.
    pub fn open(quota: &Quota, cost: Tokens) -> Self {
        let returnable = vec![cost; quota.windows.len()];
        Self { quota: quota.clone(), held: cost, returnable }
    }

    pub fn held(&self) -> Tokens {
        self.held
    }

    pub fn windows(&self) -> &[Window] {
        &self.quota.windows
    }

    /// The most that every bucket could owe.
    pub fn most(&self) -> Tokens {
        self.windows().iter().map(Window::most).fold(Tokens::INFINITY, Tokens::min)
    }

    /// Makes the charge `cost` in all, with or without room. Returns each bucket's change.
    /// `split` is as in [`Quota::split`].
    pub fn hold(&mut self, client: &mut Client, cost: Tokens, split: Option<f64>) -> Vec<Tokens> {
        let charged_at = Vec::from_iter(self.windows().iter().map(Window::pace));
        self.quota.split = split;
        self.quota.windows.iter_mut().for_each(|window| window.markup = 1.0);
        self.quota.read(client);
        let more = cost - std::mem::replace(&mut self.held, cost);
        let is_absurd = cost >= self.most();
        let buckets = self.quota.windows.iter_mut().zip(&mut self.returnable).zip(charged_at);
        let changes = buckets.map(|((window, returnable), pace)| {
            if window.pace() != pace {
                *returnable = Tokens::ZERO;
            }
            let mut change = more.max(-*returnable);
            // It may use up a period, but leaves the next alone.
            if is_absurd && window.cap.is_some() {
                change = change.min((window.burst - window.owed).max(Tokens::ZERO));
            }
            *returnable += change;
            window.add(client, change, self.quota.in_fleet);
            change
        });
        changes.collect()
    }
}
