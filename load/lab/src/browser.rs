//! Pages in a headless Chromium.

use anyhow::{Result, ensure};
use std::io::ErrorKind;

/// The page's DOM once its scripts have run for three virtual seconds, or `None` if there is no
/// Chromium. Anything on the console, such as an uncaught exception or a bad SVG, is an error.
pub async fn open(url: &str) -> Result<Option<String>> {
    let profile = tempfile::tempdir()?;
    let mut browser = tokio::process::Command::new("chromium");
    browser.args(["--headless", "--no-sandbox", "--disable-background-networking"]);
    browser.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    browser.arg(format!("--user-data-dir={}", profile.path().display()));
    browser.args(["--enable-logging=stderr", "--window-size=1280,800"]);
    browser.args(["--virtual-time-budget=3000", "--dump-dom", url]);
    let output = match browser.kill_on_drop(true).output().await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        output => output?,
    };
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "Chromium failed: {log}");
    let console = Vec::from_iter(log.lines().filter(|line| line.contains(":CONSOLE")));
    ensure!(console.is_empty(), "{url} wrote to the console: {}", console.join("\n"));
    Ok(Some(String::from_utf8(output.stdout)?))
}
