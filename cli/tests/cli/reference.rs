//! Keeps the committed schema and the reference page in step with the config code.

use crate::{repository_path, run, tidegate};
use serde_json::Value;
use std::fs;

const PAGE: &str = "docs/configuration.md";
const MARKER: &str = "<!-- `make reference` writes the rest of this page from src/config/. -->\n";
/// The section whose fields `client`, overrides and rules all take too.
const TERMS: &str = "Plan";

fn keep_in_step(path: &str, expected: &str) {
    if std::env::var_os("WRITE_REFERENCE").is_some() {
        fs::write(repository_path(path), expected).unwrap();
    }
    let in_step = fs::read_to_string(repository_path(path)).unwrap() == expected;
    assert!(in_step, "{path} is out of date: run `make reference`");
}

#[test]
fn the_schema_and_field_tables_follow_the_code() {
    let schema = run(&mut tidegate(&["schema"]), "").unwrap();
    keep_in_step("docs/tidegate.schema.json", &schema);
    let page = fs::read_to_string(repository_path(PAGE)).unwrap();
    let prose = page.split_once(MARKER).unwrap().0;
    let schema: Value = serde_json::from_str(&schema).unwrap();
    let mut tables = table("Top level", &schema, &schema["$defs"]);
    for (name, section) in schema["$defs"].as_object().unwrap() {
        if section.get("properties").is_some() {
            tables += &table(name, section, &schema["$defs"]);
        }
    }
    keep_in_step(PAGE, &format!("{prose}{MARKER}{tables}"));
}

#[test]
fn the_examples_are_valid() {
    let page = fs::read_to_string(repository_path(PAGE)).unwrap();
    let examples: Vec<_> = page.split("```json\n").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let example = example.split_once("```").unwrap().0;
        run(&mut tidegate(&["check", "-"]), example).unwrap();
    }
}

fn table(name: &str, section: &Value, types: &Value) -> String {
    let mut fields = section["properties"].as_object().unwrap().clone();
    let terms = types[TERMS]["properties"].as_object().unwrap();
    let mut text = format!("\n### {name}\n\n");
    if let Some(description) = section["description"].as_str() {
        text += &format!("{description}\n\n");
    }
    if name != TERMS && terms.keys().all(|term| fields.contains_key(term)) {
        fields.retain(|field, _| !terms.contains_key(field));
        text += &format!("It also takes every field of {}.\n\n", link(TERMS));
    }
    text += "| Field | Type | Meaning |\n|---|---|---|\n";
    for (field, schema) in &fields {
        let meaning = schema["description"].as_str();
        let meaning = meaning.unwrap_or_else(|| panic!("{name}.{field} has no doc comment"));
        let (kind, choices) = kind(schema, types);
        let meaning = meaning.replace('\n', " ").replace('|', "\\|");
        text += &format!("| `{field}` | {kind} | {meaning}{choices} |\n");
    }
    text
}

fn link(section: &str) -> String {
    format!("[{section}](#{})", section.to_lowercase())
}

/// A field's type in words, and what each choice means if it is a choice.
fn kind(schema: &Value, types: &Value) -> (String, String) {
    let schema = schema.pointer("/anyOf/0").unwrap_or(schema);
    let of = |inner: &Value| kind(inner, types).0;
    let Some(name) = schema["$ref"].as_str().and_then(|to| to.rsplit('/').next()) else {
        let words = match schema.pointer("/type/0").unwrap_or(&schema["type"]).as_str().unwrap() {
            "array" => format!("list of {}", of(&schema["items"])),
            "object" => format!("map of {}", of(&schema["additionalProperties"])),
            plain => plain.into(),
        };
        return (words, String::new());
    };
    let named = &types[name];
    let choices = named["oneOf"].as_array().into_iter().flatten().map(|choice| {
        let [word, meaning] = ["const", "description"].map(|part| choice[part].as_str().unwrap());
        format!("<br>`{word}`: {meaning}")
    });
    let words = match name {
        "Rate" | "Duration" => name.to_lowercase(),
        "LimitKey" => format!("{}, or `everyone`", of(named)),
        "Cost" => format!("integer, or {}", link("Metering")),
        "CostSource" => format!("`llm_usage`, `response_bytes`, or {}", of(named)),
        "Strings" => "string or list".into(),
        _ if named.get("oneOf").is_some() => "choice".into(),
        _ if named.get("properties").is_some() => link(name),
        _ => of(named),
    };
    (words, choices.collect())
}
