//! What `make package` wrote, through a registry and back.

use super::output;
use anyhow::Result;
use serde_json::{Value, json};
use std::process::{Command, Stdio};
use tidegate_lab::config::{Bootstrap, MAIN, Plugin};
use tidegate_lab::{Client, Port, Upstream, eventually, get, repository_path};

#[tokio::test]
async fn the_image_holds_a_module_that_runs() -> Result<()> {
    let port = Port::reserve()?;
    let mut serve = Command::new("crane");
    serve.args(["registry", "serve", "--address", &port.address().to_string()]);
    let _registry = scopeguard::guard(serve.stderr(Stdio::null()).spawn()?, |mut registry| {
        let _ = registry.kill();
        let _ = registry.wait();
    });
    let registry = Client::new(port.address());
    eventually("the registry", async || registry.send(get("/v2/", &[])).await.ok()).await?;

    let directory = tempfile::tempdir()?;
    let run = |program: &str, args: &[&str]| {
        output(Command::new(program).args(args).current_dir(&directory))
    };
    let image = format!("{}/tidegate:{}", port.address(), tidegate::VERSION);
    run("crane", &["push", &repository_path("dist/tidegate-image.tar").to_string_lossy(), &image])?;

    // Istio takes plugin.wasm from the last layer, whose type must match the manifest's.
    let manifest: Value = serde_json::from_slice(&run("crane", &["manifest", &image])?)?;
    assert_eq!(manifest["mediaType"], "application/vnd.docker.distribution.manifest.v2+json");
    assert_eq!(
        manifest["layers"][0]["mediaType"],
        "application/vnd.docker.image.rootfs.diff.tar.gzip"
    );
    assert!(manifest["layers"][1].is_null());
    run("crane", &["export", &image, "files.tar"])?;
    run("tar", &["--extract", "--file", "files.tar", "plugin.wasm"])?;
    let module = directory.path().join("tidegate.wasm");
    std::fs::rename(directory.path().join("plugin.wasm"), &module)?;
    run(
        "sha256sum",
        &["--check", &repository_path("dist/tidegate.wasm.sha256").to_string_lossy()],
    )?;

    let upstream = Upstream::instant()?;
    let config = json!({"client": {"key": [{"address": {}}], "rate": "1/day"}});
    let filter = Plugin::tidegate(config).module(&module).filter();
    let envoy = Bootstrap::proxy(upstream.address(), [filter]).start().await?;
    let client = Client::new(envoy.address(MAIN));
    for status in [200, 429] {
        assert_eq!(client.send(get("/", &[])).await?.status(), status);
    }
    let greeting = |line: &str| line.contains("wasm log") && line.contains(tidegate::VERSION);
    eventually("the version in the log", async || envoy.log().lines().any(greeting).then_some(()))
        .await
}
