//! The shipped manifests and the package, with traffic.

mod callers;
mod gateways;
mod manifests;
mod operations;
mod package;
mod refused_config;
mod sidecar;
mod upstream_stats;

use anyhow::{Result, bail};
use std::process::Command;
use tidegate_lab::{Reply, repository_path};
use tidegate_tests::istio::{Istio, Proxy, Workload, shipped};

fn istio(workload: Workload, files: &[&str]) -> Result<Istio> {
    (files.iter()).try_fold(Istio::new(workload), |istio, file| {
        istio.apply(&shipped(&format!("istio/{file}.yaml")))
    })
}

/// The tokens that the reply says its client has left.
fn remaining(reply: &Reply) -> Option<u32> {
    let mut parts = reply.header("ratelimit")?.split(';');
    parts.find_map(|part| part.strip_prefix("r="))?.parse().ok()
}

/// Shows that verified subjects have separate quotas of this burst, and returns a rejection.
async fn exhaust_a_quota(proxy: &Proxy, burst: u32) -> Result<Reply> {
    for admitted in 0..50_000 {
        let reply = proxy.get_as("ann", "/").await?;
        if reply.status() == 200 {
            continue;
        }
        assert_eq!(reply.status(), 429);
        assert!(admitted >= burst, "only {admitted} were admitted");
        assert_eq!(remaining(&proxy.get_as("bob", "/").await?), Some(burst - 1));
        let health = proxy.get_as("ann", "/healthz").await?;
        assert_eq!((health.status(), remaining(&health)), (200, None));
        return Ok(reply);
    }
    bail!("nothing was rejected:\n{}", proxy.envoy.log())
}

/// A command's output. It must succeed.
fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output()?;
    if !output.status.success() {
        bail!("{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(output.stdout)
}

/// The command line, which `make test-istio` builds first.
fn tidegate(args: &[&str]) -> Result<String> {
    let program = std::env::current_exe()?.with_file_name("").with_file_name("tidegate");
    let printed = output(Command::new(program).args(args))?;
    Ok(String::from_utf8(printed)?)
}

#[test]
fn check_finds_nothing_to_warn_of() -> Result<()> {
    let mut checked = 0;
    for directory in ["envoy/istio", "envoy/envoy-gateway"] {
        for entry in std::fs::read_dir(repository_path(directory))? {
            let path = entry?.path();
            if std::fs::read_to_string(&path).is_ok_and(|text| text.to_lowercase().contains("wasm"))
            {
                let said = tidegate(&["check", &path.to_string_lossy()])?;
                assert!(said.contains(": valid") && !said.contains("warning"), "{said}");
                checked += 1;
            }
        }
    }
    assert!(checked > 0);
    Ok(())
}
