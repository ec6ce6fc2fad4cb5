//! Plays scenarios through real Envoys and scores them.

mod chart;
mod html;
mod result;
mod setup;

use crate::output::{percent, table};
use crate::shop::Shop;
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use result::{STEP, Scored};
use setup::Setup;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::path::PathBuf;
use tidegate_lab::config::{MAIN, Plugin};
use tidegate_lab::driver::{Backend, Run};
use tidegate_lab::model::{Scenario, catalog};
use tidegate_lab::{Envoy, Upstream};

#[derive(clap::Args)]
pub struct Selection {
    /// Scenario names, world-N, or groups: postgres, mixed, healthy, standard, further, variants, all
    #[arg(long, value_delimiter = ',', value_parser = catalog::select, default_value = "postgres,mixed,healthy,standard")]
    scenario: Vec<Vec<Scenario>>,
    /// [default: those that suit each scenario]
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
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// Play each run with this many seeds, and keep the worst
    #[arg(long, default_value = "1")]
    seeds: std::num::NonZeroU32,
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
    fn scenarios(&self) -> Vec<Scenario> {
        self.scenario.concat()
    }

    fn setups<'a>(&'a self, default: &'a [Setup]) -> &'a [Setup] {
        if self.setup.is_empty() { default } else { &self.setup }
    }

    fn selected(&self) -> Result<Vec<Scored>> {
        self.saved(&self.scenarios(), self.setups(Setup::value_variants()))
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
    let Args { selection, jobs, seed, seeds } = args;
    let scenarios = selection.scenarios();
    let mut plan = Vec::new();
    for seed in (u64::from(seed)..).take(seeds.get() as usize) {
        for scenario in &scenarios {
            let setups = selection.setups(Setup::usual(scenario));
            plan.extend(setups.iter().map(|&setup| (scenario, setup, seed)));
        }
    }
    let seconds: f64 = plan.iter().map(|(scenario, ..)| scenario.duration + 4.0).sum();
    let total = plan.len();
    eprintln!(
        "{total} runs, {jobs} at a time: about {:.0} min",
        (seconds / jobs.get().min(total) as f64 / 60.0).ceil()
    );
    let play = async |(scenario, setup, seed): (&Scenario, Setup, u64)| {
        play(setup.adapt(scenario.clone()), setup, seed)
            .await
            .with_context(|| format!("{} with {}", scenario.name, setup.name()))
    };
    let mut failures = Vec::new();
    let mut worst = BTreeMap::new();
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
        let (name, setup) = (scored.scenario.clone(), scored.setup);
        let [lost, refused] = [scored.lost, scored.refused].map(percent);
        eprintln!(
            "[{}/{total}] {name} with {}, seed {}: lost {lost}, refused {refused}",
            index + 1,
            setup.name(),
            scored.seed
        );
        let run = (name, setup);
        if worst.get(&run).is_none_or(|worst| scored.is_worse_than(worst)) {
            scored.save(&selection.results)?;
            worst.insert(run, scored);
        }
    }
    ensure!(
        failures.is_empty(),
        "these runs failed: {}. The rest are saved, and `lab report` shows them",
        failures.join(", ")
    );
    report(&selection)
}

async fn play(scenario: Scenario, setup: Setup, seed: u64) -> Result<Scored> {
    if catalog::postgres().iter().all(|real| real.name != scenario.name) {
        return play_against(Upstream::instant()?, &scenario, setup, seed).await;
    }
    let shop = Shop::start(&scenario).await?;
    let scenario = shop.calibrate(scenario).await?;
    play_against(shop, &scenario, setup, seed).await
}

async fn play_against(
    upstream: impl Backend + Send + 'static,
    scenario: &Scenario,
    setup: Setup,
    seed: u64,
) -> Result<Scored> {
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
    let runs = selection.selected()?;
    println!("{}", table(Scored::COLUMNS, 2, runs.iter().map(Scored::row)));
    for doubt in runs.iter().filter_map(Scored::doubt) {
        println!("warning: {doubt}");
    }
    let mut scenarios = catalog::all();
    scenarios
        .extend(selection.scenarios().into_iter().filter(|it| catalog::named(&it.name).is_none()));
    let path = selection.results.join("report.html");
    std::fs::write(
        &path,
        html::page(&scenarios, &selection.saved(&scenarios, Setup::value_variants())?)?,
    )?;
    println!("\nTimelines, and what the columns mean: {}", path.display());
    Ok(())
}

pub fn chart(args: &ChartArgs) -> Result<()> {
    ensure!(args.selection.scenarios().len() == 1, "name one scenario with --scenario");
    let runs = args.selection.selected()?;
    let runs: Vec<_> = runs.iter().collect();
    Ok(std::fs::write(&args.output, chart::svg(&runs, runs.len())?)?)
}
