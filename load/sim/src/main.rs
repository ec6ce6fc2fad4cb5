//! The `sim` command.

use clap::{CommandFactory, Parser, error::ErrorKind};
use std::io::{self, Write};
use tidegate_sim::model::{Scenario, catalog};
use tidegate_sim::report::{self, Row};
use tidegate_sim::{Contender, Trial, trace};

/// Runs overload scenarios on a simulated clock, and prints the worst first.
#[derive(Parser)]
#[command(name = "sim", after_help = report::LEGEND)]
struct Options {
    /// Scenario names, world-N, or a group: standard, further, healthy, mixed, variants, postgres [default: every named scenario]
    #[arg(value_parser = catalog::select)]
    scenarios: Vec<Vec<Scenario>>,
    /// Run this many random worlds
    #[arg(long, default_value_t = 0)]
    worlds: u32,
    /// The number of the first world
    #[arg(long, default_value_t = 0)]
    first_world: u32,
    #[arg(long, value_enum, default_value_t = Contender::Auto)]
    proxy: Contender,
    /// Give the limiter no quota, ceiling or targets
    #[arg(long)]
    no_numbers: bool,
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Run each scenario with this many seeds
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
    /// Print at most this many rows
    #[arg(long, default_value_t = 100)]
    top: usize,
    /// Print each run step by step, for the first seed
    #[arg(long, requires = "scenarios")]
    trace: bool,
    /// Seconds in each step of the trace [default: a 36th of the run]
    #[arg(long, requires = "trace", value_parser = seconds)]
    step: Option<f64>,
    /// Start the trace at this second
    #[arg(long, requires = "trace", value_parser = seconds)]
    from: Option<f64>,
    /// End the trace at this second
    #[arg(long, requires = "trace", value_parser = seconds)]
    to: Option<f64>,
}

const MOST_TRACE_STEPS: f64 = 100_000.0;

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|time: &f64| time.is_finite() && time.is_sign_positive())
        .ok_or("expected seconds, zero or more")
}

fn run(options: &Options, out: &mut impl Write) -> io::Result<()> {
    let mut scenarios = options.scenarios.concat();
    scenarios.extend(
        (u64::from(options.first_world)..).take(options.worlds as usize).map(catalog::world),
    );
    if scenarios.is_empty() {
        scenarios = catalog::all();
    }
    if options.no_numbers {
        scenarios = scenarios.into_iter().map(Scenario::without_numbers).collect();
    }
    let seed = u64::from(options.seed);
    if !options.trace {
        let rows =
            Row::measure(&scenarios, options.proxy, &(seed..seed + u64::from(options.seeds)));
        return report::table(out, rows, options.top);
    }
    for scenario in scenarios {
        let span =
            options.from.unwrap_or(0.0)..options.to.unwrap_or(f64::MAX).min(scenario.duration);
        let step = options.step.unwrap_or(scenario.duration / 36.0);
        if span.is_empty() || (span.end - span.start) / step > MOST_TRACE_STEPS {
            let message = format!(
                "--from, --to and --step must give 1 to {MOST_TRACE_STEPS} steps within the run's {:.1} s",
                scenario.duration
            );
            Options::command().error(ErrorKind::ValueValidation, message).exit();
        }
        trace(out, Trial::new(scenario, seed), options.proxy, &span, step)?;
    }
    Ok(())
}

fn main() -> io::Result<()> {
    run(&Options::parse(), &mut io::stdout().lock())
}
