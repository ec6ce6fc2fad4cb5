//! The programs behind `make demo`, `load`, `scoreboard` and `bench`.

mod bench;
mod demo;
mod k6;
mod native;
mod output;
mod scoreboard;
mod shop;

use anyhow::{Result, bail};
use clap::Parser;
use std::net::SocketAddr;
use tidegate_lab::Upstream;
use tidegate_lab::upstream::Settings;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Parser)]
#[command(about = "Runs real Envoys ($ENVOY) against a modelled upstream")]
enum Command {
    /// Serve the modelled upstream: 12 workers, 20 ms a request
    Upstream {
        #[arg(long, default_value = "127.0.0.1:8080")]
        listen: SocketAddr,
        /// Where to PUT new settings, such as {"service_ms": 60}
        #[arg(long, default_value = "127.0.0.1:8081")]
        control: SocketAddr,
    },
    /// Play calm, a noisy client, a costly client, a slowdown and recovery through envoy/envoy.yaml
    Demo(demo::Args),
    /// Run k6 scripts, each against a fresh Envoy and upstream
    K6(k6::Args),
    /// Score Tidegate and Envoy's own filters, in overloads and on healthy services
    Scoreboard(scoreboard::Args),
    /// Redraw the table and the HTML report from saved scoreboard runs
    Report(scoreboard::Selection),
    /// Draw saved runs of one scenario side by side, as SVG
    Chart(scoreboard::ChartArgs),
    /// Measure Envoy's CPU time per request
    Bench(bench::Args),
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Upstream { listen, control } => {
                let upstream = Upstream::listen(listen)?;
                upstream.set(Settings::default())?;
                let control = upstream.control(control)?;
                println!("upstream on {}, control on {}", upstream.address(), control.address());
                std::future::pending().await
            }
            Self::Demo(args) => demo::run(args).await,
            Self::K6(args) => k6::run(args).await,
            Self::Scoreboard(args) => scoreboard::run(args).await,
            Self::Report(selection) => scoreboard::report(&selection),
            Self::Chart(args) => scoreboard::chart(&args),
            Self::Bench(args) => bench::run(args).await,
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let command = Command::parse();
    // An overload holds over a thousand connections open. Envoy inherits the limit.
    rlimit::increase_nofile_limit(65_536)?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // Dropping the command's future stops its Envoys and removes their files.
    tokio::select! {
        biased;
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => Ok(()),
        result = command.run() => result,
    }
}
