//! What Tidegate is meant to achieve in a scenario.

use crate::model::Score;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// Throttling cannot help: at most 1 request in 2,000 refused, and 1% lost.
    Healthy,
    /// At most 1% lost and 1% of quiet clients' covered requests failed, with p95 within its aim.
    Standard,
    /// At most this share lost.
    Lost(f64),
    /// At most 3 points more lost than the reference, and 2 more of quiet clients' requests failed.
    Mixed,
    /// At most 5 points more lost than the reference.
    NearReference,
}

impl Target {
    /// The largest of the figures as a multiple of what is allowed, so 1 or less meets the target.
    pub fn ratio(self, score: &Score, reference: &Score) -> f64 {
        let excess = score.lost - reference.lost;
        match self {
            Self::Healthy => (score.refused * 2000.0).max(score.lost / 0.01),
            Self::Standard => (score.lost.max(score.quiet_failed_when_covered) / 0.01)
                .max(score.p95.unwrap_or(0.0) / score.p95_target),
            Self::Lost(most) => score.lost / most,
            Self::Mixed => {
                (excess / 0.03).max((score.quiet_failed - reference.quiet_failed) / 0.02)
            }
            Self::NearReference => excess / 0.05,
        }
    }
}
