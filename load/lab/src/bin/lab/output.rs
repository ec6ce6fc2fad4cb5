//! What the commands share in reading names and printing figures.

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};

/// The items named, in the order named.
pub fn pick<T: Clone>(all: &[T], names: &[String], name_of: impl Fn(&T) -> &str) -> Result<Vec<T>> {
    let known = || all.iter().map(&name_of).collect::<Vec<_>>().join(", ");
    let find = |name| {
        all.iter()
            .find(|item| name_of(item) == name)
            .cloned()
            .with_context(|| format!("{name:?} is not one of: {}", known()))
    };
    names.iter().map(String::as_str).map(find).collect()
}

/// A Markdown table whose first `labels` columns are text and the rest figures.
pub fn table<const N: usize>(
    header: [&str; N],
    labels: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    for column in table.column_iter_mut().skip(labels) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn milliseconds(seconds: f64) -> String {
    format!("{:.0} ms", seconds * 1e3)
}

pub fn or_dash<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".into(), show)
}
