//! A minute of trouble through the shipped config, told a line a second.

use crate::output::{milliseconds, or_dash, percent};
use anyhow::Result;
use std::ops::Range;
use tidegate_lab::config::MAIN;
use tidegate_lab::driver::Run;
use tidegate_lab::model::{
    Attempt, Call, Curve, Group, Outcome, Pool, Role, Scenario, Time, catalog, percentile,
};
use tidegate_lab::shipped::{STATUS, Shipped};
use tidegate_lab::{Envoy, Upstream};

const NOISY: Range<f64> = 8.0..16.0;
const COSTLY: Range<f64> = 20.0..34.0;
const SLOW: Range<f64> = 40.0..54.0;
const END: f64 = 64.0;

const ACTS: [(f64, &str); 7] = [
    (0.0, "Calm: 6 heavy and 30 quiet clients ask for 390 requests a second."),
    (NOISY.start, "Noisy client: one more sends 1,000 a second, against a quota of 50."),
    (NOISY.end, "The noisy client leaves."),
    (
        COSTLY.start,
        "Costly client: within its quota, it asks for 40 reports a second at 300 ms each.",
    ),
    (COSTLY.end, "The costly client leaves."),
    (SLOW.start, "Slowdown: requests take three times as long, so capacity falls to 200."),
    (SLOW.end, "Recovery: the upstream is healthy again."),
];

#[derive(clap::Args)]
pub struct Args {
    /// Take Tidegate out, to see what it prevents
    #[arg(long)]
    without_tidegate: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let upstream = Upstream::instant()?;
    let envoy = Shipped::start(upstream.address(), !args.without_tidegate).await?;
    println!("Envoy    http://{}", envoy.address(MAIN));
    println!("status   http://{}", envoy.address(STATUS));
    println!("metrics  http://{}/stats/prometheus?filter=tidegate", envoy.admin_address());

    let scenario = story();
    let run = Run::start(&scenario, 1, &upstream, &[envoy.address(MAIN).into()]).await?;
    let drive = async {
        run.drive().await;
        Ok(())
    };
    tokio::try_join!(drive, narrate(&scenario, &run, &envoy))?;
    if !args.without_tidegate {
        envoy.ensure_tidegate_ran().await?;
    }
    let score = run.record().score();
    println!(
        "\nFrom the first trouble on, {} of the quiet clients' requests failed or took over {}, and p95 was {}.",
        percent(score.quiet_failed),
        milliseconds(scenario.scoring.in_time),
        or_dash(score.p95, milliseconds),
    );
    Ok(())
}

fn story() -> Scenario {
    let mut scenario = catalog::named("slowdown").expect("a standard scenario");
    let phase = |time| scenario.pools[0].at(time);
    scenario.pools[0] = Pool::pulse(phase(0.0), phase(scenario.disturbed.start), &SLOW);
    scenario.groups.push(Group::new(Role::Heavy, 1, Curve::pulse(0.0, 1000.0, &NOISY)));
    let calls = vec![Call::new("/reports/{id}", Time::around(0.3)).on(0).unscored()];
    let costly = Group::new(Role::Heavy, 1, Curve::pulse(0.0, 40.0, &COSTLY));
    scenario.groups.push(Group { calls, timeout: 2.0, ..costly });
    Scenario { duration: END, disturbed: SLOW, ..scenario }
}

async fn narrate(scenario: &Scenario, run: &Run, envoy: &Envoy) -> Result<()> {
    for start in (0..END as u32).map(f64::from) {
        if let Some((_, act)) = ACTS.iter().find(|(at, _)| *at == start) {
            println!("\n{act}");
            print_row(
                [
                    "time",
                    "offered",
                    "capacity",
                    "ceiling",
                    "served",
                    "rejected",
                    "timed out",
                    "reports",
                    "p95",
                    "quiet ok",
                ]
                .map(String::from),
            );
        }
        let second = start..start + 1.0;
        run.until(second.end).await;
        let mut attempts = run.attempts();
        attempts.retain(|attempt| second.contains(&attempt.ended));
        let count = |outcome| {
            attempts.iter().filter(|attempt| attempt.outcome == outcome).count().to_string()
        };
        let latency = |attempt: &Attempt| attempt.ended - attempt.sent;
        let is_report = |attempt: &Attempt| !scenario.call(&run.requests()[attempt.request]).scored;
        let reports =
            attempts.iter().filter(|it| is_report(it) && it.outcome == Outcome::Answered(200));
        let mut latencies: Vec<_> = attempts
            .iter()
            .filter(|attempt| attempt.outcome != Outcome::Rejected && !is_report(attempt))
            .map(latency)
            .collect();
        let quiet = attempts.iter().filter(|attempt| {
            scenario.groups[run.requests()[attempt.request].group].role == Role::Quiet
        });
        let quiet_ok = quiet.clone().filter(|attempt| {
            attempt.outcome == Outcome::Answered(200)
                && latency(attempt) <= scenario.scoring.in_time
        });
        print_row([
            format!("{} s", second.end),
            run.requests()
                .iter()
                .filter(|request| second.contains(&request.at))
                .count()
                .to_string(),
            format!("{:.0}", scenario.capacity(&second)),
            or_dash(envoy.ceiling().await?, |rate| rate.to_string()),
            count(Outcome::Answered(200)),
            count(Outcome::Rejected),
            count(Outcome::TimedOut),
            reports.count().to_string(),
            or_dash(percentile(&mut latencies, 0.95), milliseconds),
            percent(quiet_ok.count() as f64 / quiet.count().max(1) as f64),
        ]);
    }
    Ok(())
}

fn print_row(cells: [String; 10]) {
    println!("{}", cells.map(|cell| format!("{cell:>10}")).concat());
}
