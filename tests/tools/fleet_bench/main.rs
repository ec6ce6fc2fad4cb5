//! The measurements in docs/fleet.md.

mod cpu;
mod scenarios;
mod simulate;
mod targets;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use tidegate_tests::fleet::Kind;

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// Accuracy, outages, bursts, the cap, and replicas that join and die
    Targets,
    /// The slowdown and spike scenarios through three replicas
    Scenarios,
    /// Envoy's CPU time per request, in a fleet and alone. It needs an idle machine
    Cpu,
    /// 100 simulated replicas and a million clients
    Simulate,
}

#[derive(Parser)]
struct Args {
    #[arg(default_values = ["targets", "scenarios", "cpu", "simulate"])]
    cases: Vec<Case>,
    #[arg(long, value_delimiter = ',', default_values = ["redis", "valkey"])]
    store: Vec<Kind>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    rlimit::increase_nofile_limit(65_536)?;
    for case in &args.cases {
        for kind in args.store.iter().copied() {
            println!("\nWith {kind:?}:");
            match case {
                Case::Targets => targets::run(kind).await?,
                Case::Scenarios => scenarios::run(kind).await?,
                Case::Cpu => cpu::run(kind).await?,
                Case::Simulate => simulate::run(kind).await?,
            }
        }
    }
    Ok(())
}
