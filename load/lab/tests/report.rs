//! The scoreboard's report in Chromium.
#![cfg(feature = "cli")]

use anyhow::Result;
use serde_json::{Value, json};
use std::process::Command;
use tidegate_lab::browser;

/// Replaces the page with what the browser made of it.
const MEASURE: &str = r#"<script>
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const lines = (cell) => {
  const range = new Range();
  range.selectNodeContents(cell);
  return new Set([...range.getClientRects()].map((box) => box.top)).size;
};
const page = document.documentElement;
page.textContent = JSON.stringify({
  rows: all("tr:has(td)").map((row) => all("td", row).slice(0, 3).map((cell) => cell.innerText)),
  missed: all(".missed").map((cell) => cell.innerText),
  wrapped: all("td").filter((cell) => lines(cell) > 1).length,
  overflows: page.scrollWidth > page.clientWidth,
  charts: all("svg").map((svg) => ({
    visible: svg.getBoundingClientRect().height > 300,
    served: all("polyline[stroke='#0072B2']", svg).filter((it) => it.getBBox().width > 100).length,
    dots: all("circle", svg).length,
  })),
});
</script>"#;

fn run(scenario: &str, setup: &str, lost: f64) -> Value {
    let point = |step: u32| {
        json!({
            "time": f64::from(step) / 2.0 + 0.25, "offered": 400, "capacity": 600,
            "goodput": 300 + step, "quiet_failed": 0.1, "p95": (step == 4).then_some(0.2),
        })
    };
    json!({
        "scenario": scenario, "setup": setup, "build": "Envoy", "seed": 1,
        "lost": lost, "target_ratio": lost * 10.0, "refused": 0.3,
        "reference_lost": 0.01, "reference_quiet_failed": 0.01,
        "disturbed": {"start": 1, "end": 3}, "in_time": 0.3,
        "quiet_failed": 0.1, "quiet_failed_when_covered": 0.1, "unscored_rejected": 0,
        "p95": 3.2, "unloaded_p95": 3.1, "goodput": 300, "p95_recovery": 12.5, "lag": 0, "broken": 0,
        "timeline": Vec::from_iter((0..8).map(point)),
    })
}

#[tokio::test]
async fn a_browser_draws_the_rows_and_charts_of_the_report() -> Result<()> {
    let results = tempfile::tempdir()?;
    for (scenario, setup, lost) in
        [("hog", "no-numbers", 0.02), ("hog", "adaptive-measured", 0.5), ("llm", "no-numbers", 0.4)]
    {
        let path = results.path().join(format!("{scenario}.{setup}.json"));
        std::fs::write(path, run(scenario, setup, lost).to_string())?;
    }
    let mut lab = Command::new(env!("CARGO_BIN_EXE_lab"));
    let output = lab.args(["report", "--results"]).arg(results.path()).output()?;
    assert!(output.status.success(), "{output:?}");
    let path = results.path().join("report.html");
    let (url, report) = (format!("file://{}", path.display()), std::fs::read_to_string(&path)?);

    std::fs::write(&path, format!("{report}{MEASURE}"))?;
    let Some(page) = browser::open(&url).await? else {
        return Ok(());
    };
    let drawn = page.split_once("<html>").unwrap().1.split_once("</html>").unwrap().0;
    let expected = json!({
        "rows": [
            ["hog", "2.0%", "50.0%"],
            ["llm", "40.0%", "-"],
            ["no-numbers", "met", "2.0%"],
            ["adaptive-measured", "-", "50.0%"],
            ["no-numbers", "MISSED", "40.0%"],
        ],
        "missed": ["40.0%", "MISSED"],
        "wrapped": 0,
        "overflows": false,
        // The legend's line is too short to count. Each run has one p95, with a gap on either side.
        "charts": [{"visible": true, "served": 2, "dots": 2}, {"visible": true, "served": 1, "dots": 1}],
    });
    assert_eq!(serde_json::from_str::<Value>(drawn)?, expected);

    // Silence proves nothing unless an error would have been heard.
    std::fs::write(&path, "<script>missing()</script>")?;
    let error = browser::open(&url).await.unwrap_err().to_string();
    assert!(error.contains("missing is not defined"), "{error}");
    Ok(())
}
