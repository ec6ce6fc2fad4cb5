use super::*;
use crate::testing::test;

fn refusal(json: &str) -> String {
    Config::parse(json.as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let clean = "{\n\"client\": {\"key\": [{\"header\": \"x\"}], \"rate\": \"100/min\"}\n}";
    let saved = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let config = Config::parse(saved.as_bytes()).unwrap();
    assert_eq!(config, Config::parse(clean.as_bytes()).unwrap());
    assert_eq!(config.client.rate, Some(Rate { count: 100.0, period_seconds: 60.0 }));
}

#[test]
fn rates_are_numbers_or_counts_per_period() {
    let cases = [
        ("0.5", 0.5),
        ("\"50\"", 50.0),
        ("\"7200 / h\"", 2.0),
        ("\"5/10s\"", 0.5),
        ("\"86400/day\"", 1.0),
    ];
    for (text, per_second) in cases {
        assert_eq!(serde_json::from_str::<Rate>(text).unwrap().per_second(), per_second, "{text}");
    }
    for text in ["0", "-1", "1e10", "\"1,000/h\"", "\"5/0s\"", "\"5/\"", "\"fast\"", "true"] {
        assert!(serde_json::from_str::<Rate>(text).is_err(), "{text}");
    }
}

#[test]
fn a_refusal_names_the_field_and_what_is_allowed() {
    let cases = [
        (r#"{"client": {"rat": 5}}"#, "client.rat: unknown field `rat`, expected one of"),
        (r#"{"client": {"rate": 5}}"#, "client.rate: needs `client.key`"),
        (r#"{"ceiling": [500]}"#, "ceiling: invalid type: sequence, expected an object"),
        (r#"{"ceiling": {"min": 9, "max": 5}}"#, "ceiling.min: must not be above"),
        (r#"{"ceiling": {"rate": 9, "max": 5}}"#, "ceiling.rate: must be between"),
        (r#"{"ceiling": {}, "fleet": {"cluster": "r"}}"#, "ceiling.scope: is required"),
        (r#"{"adapt": {"error_rate": 5}}"#, "adapt.error_rate: is 5; allowed: 0 to 1"),
        (r#"{"adapt": {"latency_p95": 300}}"#, "adapt.latency_p95: invalid type: integer"),
        (r#"{"adapt": {"tighten": 0.5}}"#, "adapt.tighten: needs"),
        (r#"{"client": {"key": [{}]}}"#, "client.key[0]: must have exactly one"),
        (r#"{"rules": [{"name": "a"}, {"name": "a"}]}"#, "rules[1].name: must differ"),
        (
            r#"{"rules": [{"name": "a", "match": {"host": []}}]}"#,
            "rules[0].match.host: invalid length",
        ),
        (r#"{"role": "controller", "shadow": true}"#, "role: takes no other field"),
        (
            r#"{"response": {"quota": {"headers": {"a": "b\r\nc: d"}}}}"#,
            "response.quota.headers.a: must",
        ),
        ("{} {}", "trailing characters"),
    ];
    for (json, expected) in cases {
        assert!(refusal(json).starts_with(expected), "{json}: {}", refusal(json));
    }
}

#[test]
fn size_nesting_and_rule_count_have_limits() {
    assert!(refusal(&" ".repeat(MAX_CONFIG_BYTES + 1)).contains("4 MiB"));
    let nested = format!(r#"{{"client": {{"key": [{}"#, r#"{"all": ["#.repeat(10_000));
    assert!(refusal(&nested).contains("recursion limit"));
    let rules = vec!["{}"; MAX_RULES + 1].join(",");
    assert_eq!(
        refusal(&format!(r#"{{"rules": [{rules}]}}"#)),
        "rules: has 1001 entries; the limit is 1000"
    );
}
