//! The status page in Chromium, and `tidegate status --watch`.

use std::process::Stdio;
use tidegate_lab::browser;
use tidegate_tests::*;
use tokio::io::{AsyncBufReadExt, BufReader};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[tokio::test]
async fn a_browser_and_a_terminal_get_charts_and_clients_as_text() -> Result<()> {
    let client = json!({"client": {"key": [{"header": KEY, "show": true}], "rate": 5}});
    let proxy = Setup::new()?.limiter("api", merge(pinned(77, 77), client)).start().await?;
    let api = proxy.limiter("api").await?;
    let _flow = api.flow(20.0, |_| by(MARKUP).to("/orders"));
    let ranked = async || Ok(api.status().await?.last_day.most_rejected.len());
    until("a ranking", ranked, |clients| *clients == 1).await?;
    assert_says(api.status_page().await?.text(), &[r#""history":[]"#]);

    let words = format!("status {} --watch --last hour", api.status_url());
    let mut watch = tidegate(&words)?.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    for wanted in ["demand", "█", "77/s", "GET /orders", MARKUP, "demand"] {
        let line = async || Ok(lines.next_line().await?.unwrap());
        until(wanted, line, |line| line.contains(wanted)).await?;
    }

    let Some(page) = browser::open(&api.status_url()).await? else {
        return Ok(());
    };
    let drawn = page.split_once("<main>").unwrap().1.split_once("</main>").unwrap().0;
    let parts =
        ["Limiter api", "ceiling 77/s", "GET /orders", "&lt;img src=x onerror=alert(1)&gt;"];
    assert_says(drawn, &parts);
    assert_eq!([drawn.matches("<svg").count(), drawn.matches("<img").count()], [2, 0]);
    assert!(!drawn.contains("NaN") && !drawn.contains("undefined"), "{drawn}");
    Ok(())
}
