use super::{docs, read};
use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tidegate_lab::config::{self, Bootstrap, Listener, Plugin, UPSTREAM};
use tidegate_lab::{Client, Envoy, Upstream, get};

async fn decisions(envoy: &Envoy) -> Result<u64> {
    Ok(envoy.stats(".decision.").await?.values().sum())
}

#[tokio::test]
async fn envoy_runs_every_config_in_the_docs() -> Result<()> {
    let schema: Value = serde_json::from_str(&read("docs/tidegate.schema.json")?)?;
    let is_field = |name: &String| schema["properties"].get(name).is_some();
    let upstream = Upstream::instant()?;
    let mut bootstrap = Bootstrap::default()
        .cluster(config::cluster(UPSTREAM, upstream.address()))
        .admin_cluster()
        .workers(1);
    let mut filters = Vec::new();
    for (index, example) in docs::examples("json")?.into_iter().enumerate() {
        let fields: Map<_, _> = serde_json::from_str(&example.text)
            .with_context(|| format!("{}: fence fragments as jsonc", example.place))?;
        if !fields.keys().any(is_field) {
            continue;
        }
        let name = format!("example_{index}");
        let plugin = Plugin::from_text(&example.text)
            .name(&name)
            .env("TIDEGATE_SECRET", "a secret for the docs' examples");
        let listener = Listener::new(&name).filters([plugin.filter()]);
        bootstrap = bootstrap.listener(listener.route(config::route("/", UPSTREAM)));
        if fields.get("role").is_none_or(|role| role == "filter") {
            filters.push((name, example.place));
        }
    }
    assert!(filters.len() >= 10, "found only {filters:?}");

    let envoy = bootstrap.start().await?;
    for (name, place) in filters {
        let before = decisions(&envoy).await?;
        Client::new(envoy.address(&name)).send(get("/", &[])).await?;
        assert_eq!(decisions(&envoy).await?, before + 1, "{place} decided nothing");
    }
    assert!(!envoy.log().contains("config refused"));
    envoy.ensure_tidegate_ran().await
}
