//! The table of results, and the trace of one run.

use crate::{Contender, Trial};
use std::io::{Result, Write};
use std::ops::Range;
use tidegate_model::{Record, Scenario, Score, percentile};

pub const LEGEND: &str = "\
Columns, each for the scenario's worst seed unless it says otherwise:
  excess  lost less ideal, in points; rows are sorted by this
  lost    % of the max-min fair shares not served in time
  mean    lost, averaged over the seeds
  ideal   % lost by a limiter that sees the true capacity and queue
  quiet   % of quiet clients' requests failed, where their share covered them
  other   % of unscored calls, such as long polls, rejected
  good/s  requests a second answered 200 in time
  p95     of admitted requests in ms, and aim: unloaded plus 100 ms or one service time
  calm    seconds into the disturbance until p95 stays in time
  back    seconds after it until 95% of demand stays served
  swing   largest % change in the admitted rate between steps of overload
  tries   attempts within which 95% of newcomers got in";

/// One scenario's result, for the seed with the most excess loss.
pub struct Row {
    pub scenario: Scenario,
    pub seed: u64,
    pub score: Score,
    pub reference_loss: f64,
    pub mean_lost: f64,
}

impl Row {
    /// `None` if there are no seeds.
    pub fn measure(scenario: &Scenario, contender: Contender, seeds: Range<u64>) -> Option<Self> {
        let measure = |seed| {
            let trial = Trial::new(scenario.clone(), seed);
            let score = trial.score(&contender.run(&trial));
            Self {
                reference_loss: trial.reference_loss(),
                mean_lost: score.lost,
                scenario: trial.scenario,
                seed,
                score,
            }
        };
        let rows: Vec<_> = seeds.map(measure).collect();
        let mean_lost = rows.iter().map(|row| row.score.lost).sum::<f64>() / rows.len() as f64;
        let worst = rows.into_iter().max_by(|a, b| a.excess().total_cmp(&b.excess()))?;
        Some(Self { mean_lost, ..worst })
    }

    pub fn excess(&self) -> f64 {
        self.score.lost - self.reference_loss
    }
}

/// The `top` worst rows, then percentiles over all of them.
pub fn table(out: &mut impl Write, mut rows: Vec<Row>, top: usize) -> Result<()> {
    rows.sort_by(|a, b| b.excess().total_cmp(&a.excess()));
    writeln!(
        out,
        "scenario             seed excess  lost  mean ideal quiet other good/s   p95   aim  calm  back swing tries"
    )?;
    for row in rows.iter().take(top) {
        let Row { scenario, seed, score, .. } = row;
        write!(out, "{:<20} {seed:>4} ", scenario.name)?;
        for share in [
            row.excess(),
            score.lost,
            row.mean_lost,
            row.reference_loss,
            score.quiet_failed_when_covered,
            score.unscored_rejected,
        ] {
            write!(out, "{:>6.1}", share * 100.0)?;
        }
        write!(
            out,
            "{:>7.0}{}{}",
            score.goodput,
            cell(score.p95, 1e3, 0),
            cell(Some(score.p95_target), 1e3, 0)
        )?;
        for time in [score.timing.p95_recovery, score.timing.service_recovery] {
            write!(out, "{}", cell(Some(time), 1.0, 1))?;
        }
        writeln!(
            out,
            "{}{}  {}",
            cell(score.timing.swing, 100.0, 0),
            cell(score.newcomer_attempts, 1.0, 0),
            scenario.about
        )?;
    }
    writeln!(
        out,
        "\n{:<12}  mean   p50   p75   p90   p99   max  over 1%  over 3%",
        format!("% of {}", rows.len())
    )?;
    summary(out, "excess", &rows, Row::excess)?;
    summary(out, "lost", &rows, |row| row.score.lost)?;
    summary(out, "ideal", &rows, |row| row.reference_loss)?;
    summary(out, "quiet", &rows, |row| row.score.quiet_failed_when_covered)
}

fn summary(
    out: &mut impl Write,
    name: &str,
    rows: &[Row],
    value: impl Fn(&Row) -> f64,
) -> Result<()> {
    let mut values: Vec<_> = rows.iter().map(value).collect();
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    write!(out, "{name:<12}{}", cell(Some(mean), 100.0, 1))?;
    for share in [0.5, 0.75, 0.9, 0.99, 1.0] {
        write!(out, "{}", cell(percentile(&mut values, share), 100.0, 1))?;
    }
    let over = |bound| values.iter().filter(|&&value| value > bound).count();
    writeln!(out, "{:>9}{:>9}", over(0.01), over(0.03))
}

/// Rates are for requests sent in each step. The queue and the proxy's state are from its end.
pub fn trace(
    out: &mut impl Write,
    mut trial: Trial,
    contender: Contender,
    span: &Range<f64>,
    step: f64,
) -> Result<()> {
    let blank = Record::new(&trial.scenario, &trial.requests, Vec::new());
    trial.probe_times = blank.steps(span, step).iter().map(|step| step.span.end).collect();
    let run = contender.run(&trial);
    let record = trial.record(&run);
    let Scenario { name, about, disturbed, .. } = &trial.scenario;
    writeln!(
        out,
        "{name}: {about}\ndisturbed {disturbed:.1?}, lost {:.1}%",
        record.score().lost * 100.0
    )?;
    writeln!(out, "    time  offered admitted     good capacity  ceiling  queue   p95")?;
    for (step, probe) in record.steps(span, step).iter().zip(&run.probes) {
        write!(out, "{:>8.2}", step.span.start)?;
        for rate in [step.offered, step.admitted, step.good, step.capacity] {
            write!(out, "{rate:>9.1}")?;
        }
        let ceiling = cell(probe.ceiling, 1.0, 1);
        writeln!(
            out,
            "{ceiling:>9}{:>7}{}  {}",
            probe.queue,
            cell(step.p95, 1e3, 0),
            probe.description
        )?;
    }
    Ok(())
}

fn cell(value: Option<f64>, scale: f64, decimals: usize) -> String {
    match value {
        None => "     -".into(),
        Some(f64::INFINITY) => " never".into(),
        Some(value) => format!(" {:>5.decimals$}", value * scale),
    }
}
