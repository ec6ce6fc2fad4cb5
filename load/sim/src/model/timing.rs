//! How quickly and how smoothly the limiter followed the disturbance.

use crate::model::{Record, Step};

/// Measured in steps of a quarter of the scoring window: a second in the named scenarios.
/// A time is infinite if the condition still failed in the last step.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// From the start of the disturbance until p95 stays within the in-time bound, to a quarter step.
    pub p95_recovery: f64,
    /// From the end of the disturbance until 95% of demand is served in every step.
    pub service_recovery: f64,
    /// The largest change in the admitted rate from one step to the next, as a share of the
    /// higher, over steps of the disturbance that are overloaded. The first two are left out.
    pub swing: Option<f64>,
}

impl Record<'_> {
    pub(super) fn timing(&self) -> Timing {
        let scenario = self.scenario;
        let step = scenario.scoring.window / 4.0;
        let disturbed = &scenario.disturbed;
        let prompt = |step: &Step| step.p95.is_none_or(|p95| p95 <= scenario.scoring.in_time);
        let served = |step: &Step| step.served >= 0.95 * step.demand;
        let overloaded = |step: &Step| step.capacity > 0.0 && step.demand > step.capacity;
        let swing = self
            .steps(disturbed, step)
            .windows(2)
            .skip(2)
            .filter(|pair| pair.iter().all(overloaded))
            .map(|pair| (pair[0].admitted, pair[1].admitted))
            .map(|(a, b)| (a - b).abs() / a.max(b).max(f64::MIN_POSITIVE))
            .reduce(f64::max);
        Timing {
            p95_recovery: settles(&self.steps(disturbed, step / 4.0), prompt),
            service_recovery: settles(
                &self.steps(&(disturbed.end..scenario.duration), step),
                served,
            ),
            swing,
        }
    }
}

/// How long until `holds` is true of every remaining step.
fn settles(steps: &[Step], holds: impl Fn(&Step) -> bool) -> f64 {
    match steps.iter().rposition(|step| !holds(step)) {
        None => 0.0,
        Some(last) if last + 1 == steps.len() => f64::INFINITY,
        Some(last) => steps[last].span.end - steps[0].span.start,
    }
}
