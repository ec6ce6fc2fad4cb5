//! `tidegate status --watch`: the status view with charts, redrawn until it is interrupted.

use crate::listener::Listener;
use crate::status::{Period, describe, per_second, table};
use crate::words::{duration, printable};
use anyhow::Result;
use std::io::{IsTerminal, Write};
use std::time::Duration;
use tidegate::runtime::status::{LimiterStatus, UpstreamStatus};

const REDRAW: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const COLUMNS: usize = 50;
const SECONDS_A_COLUMN: f64 = 6.0;

/// Ends only if the first look fails or nobody reads on.
pub fn run(url: &str, period: Period) -> Result<String> {
    let listener = Listener::new(url)?.with_history()?;
    let mut out = std::io::stdout();
    let clear = if out.is_terminal() { CLEAR_SCREEN } else { "" };
    let mut frame = describe(&listener.status()?, period);
    while writeln!(out, "{clear}{frame}\n").is_ok() {
        std::thread::sleep(REDRAW);
        frame = match listener.status() {
            Ok(status) => describe(&status, period),
            Err(error) => printable(&format!("{error:#}; trying again")),
        };
    }
    Ok(String::new())
}

/// None if the view has no history.
pub fn charts(limiter: &LimiterStatus) -> Option<String> {
    let charted = limiter.upstreams.iter().filter(|upstream| !upstream.history.is_empty());
    table(["UPSTREAM", "SERIES", "LAST 5 MINUTES", "NOW"], charted.flat_map(rows))
}

fn rows(upstream: &UpstreamStatus) -> [[String; 4]; 4] {
    let series = |index: usize| upstream.history.iter().filter_map(move |it| it[0].zip(it[index]));
    let most = |index| series(index).map(|(_, value)| value).fold(f64::MIN_POSITIVE, f64::max);
    let rates = most(1).max(most(2));
    [(1, "demand"), (2, "admitted"), (3, "ceiling"), (4, "p95")].map(|(index, name)| {
        let (top, unit): (_, fn(f64) -> String) =
            if name == "p95" { (most(index), duration) } else { (rates, per_second) };
        let mut bars = ['·'; COLUMNS];
        for (ago, value) in series(index) {
            if let Some(column) = (COLUMNS - 1).checked_sub((ago / SECONDS_A_COLUMN) as usize) {
                bars[column] = BARS[((value / top * 7.0).round() as usize).min(7)];
            }
        }
        let now = upstream.history.last().and_then(|point| point[index]);
        [
            upstream.cluster.clone(),
            name.into(),
            bars.iter().collect(),
            now.map_or("none".into(), unit),
        ]
    })
}
