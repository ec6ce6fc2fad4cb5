//! Envoy's CPU time per request, with and without Tidegate.
//!
//! Every case has its own Envoy, and they take short turns under load. A ratio is the median of
//! the rounds' ratios, so that a machine whose speed drifts moves both sides together.

mod cases;
mod large;
mod ratelimit;
mod traffic;

use crate::output::{or_dash, pick, table};
use anyhow::{Context, Result, ensure};
use cases::{Case, Filter, Fixtures, IDLE_CLUSTERS};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tidegate_lab::config::{MAIN, Plugin};
use tidegate_lab::llm::Llm;
use tidegate_lab::model::{CLIENT_HEADER, percentile};
use tidegate_lab::{Client, Envoy, Upstream, get};
use traffic::{Load, Tally};

const IDLE: &str = "idle";
const MANY_LIMITERS: &str = "many-limiters";
const MANY_OVERRIDES: &str = "many-overrides";
/// Enough for V8 to have optimised the module.
const WARM_UP_REQUESTS: usize = 10_000;
/// The limiter may answer a hiccup of the machine with a few rejections; more would skew the cost.
const TOLERATED_UNEXPECTED: f64 = 0.005;
const IDLE_TARGET: f64 = 0.01;
const SIZE_TARGET_KB: f64 = 950.0;

#[derive(clap::Args)]
pub struct Args {
    /// Case names, `idle`, `many-limiters` or `many-overrides`. What they are compared with runs too [default: all]
    #[arg(long, value_delimiter = ',')]
    case: Vec<String>,
    #[arg(long, default_value = "15")]
    rounds: NonZeroUsize,
    /// The length of each case's turn
    #[arg(long, default_value_t = 500)]
    round_ms: u64,
    /// How long to watch the idle proxies. Envoy flushes stats every 5
    #[arg(long, default_value = "20")]
    idle_seconds: NonZeroUsize,
    #[arg(long, default_value = "dist/noop.wasm")]
    noop: PathBuf,
    #[arg(long, default_value = "dist/reader.wasm")]
    reader: PathBuf,
}

pub async fn run(args: Args) -> Result<()> {
    let upstream = Upstream::instant()?;
    let ratelimit = ratelimit::start()?;
    let llm = Llm::start()?;
    let fixtures = Fixtures {
        upstream: upstream.address(),
        ratelimit: ratelimit.address(),
        llm: llm.address(),
        noop: args.noop.clone(),
        reader: args.reader.clone(),
    };
    let cases = selected(&args.case)?;
    if !cases.is_empty() {
        per_request(cases, &fixtures, &args).await?;
    }
    let wanted = |case| args.case.is_empty() || args.case.iter().any(|name| name == case);
    let idle_time = Duration::from_secs(args.idle_seconds.get() as u64);
    if wanted(IDLE) {
        idle(&fixtures, idle_time).await?;
    }
    if wanted(MANY_LIMITERS) {
        large::idle_limiters(fixtures.upstream, idle_time).await?;
    }
    if wanted(MANY_OVERRIDES) {
        large::overrides(fixtures.upstream).await?;
    }
    let size = std::fs::metadata(Plugin::module_path()).context("the module is not built")?.len()
        as f64
        / 1e3;
    println!(
        "\nModule size: {size:.0} KB, against a target of {SIZE_TARGET_KB} KB: {}",
        verdict(size, SIZE_TARGET_KB)
    );
    Ok(())
}

fn selected(names: &[String]) -> Result<Vec<Case>> {
    let mut all = cases::all();
    if !names.is_empty() {
        let per_request =
            |name: &&String| ![IDLE, MANY_LIMITERS, MANY_OVERRIDES].contains(&&***name);
        let names: Vec<_> = names.iter().filter(per_request).cloned().collect();
        let named = pick(&all, &names, |case| case.name)?;
        all.retain(|case| {
            named.iter().any(|named| {
                [Some(named.name), named.against, named.above].contains(&Some(case.name))
            })
        });
    }
    Ok(all)
}

struct Subject {
    case: Case,
    envoy: Envoy,
    load: Load,
    /// Microseconds of CPU per request, in each round.
    costs: Vec<f64>,
    total: Tally,
}

impl Subject {
    async fn warm_up(case: Case, fixtures: &Fixtures) -> Result<Self> {
        let envoy = case.bootstrap(fixtures).start().await?;
        let mut load = Load::connect(envoy.address(MAIN), case.traffic).await?;
        let requests = WARM_UP_REQUESTS * case.workers / case.traffic.events.max(1);
        let requests = requests.max(case.traffic.clients);
        load.send_while(|sent| sent < requests).await?;
        Ok(Self { case, envoy, load, costs: Vec::new(), total: Tally::default() })
    }

    async fn take_turn(&mut self, length: Duration) -> Result<()> {
        let (began, before) = (Instant::now(), cpu_seconds(&self.envoy)?);
        let tally = self.load.send_while(|_| began.elapsed() < length).await?;
        self.costs.push((cpu_seconds(&self.envoy)? - before) * 1e6 / tally.requests as f64);
        self.total.requests += tally.requests;
        self.total.unexpected += tally.unexpected;
        Ok(())
    }

