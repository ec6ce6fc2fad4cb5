//! Runs k6 scripts against the shipped config.

use anyhow::{Context, Result, bail, ensure};
use std::path::PathBuf;
use tidegate_lab::config::MAIN;
use tidegate_lab::shipped::Shipped;
use tidegate_lab::upstream::Settings;
use tidegate_lab::{Server, Upstream};

/// k6's exit code when the script ran and a threshold did not hold.
const THRESHOLDS_FAILED: i32 = 99;

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true)]
    scripts: Vec<PathBuf>,
    /// Take Tidegate out, and expect every script's thresholds to fail
    #[arg(long)]
    without_tidegate: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let mut unexpected = Vec::new();
    for script in &args.scripts {
        println!("\n=== {}", script.display());
        let upstream = Upstream::modelled(Settings::default())?;
        let control = upstream.control(Server::ANY_LOOPBACK_PORT)?;
        let envoy = Shipped::start(upstream.address(), !args.without_tidegate).await?;
        let status = tokio::process::Command::new("k6")
            .args(["run", "--quiet", "--no-usage-report", "--address="])
            .arg(script)
            .env("PROXY_URL", format!("http://{}", envoy.address(MAIN)))
            .env("CONTROL_URL", format!("http://{}", control.address()))
            .kill_on_drop(true)
            .status()
            .await
            .context("cannot run k6: use make load, or install k6")?;
        let held = match status.code() {
            Some(0) => true,
            Some(THRESHOLDS_FAILED) => false,
            _ => bail!("k6 could not run {}: {status}", script.display()),
        };
        if held == args.without_tidegate {
            unexpected.push(script);
        }
    }
    let (expected, opposite) = if args.without_tidegate {
        ("failed without Tidegate", "held without Tidegate")
    } else {
        ("held", "failed")
    };
    ensure!(unexpected.is_empty(), "thresholds {opposite} in {unexpected:?}");
    println!("\nThresholds {expected} in every script.");
    Ok(())
}
