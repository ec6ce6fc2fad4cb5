//! The report: one self-contained page.

use super::chart;
use super::result::{MISSED, Scored};
use crate::output::{or_dash, percent};
use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use std::collections::BTreeSet;
use tidegate_lab::model::Scenario;

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;color:#282c34;margin:2em auto;padding:0 1em;max-width:1320px}\
table{border-collapse:collapse;margin:1em 0;font-variant-numeric:tabular-nums}\
td,th{padding:.2em .55em;border-bottom:1px solid #e4e6ea;text-align:right}\
td{white-space:nowrap}th{vertical-align:bottom}.wide{overflow-x:auto}h2{margin:1.6em 0 .4em}\
td:first-child,th:first-child{text-align:left}\
dl{display:grid;grid-template-columns:max-content auto;gap:.1em 1em}dt{font-weight:600}dd{margin:0}\
svg{max-width:100%;height:auto}.doubt,.missed{color:#b3261e}.missed{font-weight:600}";

const MEANINGS: [&str; 14] = [
    "Whether Tidegate met the scenario's target.",
    "The part of the clients' max-min fair shares of true capacity that was not answered in time.",
    "Lost by a simulated limiter that is told each pool's size and users, on the same requests.",
    "The part of the quiet clients' requests that was not answered in time.",
    "The same for that reference.",
    "The part of all attempts in the run that the proxy refused.",
    "Quiet failed, counted only while a client's fair share covered all it asked for.",
    "The part of unscored calls, such as long polls, that the proxy refused.",
    "Latency of admitted requests. A timeout counts as its length.",
    "The upstream's p95 with no queue.",
    "Requests a second answered 200 in time, over all clients.",
    "From the start of the disturbance until p95 stays in time.",
    "From the end of the disturbance until 95% of demand is served in every second.",
    "The largest change in the admitted rate from one second of overload to the next.",
];

const CHARTS: &str = "The shaded span is when the disturbance runs, in a scenario that has one. \
Capacity is what the upstream's workers could answer of the mix then sent. Requests that need no worker, \
such as cached ones, are left out of it, so more can be served. Where all is served in time, that line hides the offered one.";

pub fn page(scenarios: &[Scenario], runs: &[Scored]) -> Result<String> {
    let mut sections = Vec::new();
    for scenario in scenarios {
        let runs: Vec<_> = runs.iter().filter(|run| run.scenario == scenario.name).collect();
        if !runs.is_empty() {
            sections.push((scenario, runs));
        }
    }
    let setups: BTreeSet<_> = runs.iter().map(|run| run.setup).collect();
    let builds: BTreeSet<_> = runs.iter().map(|run| &run.build).collect();
    let page = html! {
        (DOCTYPE)
        meta charset="utf-8";
        meta name="viewport" content="width=device-width";
        title { "Tidegate scoreboard" }
        style { (PreEscaped(STYLE)) }
        h1 { "Tidegate scoreboard" }
        h2 { "Lost" }
        p { "The part of the clients' fair shares that was not answered in time. Red marks a missed target." }
        .wide { table {
            tr { th { "scenario" } @for setup in &setups { th { (setup.name()) } } }
            @for (scenario, runs) in &sections {
                tr {
                    td { a href={ "#" (scenario.name) } { (scenario.name) } }
                    @for setup in &setups {
                        @let run = runs.iter().find(|run| run.setup == *setup);
                        td.missed[run.is_some_and(|run| run.has_missed())] { (or_dash(run.map(|run| run.lost), percent)) }
                    }
                }
            }
        } }
        h2 { "Set-ups" }
        dl { @for setup in &setups { dt { (setup.name()) } dd { (setup.about()) } } }
        p { "Where a scenario has quotas, Envoy's filters each have per-client local_ratelimit buckets in front. Each row is the worst of its seeds. Builds in this report:" }
        ul { @for build in &builds { li { (build) } } }
        h2 { "Columns" }
        dl { @for (column, meaning) in Scored::COLUMNS[2..].iter().zip(MEANINGS) { dt { (column) } dd { (meaning) } } }
        h2 { "Charts" }
        p { (CHARTS) }
        @for (scenario, runs) in &sections { (section(scenario, runs)?) }
    };
    Ok(page.into_string())
}

fn section(scenario: &Scenario, runs: &[&Scored]) -> Result<Markup> {
    Ok(html! {
        h2 id=(scenario.name) { (scenario.name) ": " (scenario.about) }
        .wide { table {
            tr { @for column in &Scored::COLUMNS[1..] { th { (column) } } }
            @for run in runs { tr { @for cell in &run.row()[1..] { td.missed[cell == MISSED] { (cell) } } } }
        } }
        @for doubt in runs.iter().filter_map(|run| run.doubt()) { p.doubt { (doubt) } }
        (PreEscaped(chart::svg(runs, runs.len().min(4))?))
    })
}