    fn row(&self, all: &[Subject]) -> [String; 8] {
        let find = |name| all.iter().find(|other| Some(other.case.name) == name);
        let (against, above) = (find(self.case.against), find(self.case.above));
        let floor = |round: usize| above.map_or(0.0, |above| above.costs[round]);
        let ratios: Vec<_> = against
            .iter()
            .flat_map(|other| self.costs.iter().zip(&other.costs).enumerate())
            .map(|(round, (own, other))| (own - floor(round)) / (other - floor(round)).max(0.0))
            .collect();
        let quantile = |values: &[f64], share| percentile(&mut values.to_vec(), share);
        let ratio = quantile(&ratios, 0.5);
        [
            self.case.name.into(),
            or_dash(against, |other| match above {
                Some(above) => format!("{}, less {}", other.case.name, above.case.name),
                None => other.case.name.into(),
            }),
            or_dash(quantile(&self.costs, 0.5), |cost| format!("{cost:.1}")),
            or_dash(ratio, |ratio| format!("{ratio:.2}")),
            or_dash(quantile(&ratios, 0.25).zip(quantile(&ratios, 0.75)), |(low, high)| {
                format!("{low:.2} to {high:.2}")
            }),
            or_dash(ratio.zip(self.case.target), |(ratio, target)| {
                format!("{target:.2} {}", verdict(ratio, target))
            }),
            self.total.requests.to_string(),
            self.total.unexpected.to_string(),
        ]
    }

    async fn verify(&self) -> Result<()> {
        let Tally { requests, unexpected } = self.total;
        ensure!(
            unexpected as f64 <= TOLERATED_UNEXPECTED * requests as f64,
            "{unexpected} of {requests} responses were not the expected {}",
            self.case.traffic.status,
        );
        if self.case.traffic.events > 0 && matches!(self.case.filter, Filter::Tidegate(_)) {
            let settled = self.envoy.stats("reported").await?;
            ensure!(settled.values().any(|count| *count > 0), "no stream's usage was read");
        }
        match self.case.filter {
            Filter::Tidegate(_) => self.envoy.ensure_tidegate_ran().await?,
            Filter::RatelimitService => ensure!(
                self.envoy.stat("cluster.upstream.ratelimit.ok").await? >= Some(requests as u64),
                "the service was not asked every time"
            ),
            _ => {}
        }
        Ok(())
    }
}

async fn per_request(cases: Vec<Case>, fixtures: &Fixtures, args: &Args) -> Result<()> {
    let mut subjects = Vec::new();
    for case in cases {
        let name = case.name;
        eprintln!("warming up {name}");
        subjects.push(Subject::warm_up(case, fixtures).await.context(name)?);
    }
    for round in 1..=args.rounds.get() {
        eprintln!("round {round} of {}", args.rounds);
        for subject in &mut subjects {
            subject
                .take_turn(Duration::from_millis(args.round_ms))
                .await
                .context(subject.case.name)?;
        }
    }
    let header =
        ["case", "against", "CPU µs", "ratio", "middle half", "target", "requests", "wrong status"];
    println!(
        "\nEnvoy {}, medians of {} rounds of {} ms\n",
        subjects[0].envoy.version().await?,
        args.rounds,
        args.round_ms
    );
    println!("{}", table(header, 2, subjects.iter().map(|subject| subject.row(&subjects))));
    for subject in &subjects {
        subject
            .verify()
            .await
            .with_context(|| format!("the figure for {} is not valid", subject.case.name))?;
    }
    Ok(())
}

/// Two gateways that have used every cluster once and then gone quiet.
async fn idle(fixtures: &Fixtures, length: Duration) -> Result<()> {
    eprintln!("watching idle proxies for {length:?}");
    let bare = cases::idle_gateway(fixtures.upstream, false).start().await?;
    let limited = cases::idle_gateway(fixtures.upstream, true).start().await?;
    for envoy in [&bare, &limited] {
        let client = Client::new(envoy.address(MAIN));
        for cluster in 0..IDLE_CLUSTERS {
            let status = client
                .send(get(&cases::idle_path(cluster), &[(CLIENT_HEADER, "ann")]))
                .await?
                .status();
            ensure!(status == 200, "a gateway answered {status}");
        }
    }
    // The controller watches a cluster for 2 s after its last request, which is not idling.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let (without, with) =
        tokio::try_join!(share_of_a_core(&bare, length), share_of_a_core(&limited, length))?;
    limited.ensure_tidegate_ran().await?;
    println!(
        "\nIdle with {IDLE_CLUSTERS} clusters: {:.2}% of a core without Tidegate, {:.2}% with it. It adds {:.2}%, against a target of {}%: {}",
        without * 100.0,
        with * 100.0,
        (with - without) * 100.0,
        IDLE_TARGET * 100.0,
        verdict(with - without, IDLE_TARGET),
    );
    Ok(())
}

async fn share_of_a_core(envoy: &Envoy, length: Duration) -> Result<f64> {
    let (began, before) = (Instant::now(), cpu_seconds(envoy)?);
    tokio::time::sleep(length).await;
    Ok((cpu_seconds(envoy)? - before) / began.elapsed().as_secs_f64())
}

/// User and system time, over all the process's threads.
fn cpu_seconds(envoy: &Envoy) -> Result<f64> {
    let clock = clock_getcpuclockid(Pid::from_raw(envoy.pid().try_into()?))?;
    Ok(Duration::from(clock.now()?).as_secs_f64())
}

fn verdict(measured: f64, target: f64) -> &'static str {
    if measured <= target { "met" } else { "missed" }
}
