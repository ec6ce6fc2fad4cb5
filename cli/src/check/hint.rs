//! Adds to the module's error what was probably meant.

use super::text::without_position;
use serde_json::Value;
use tidegate::config::{Config, ConfigError};

/// Below this, a suggestion misleads more often than it helps.
const LEAST_SIMILARITY: f64 = 0.7;

pub fn improve(error: ConfigError, json: &str) -> ConfigError {
    let message = without_position(&error.message).0;
    let config: Value = serde_json::from_str(json).unwrap_or_default();
    let message = if error.path == "adapt.policy" && config["adapt"]["policy"] == false {
        r#"is the boolean false, which is how YAML reads a bare off; write "off" in quotes"#.into()
    } else if let Some((unknown, allowed)) = message.split_once(", expected ")
        && unknown.starts_with("unknown ")
        && let Some(meant) = meant(&error.path, unknown, allowed)
    {
        format!("{unknown}; did you mean {meant}? Expected {allowed}")
    } else {
        in_plain_words(message)
    };
    ConfigError::new(error.path, message)
}

/// Serde names Rust's types.
fn in_plain_words(message: &str) -> String {
    let Some((found, expected)) = message.rsplit_once(", expected ") else {
        return message.into();
    };
    let expected = match expected {
        "a sequence" => "a list",
        "a string"
            if ["integer", "floating point", "boolean"]
                .iter()
                .any(|kind| found.ends_with(kind)) =>
        {
            "a string; write it in quotes"
        }
        other => other,
    };
    let found = found.replace("invalid type: null", "is empty");
    format!("{found}, expected {expected}")
}

fn meant(path: &str, unknown: &str, allowed: &str) -> Option<String> {
    let name = quoted(unknown).next()?;
    let sections = if path == name { sections_with(name) } else { Vec::new() };
    if !sections.is_empty() {
        return Some(sections.join(" or "));
    }
    let plain = |name: &str| name.to_lowercase().replace(['_', '-'], "");
    let similarity = |other| strsim::jaro_winkler(&plain(name), &plain(other));
    let scored = quoted(allowed).map(|other| (similarity(other), other));
    let (score, nearest) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= LEAST_SIMILARITY).then(|| format!("`{nearest}`"))
}

fn quoted(message: &str) -> impl Iterator<Item = &str> {
    message.split('`').skip(1).step_by(2)
}

/// Where a field that was put at the top level belongs, such as `client.rate`.
fn sections_with(field: &str) -> Vec<String> {
    let schema = schemars::schema_for!(Config).to_value();
    let sections = schema["properties"].as_object().into_iter().flatten();
    let holds = |section: &Value| {
        let reference = section.get("$ref").unwrap_or(&section["anyOf"][0]["$ref"]);
        let section = schema.pointer(reference.as_str()?.trim_start_matches('#'))?;
        section["properties"].get(field).map(drop)
    };
    sections
        .filter_map(|(name, section)| holds(section).map(|()| format!("`{name}.{field}`")))
        .collect()
}
