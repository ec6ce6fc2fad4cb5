//! Numbers and text as a person reads them.

use std::time::Duration;
use tidegate::config::Rate;

/// Keys and names come from clients and files, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '"' | '\'' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

/// Three significant digits, or every digit before the point.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0);
    let scale = 10f64.powf(decimals);
    ((value * scale).round() / scale).to_string()
}

pub fn percent(share: f64) -> String {
    format!("{}%", number(share * 100.0))
}

pub fn duration(seconds: f64) -> String {
    if seconds < 1.0 {
        format!("{}ms", number(seconds * 1000.0))
    } else if seconds < 60.0 {
        format!("{}s", number(seconds))
    } else {
        humantime::format_duration(Duration::from_secs(seconds as u64)).to_string()
    }
}

pub fn rate(rate: Rate) -> String {
    let period = duration(rate.period.0);
    let period = match period.as_str() {
        "1s" => "s",
        "1m" => "min",
        "1h" => "h",
        "1day" => "day",
        "7days" => "week",
        "1month" => "month",
        "1year" => "year",
        other => other,
    };
    format!("{}/{period}", rate.count)
}

pub fn count(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
