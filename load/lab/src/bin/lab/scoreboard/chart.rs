//! Timelines of several runs of one scenario, on shared axes.

use super::result::{Point, STEP, Scored};
use crate::output::percent;
use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const PANEL: (u32, u32) = (330, 470);
const LEGEND_HEIGHT: u32 = 34;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(40, 44, 52);
const GRID: RGBColor = RGBColor(228, 230, 234);
const DISTURBANCE: RGBColor = RGBColor(253, 244, 227);

struct Line {
    label: &'static str,
    /// From the Okabe-Ito palette, which colour-blind readers can tell apart.
    colour: RGBColor,
    value: fn(&Point) -> Option<f64>,
}

const RATES: [Line; 4] = [
    Line { label: "offered", colour: RGBColor(160, 164, 172), value: |point| Some(point.offered) },
    Line { label: "capacity", colour: INK, value: |point| Some(point.capacity) },
    Line { label: "ceiling", colour: RGBColor(230, 159, 0), value: |point| point.ceiling },
    Line {
        label: "served in time",
        colour: RGBColor(0, 114, 178),
        value: |point| Some(point.goodput),
    },
];
const LATENCY: [Line; 1] = [Line {
    label: "p95 of admitted",
    colour: RGBColor(204, 121, 167),
    value: |point| Some(point.p95? * 1e3),
}];

const QUIET: [Line; 1] = [Line {
    label: "quiet clients failed",
    colour: RGBColor(213, 94, 0),
    value: |point| Some(point.quiet_failed? * 100.0),
}];

pub fn svg(runs: &[&Scored], columns: usize) -> Result<String> {
    let rows = runs.len().div_ceil(columns);
    let peak = |value: fn(&Point) -> f64| {
        runs.iter().flat_map(|run| &run.timeline).map(value).fold(1.0, f64::max)
    };
    let load = peak(|point| point.offered.max(point.capacity));
    // A ceiling far above the load binds nothing, and would flatten the other lines.
    let top_rate = 1.1 * peak(|point| point.ceiling.unwrap_or(0.0)).clamp(load, 1.5 * load);
    let top_latency = 1.1 * peak(|point| point.p95.unwrap_or(0.0) * 1e3).max(runs[0].in_time * 1e3);

    let mut svg = String::new();
    {
        let size = (PANEL.0 * columns.max(3) as u32, PANEL.1 * rows as u32 + LEGEND_HEIGHT);
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        let (key, panels) = root.split_vertically(LEGEND_HEIGHT);
        legend(&key)?;
        for (run, panel) in runs.iter().zip(panels.split_evenly((rows, columns))) {
            let (title, plots) = panel.split_vertically(46);
            let owner = if run.setup.is_tidegate() { "Tidegate" } else { "Envoy" };
            let heading = (FONT, 19, FontStyle::Bold).into_font().color(&INK);
            title.draw_text(&format!("{owner} {}", run.setup.name()), &heading, (56, 6))?;
            let summary = format!(
                "lost {}, quiet clients failed {}",
                percent(run.lost),
                percent(run.quiet_failed)
            );
            title.draw_text(&summary, &(FONT, 16).into_font().color(&INK), (56, 27))?;
            let (rates, below) = plots.split_vertically(190);
            let (latency, quiet) = below.split_vertically(108);
            plot(&rates, run, &RATES, top_rate, ("", "requests a second"))?;
            plot(&latency, run, &LATENCY, top_latency, ("", "p95, ms"))?;
            plot(&quiet, run, &QUIET, 105.0, ("seconds", "quiet failed, %"))?;
        }
        root.present()?;
    }
    Ok(svg)
}

fn legend(area: &Area) -> Result<()> {
    let mut x = 16;
    for line in RATES.iter().chain(&LATENCY).chain(&QUIET) {
        area.draw(&PathElement::new([(x, 16), (x + 20, 16)], line.colour.stroke_width(3)))?;
        area.draw_text(line.label, &(FONT, 16).into_font().color(&INK), (x + 26, 11))?;
        x += 50 + 7 * line.label.len() as i32;
    }
    Ok(())
}

fn plot(
    area: &Area,
    run: &Scored,
    lines: &[Line],
    top: f64,
    (x_label, y_label): (&str, &str),
) -> Result<()> {
    let end = run.timeline.len() as f64 * STEP;
    let mut chart = ChartBuilder::on(area)
        .margin(4)
        .margin_right(12)
        .x_label_area_size(if x_label.is_empty() { 18 } else { 34 })
        .y_label_area_size(52)
        .build_cartesian_2d(0.0..end, 0.0..top)?;
    chart.draw_series([Rectangle::new(
        [(run.disturbed.start, 0.0), (run.disturbed.end, top)],
        DISTURBANCE.filled(),
    )])?;
    let whole = |value: &f64| format!("{value:.0}");
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .x_labels(8)
        .y_labels(5)
        .x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .label_style((FONT, 14).into_font().color(&INK))
        .x_desc(x_label)
        .y_desc(y_label)
        .draw()?;
    for line in lines {
        // A value that is missing or off the scale leaves a gap.
        let point =
            |point: &Point| Some((point.time, (line.value)(point).filter(|&value| value <= top)?));
        let points: Vec<_> = run.timeline.iter().map(point).collect();
        for stretch in points.split(Option::is_none) {
            // A line through one point draws nothing.
            if let [Some(alone)] = stretch {
                chart.draw_series([Circle::new(*alone, 2, line.colour.filled())])?;
            }
            chart.draw_series(LineSeries::new(
                stretch.iter().flatten().copied(),
                line.colour.stroke_width(2),
            ))?;
        }
    }
    Ok(())
}
