//! The traffic by which a limit on a language model's tokens is judged, and its baseline.

use serde_json::{Value, json};

/// Each caller has one stream at a time, and all have one key.
pub const CALLERS: usize = 50;
pub const TOKEN_SECONDS: f64 = 0.02;
/// How long a caller that was refused waits, on average.
pub const RETRY_SECONDS: f64 = 1.0;
pub const MINUTES: f64 = 5.0;
const TOKENS_A_MINUTE: f64 = 50_000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allowance {
    Rate,
    Window,
}

impl Allowance {
    pub fn config(self) -> Value {
        let mut limit = json!({"name": "tokens", "cost": {"from": "llm_usage", "estimate": 500}});
        match self {
            Self::Rate => limit["rate"] = json!(format!("{TOKENS_A_MINUTE}/min")),
            Self::Window => limit["windows"] = json!([format!("{TOKENS_A_MINUTE}/min")]),
        }
        json!({"limits": [limit]})
    }

    /// What it allows a run that starts on the minute. A bucket starts full.
    pub fn quota(self) -> f64 {
        TOKENS_A_MINUTE * (MINUTES + f64::from(u8::from(self == Self::Rate)))
    }
}

#[derive(Clone, Copy)]
pub struct Completion {
    pub tokens: u64,
    /// Its caller hangs up after this many.
    pub aborted_at: Option<u64>,
}

impl Completion {
    pub fn draw(random: &mut fastrand::Rng) -> Self {
        let tokens = random.u64(50..=4000);
        Self { tokens, aborted_at: (random.u8(..5) == 0).then(|| random.u64(1..tokens)) }
    }
}

/// The baseline: a limiter with no delays that admits while anything is left, and charges the
/// usage that a response reports. Times are seconds into the run.
pub struct ChargingAfterwards {
    allowance: Allowance,
    owed: f64,
    at: f64,
}

impl ChargingAfterwards {
    pub fn new(allowance: Allowance) -> Self {
        Self { allowance, owed: 0.0, at: 0.0 }
    }

    pub fn charge(&mut self, tokens: u64, now: f64) {
        let repaid = match self.allowance {
            Allowance::Rate => (now - self.at) / 60.0 * TOKENS_A_MINUTE,
            Allowance::Window if (now / 60.0).floor() > (self.at / 60.0).floor() => self.owed,
            Allowance::Window => 0.0,
        };
        (self.owed, self.at) = ((self.owed - repaid).max(0.0) + tokens as f64, now);
    }

    pub fn admits(&mut self, now: f64) -> bool {
        self.charge(0, now);
        self.owed < TOKENS_A_MINUTE
    }
}
