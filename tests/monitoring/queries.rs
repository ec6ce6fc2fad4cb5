use super::prometheus::Prometheus;
use super::{docs, read};
use anyhow::Result;
use regex_lite::Regex;
use serde_json::Value;
use std::time::Instant;
use tidegate_lab::config::MAIN;
use tidegate_lab::shipped::Shipped;
use tidegate_lab::{Client, PATIENCE, Upstream, get};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().expect("a list").iter()
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

/// The panels' and variables' queries as Grafana sends them. A legend's labels must be there too.
fn dashboard_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(&read("envoy/monitoring/dashboard.json")?)?;
    let (legend, variable) =
        (Regex::new(r"\{\{(\w+)\}\}")?, Regex::new(r"^label_values\((.+), (\w+)\)$")?);
    let labelled = |query: &str, label: &str| {
        format!(
            r#"label_replace({query}, "found", "yes", "{label}", ".+") and on (found) label_replace(vector(1), "found", "yes", "", "")"#
        )
    };
    let mut queries = Vec::new();
    for target in items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"])) {
        let query = text(&target["expr"]);
        let labels = legend.captures_iter(text(&target["legendFormat"]));
        queries.extend(labels.map(|label| labelled(query, &label[1])));
        queries.push(query.into());
    }
    for entry in items(&dashboard["templating"]["list"]).filter(|entry| entry["type"] == "query") {
        let parts = variable.captures(text(&entry["query"])).expect("label_values");
        queries.push(labelled(&parts[1], &parts[2]));
    }
    let fill = |query: String| {
        query
            .replace("$limiter", "api")
            .replace("$upstream", "upstream")
            .replace("$__rate_interval", "20s")
    };
    Ok(queries.into_iter().map(fill).collect())
}

/// The alerts that Prometheus loaded. With `bool`, a comparison has data even while it is false.
async fn alert_queries(prometheus: &Prometheus) -> Result<Vec<String>> {
    let comparison = Regex::new(" (==|[<>]=?) ")?;
    let loaded = prometheus.api("rules").await?;
    let rules = items(&loaded["groups"]).flat_map(|group| items(&group["rules"]));
    let queries = rules.map(|rule| comparison.replace_all(text(&rule["query"]), " $1 bool "));
    Ok(queries.map(Into::into).collect())
}

/// A request with no key, a client over its quota, and a crowd.
async fn load(client: &Client) -> Result<()> {
    client.send(get("/", &[])).await?;
    for turn in 0..1000 {
        let id = match turn {
            0..150 => "noisy".into(),
            _ => format!("client-{}", turn % 50),
        };
        client.send(get("/", &[("x-client-id", &id)])).await?;
    }
    Ok(())
}

#[tokio::test]
async fn every_query_has_data_and_every_metric_is_documented() -> Result<()> {
    let upstream = Upstream::instant()?;
    let envoy = Shipped::start(upstream.address(), true).await?;
    let prometheus = Prometheus::scraping(envoy.admin_address()).await?;
    let client = Client::new(envoy.address(MAIN)).connect(4).await?;

    let mut empty = Vec::new();
    let documented = docs::examples("promql")?.into_iter();
    for queries in [
        dashboard_queries()?,
        alert_queries(&prometheus).await?,
        documented.map(|example| example.text).collect(),
    ] {
        assert!(!queries.is_empty());
        empty.extend(queries);
    }
    let started = Instant::now();
    while !empty.is_empty() {
        assert!(started.elapsed() < PATIENCE, "no data for {empty:#?}");
        load(&client).await?;
        for query in std::mem::take(&mut empty) {
            if prometheus.query(&query).await?.is_empty() {
                empty.push(query);
            }
        }
    }

    // A name with a part that should have become a label is not in the docs either.
    let page = read("docs/observability.md")?;
    for series in prometheus.query(r#"{__name__=~"tidegate.*"}"#).await? {
        let name = text(&series["__name__"]);
        assert!(page.contains(&format!("`{name}`")), "undocumented: {series}");
        assert_eq!(series["limiter"], "api", "{series}");
    }
    Ok(())
}
