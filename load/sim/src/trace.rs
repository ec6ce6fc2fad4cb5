//! One run, step by step.

use crate::model::{Body, Call, Record, Scenario, Time};
use crate::report::milliseconds;
use crate::{Contender, Trial};
use std::io::{Result, Write};
use std::ops::Range;

/// Rates are for requests sent in each step. The pools and the proxies are shown at its end.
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
    describe(out, &trial.scenario)?;
    let [lost, refused, reference] =
        [record.score().lost, record.score().refused, trial.reference().lost].map(|it| it * 100.0);
    writeln!(out, "lost {lost:.1}% (the reference {reference:.1}%), refused {refused:.2}%")?;
    writeln!(out, "    time offered refused    good   p95  held  busy+queue/workers, and proxies")?;
    for (step, probe) in record.steps(span, step).iter().zip(&run.probes) {
        write!(out, "{:>8.2}", step.span.start)?;
        for rate in [step.offered, step.offered - step.admitted, step.good] {
            write!(out, "{rate:>8.1}")?;
        }
        write!(out, "{}{:>6}", milliseconds(step.p95), probe.held)?;
        for ((busy, queue), pool) in probe.pools.iter().zip(&trial.scenario.pools) {
            write!(out, "{:>12}", format!("{busy}+{queue}/{}", pool.at(step.span.end).workers))?;
        }
        writeln!(out, "  {}", probe.description)?;
    }
    Ok(())
}

fn describe(out: &mut impl Write, scenario: &Scenario) -> Result<()> {
    let Scenario { name, about, disturbed, scoring, .. } = scenario;
    writeln!(out, "{name}: {about}")?;
    writeln!(out, "disturbed {disturbed:.1?}, in time {:.2} s", scoring.in_time)?;
    for (index, pool) in scenario.pools.iter().enumerate() {
        write!(out, "pool {index}: {:?}", pool.order)?;
        for time in [0.0, disturbed.start.midpoint(disturbed.end)] {
            let phase = pool.at(time);
            let demand = scenario.demand_on(index, time) * phase.slowdown;
            write!(out, "; at {time:.0} s needs {demand:.1} of {} workers", phase.workers)?;
            write!(out, ", slowdown {:.1}", phase.slowdown)?;
        }
        writeln!(out, "; pauses {:.2?}", pool.pauses)?;
    }
    for group in &scenario.groups {
        let (clients, role, arrivals) = (group.clients, group.role, group.arrivals);
        writeln!(out, "{clients} {role:?} clients, {arrivals:?}, each at {}/s", group.rate)?;
        for call in &group.calls {
            writeln!(out, "  {}", describe_call(call))?;
        }
    }
    Ok(())
}

fn describe_call(call: &Call) -> String {
    let time = |time: Time| format!("{:.1} ms sigma {:.1}", time.mean * 1e3, time.sigma);
    let parts = [
        Some(format!("{} {}: {}", call.method(), call.path, time(call.time))),
        Some(call.pool.map_or("no pool".into(), |pool| format!("pool {pool}"))),
        Some(format!("weight {}", call.weight)),
        (call.slowdown.peak() != 1.0).then(|| format!("slowdown {}", call.slowdown)),
        call.upload.map(|upload| format!("upload {}", time(upload))),
        call.cancels.map(|it| format!("{:.0}% cancel at {}", it.share * 100.0, time(it.after))),
        match call.body {
            Body::Whole => None,
            Body::Trailing(body) => Some(format!("body lasts {}", time(body))),
            Body::Generated => Some("streams as it works".into()),
        },
        call.grpc.then(|| "gRPC".into()),
        (call.error_share > 0.0).then(|| format!("{:.0}% fail", call.error_share * 100.0)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
