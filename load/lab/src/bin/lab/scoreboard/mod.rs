//! Plays scenarios through real Envoys and scores them.

mod chart;
mod html;
mod result;
mod setup;

use crate::output::{percent, pick, table};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use result::{STEP, Scored};
use setup::Setup;
use sha2::{Digest, Sha256};
use std::path::PathBuf;
use tidegate_lab::config::{MAIN, Plugin};
use tidegate_lab::driver::Run;
use tidegate_lab::model::{Scenario, catalog};
use tidegate_lab::{Envoy, Upstream};

#[derive(clap::Args)]
pub struct Selection {
    /// Scenario names, or `all` [default: the nine standard ones]
    #[arg(long, value_delimiter = ',')]
    scenario: Vec<String>,
    /// [default: all]
    #[arg(long, value_delimiter = ',')]
    setup: Vec<Setup>,
    /// Holds one JSON file for each run, and report.html
    #[arg(long, default_value = "dist/scoreboard")]
    results: PathBuf,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Runs at once. Each needs up to a quarter of a core
    #[arg(long, default_value = "2")]
    jobs: std::num::NonZeroUsize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

#[derive(clap::Args)]
pub struct ChartArgs {
    #[command(flatten)]
    selection: Selection,
    /// The SVG file to write
    #[arg(long)]
    output: PathBuf,
}

impl Selection {
    fn scenarios(&self) -> Result<Vec<Scenario>> {
        match self.scenario.as_slice() {
            [] => Ok(catalog::standard()),
            [only] if only == "all" => Ok(catalog::all()),
            names => pick(&catalog::all(), names, |scenario| &scenario.name),
        }
    }

    fn setups(&self) -> &[Setup] {
        if self.setup.is_empty() { Setup::value_variants() } else { &self.setup }
    }

    fn saved(&self, scenarios: &[Scenario], setups: &[Setup]) -> Result<Vec<Scored>> {
        let runs = pairs(scenarios, setups).filter_map(|(scenario, setup)| {
            Scored::load(&self.results, &scenario.name, setup).transpose()
        });
        let runs = runs.collect::<Result<Vec<_>>>()?;
        ensure!(
            !runs.is_empty(),
            "{} holds no such run: make scoreboard first",
            self.results.display()
        );
        Ok(runs)
    }
}

fn pairs<'a>(
    scenarios: &'a [Scenario],
    setups: &'a [Setup],
) -> impl Iterator<Item = (&'a Scenario, Setup)> {
    scenarios.iter().flat_map(move |scenario| setups.iter().map(move |&setup| (scenario, setup)))
}

pub async fn run(args: Args) -> Result<()> {
    let Args { selection, jobs, seed } = args;
    let scenarios = selection.scenarios()?;
    let plan: Vec<_> = pairs(&scenarios, selection.setups()).collect();
    let seconds: f64 = plan.iter().map(|(scenario, _)| scenario.duration + 2.0).sum();
    let total = plan.len();
    eprintln!(
        "{total} runs, {jobs} at a time: about {:.0} min",
        (seconds / jobs.get().min(total) as f64 / 60.0).ceil()
    );
    let play = async |(scenario, setup): (&Scenario, Setup)| {
        play(&setup.adapt(scenario.clone()), setup, seed)
            .await
            .with_context(|| format!("{} with {}", scenario.name, setup.name()))
    };
    let mut failures = Vec::new();
    let mut finished = stream::iter(plan).map(play).buffer_unordered(jobs.get()).enumerate();
    while let Some((index, scored)) = finished.next().await {
        // One bad run should not throw away the half hour still to come.
        let scored = match scored {
            Ok(scored) => scored,
            Err(error) => {
                eprintln!("[{}/{total}] {error:#}", index + 1);
                failures.push(error.to_string());
                continue;
            }
        };
        scored.save(&selection.results)?;
        eprintln!(
            "[{}/{total}] {} with {}: lost {}",
            index + 1,
            scored.scenario,
            scored.setup.name(),
            percent(scored.lost)
        );
    }
    ensure!(
        failures.is_empty(),
        "these runs failed: {}. The rest are saved, and `lab report` shows them",
        failures.join(", ")
    );
    report(&selection)
}

async fn play(scenario: &Scenario, setup: Setup, seed: u64) -> Result<Scored> {
    let upstream = Upstream::instant()?;
    let start = |_| setup.bootstrap(scenario, upstream.address()).start();
    let envoys = try_join_all((0..scenario.proxies).map(start)).await?;
    let build = build(&envoys[0], setup).await?;
    let targets: Vec<_> = envoys.iter().map(|envoy| envoy.address(MAIN).into()).collect();
    let run = Run::start(scenario, seed, &upstream, &targets).await?;
    let ((), ceilings) = tokio::join!(run.drive(), watch_ceiling(scenario, &run, &envoys));
    if setup.is_tidegate() {
        try_join_all(envoys.iter().map(Envoy::ensure_tidegate_ran)).await?;
    }
    // Stopping Envoy and scoring both block, and other jobs share this thread.
    let (scenario, ceilings) = (scenario.clone(), ceilings?);
    let finish = move || {
        drop((envoys, upstream));
        Scored::new(&scenario, setup, build, seed, &run, ceilings)
    };
    Ok(tokio::task::spawn_blocking(finish).await?)
}

async fn watch_ceiling(
    scenario: &Scenario,
    run: &Run,
    envoys: &[Envoy],
) -> Result<Vec<Option<f64>>> {
    let mut ceilings = Vec::new();
    for step in 0..(scenario.duration / STEP).ceil() as u32 {
        run.until((f64::from(step) + 0.5) * STEP).await;
        let each = try_join_all(envoys.iter().map(Envoy::ceiling)).await?;
        ceilings.push(each.into_iter().map(|rate| Some(rate? as f64)).sum());
    }
    Ok(ceilings)
}

async fn build(envoy: &Envoy, setup: Setup) -> Result<String> {
    let mut build = format!("Envoy {}", envoy.version().await?);
    if setup.is_tidegate() {
        let digest = format!("{:x}", Sha256::digest(std::fs::read(Plugin::module_path())?));
        build += &format!(", module sha256:{digest:.12}");
    }
    Ok(build)
}

/// Prints the selected runs, and writes every saved one to the HTML report.
pub fn report(selection: &Selection) -> Result<()> {
    let runs = selection.saved(&selection.scenarios()?, selection.setups())?;
    println!("{}", table(Scored::COLUMNS, 2, runs.iter().map(Scored::row)));
    for doubt in runs.iter().filter_map(Scored::doubt) {
        println!("warning: {doubt}");
    }
    let scenarios = catalog::all();
    let path = selection.results.join("report.html");
    std::fs::write(
        &path,
        html::page(&scenarios, &selection.saved(&scenarios, Setup::value_variants())?)?,
    )?;
    println!("\nTimelines, and what the columns mean: {}", path.display());
    Ok(())
}

pub fn chart(args: &ChartArgs) -> Result<()> {
    let scenarios = args.selection.scenarios()?;
    ensure!(scenarios.len() == 1, "name one scenario with --scenario");
    let runs = args.selection.saved(&scenarios, args.selection.setups())?;
    let runs: Vec<_> = runs.iter().collect();
    Ok(std::fs::write(&args.output, chart::svg(&runs, runs.len())?)?)
}
