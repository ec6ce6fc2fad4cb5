//! The reference: a limiter that sees the upstream's true state and is told the fair share.
//!
//! The oracle serves fractions of requests and never queues, so no limiter matches it when
//! requests are few or clumped. This one still decides one request at a time, not knowing the
//! next, so its loss shows about how much of a loss is noise. It is a yardstick, not a bound.
//!
//! It admits a request while `fill + lead < 1`. `fill` is the used part of the queue that can
//! be answered in time, and `lead` is how far the client has run ahead of the fair share.

use crate::engine::{Gate, simulate};
use crate::{Run, Trial};
use tidegate_model::{Record, Request, Scenario, Upstream};

/// Room is left for all but 1% of service times.
const Z_99: f64 = 2.33;

/// A loss below this is not worth more runs.
const GOOD_ENOUGH: f64 = 0.003;

#[derive(Clone, Copy)]
struct Tuning {
    /// The part of the usable queue that it will fill.
    depth: f64,
    /// How far a client may run ahead, in standard deviations of a Poisson client at the fair rate.
    slack: f64,
}

/// Its best run and that run's loss. Clumps want slack and thrashing wants a short queue, so
/// each setting is moved for as long as that helps.
pub(crate) fn best_run(trial: &Trial) -> (Run, f64) {
    let levels = levels(trial);
    let scenario = &trial.scenario;
    let clients = scenario.groups.iter().map(|group| group.clients).sum();
    let attempt = |tuning| {
        let run = simulate(
            trial,
            Ideal { scenario, tuning, levels: &levels, ahead: vec![(0.0, 0.0); clients] },
        );
        let lost = trial.score(&run).lost;
        (run, lost)
    };
    let mut tuning = Tuning { depth: 0.8, slack: 2.0 };
    let mut best = attempt(tuning);
    for (depth, slack) in [(0.5, 1.0), (1.0, 2.5), (1.0, 0.4)] {
        while best.1 > GOOD_ENOUGH {
            let moved = Tuning { depth: tuning.depth * depth, slack: tuning.slack * slack };
            let next = attempt(moved);
            if next.1 > 0.97 * best.1 {
                break;
            }
            (tuning, best) = (moved, next);
        }
    }
    best
}

/// The fair rate in each window of the run, where some client asks for more.
fn levels(trial: &Trial) -> Vec<Option<f64>> {
    let record = Record::new(&trial.scenario, &trial.requests, Vec::new());
    let windows = record.timeline(trial.scenario.scoring.window);
    windows.iter().map(|window| record.fair_level(&window.span)).collect()
}

struct Ideal<'a> {
    scenario: &'a Scenario,
    tuning: Tuning,
    levels: &'a [Option<f64>],
    /// By true client: requests admitted beyond the fair rate, and when that was worked out.
    ahead: Vec<(f64, f64)>,
}

impl Ideal<'_> {
    fn fill(&self, now: f64, upstream: &Upstream) -> f64 {
        let phase = self.scenario.service.at(now);
        let spare =
            self.scenario.scoring.in_time - phase.delay - phase.service_time * phase.spread(Z_99);
        // The queue that can be answered in time, or that halves throughput if that is shorter.
        let per_worker = (spare.max(0.0) / phase.service_time).min(1.0 / phase.thrash);
        let usable = self.tuning.depth * per_worker * phase.workers as f64;
        let room = phase.queue_bound.map_or(usable, |bound| usable.min(bound as f64));
        let queue = if upstream.busy() < phase.workers {
            0.0
        } else {
            (upstream.queue() as f64 + 0.5) / room
        };
        let tokens = |burst: f64| upstream.tokens_owed().floor() / (burst - 1.0).max(0.0);
        phase.rate_limit.map_or(queue, |limit| queue.max(tokens(limit.burst)))
    }
}

impl Gate for Ideal<'_> {
    type Ticket = ();

    fn admit(&mut self, now: f64, request: &Request, upstream: &Upstream) -> Option<()> {
        if request.call.kind.cost() == 0.0 {
            return Some(());
        }
        let fill = self.fill(now, upstream);
        let window = self.scenario.scoring.window;
        let Some(level) = self.levels.get((now / window) as usize).copied().flatten() else {
            return (fill < 1.0).then_some(());
        };
        let slack = 1.0 + self.tuning.slack * (level * window).sqrt();
        let (ahead, since) = self.ahead[request.client];
        let ahead = (ahead - (now - since) * level).clamp(0.0, slack);
        (fill == 0.0 || fill + ahead / slack < 1.0)
            .then(|| self.ahead[request.client] = (ahead + 1.0, now))
    }
}
