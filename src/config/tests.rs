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
    assert_eq!(
        config.client.rate,
        Some(Rate { count: 100.0, period: crate::units::seconds(60.0) })
    );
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
        assert_eq!(
            serde_json::from_str::<Rate>(text).unwrap().per_second().0,
            per_second,
            "{text}"
        );
    }
    for text in ["0", "-1", "1e10", "\"1,000/h\"", "\"5/0s\"", "\"5/\"", "\"fast\"", "true"] {
        assert!(serde_json::from_str::<Rate>(text).is_err(), "{text}");
    }
}

#[test]
fn numbers_and_booleans_are_read_as_templates_render_them() {
    let config = |burst: &str, rest: &str| {
        let json = format!(r#"{{"ceiling": {{"burst": {burst}}}, {rest}}}"#);
        Config::parse(json.as_bytes())
    };
    let clean = config("1000000", r#""shadow": true, "adapt": {"error_rate": 0.05}"#);
    let rest = r#""shadow": "true", "adapt": {"error_rate": "5e-2"}, "overrides": null"#;
    for burst in ["1e+06", "1000000.0", r#""1000000""#, r#""1e+06""#] {
        assert_eq!(config(burst, rest).unwrap(), clean.clone().unwrap());
    }
    for burst in ["1.5", "-1", "1e30", r#""1,000""#, r#""010""#, r#""""#, "true"] {
        assert!(config(burst, rest).unwrap_err().message.contains("a whole number"), "{burst}");
    }
}

#[test]
fn no_mistake_repeats_a_key() {
    let mistakes = [
        r#"{"overrides": ["KEY"]}"#,
        r#"{"overrides": "KEY"}"#,
        r#"{"overrides": {"KEY": {"burst": 0}}}"#,
        r#"{"overrides": [{"KEY": {"burst": 0}}]}"#,
        r#"{"overrides": [{"key": "a", "source": "KEY"}]}"#,
        r#"{"overrides": [{"key": "a", "source": {"KEY": 1}}]}"#,
        r#"{"overrides": [{"key": "a", "rate": "KEY"}]}"#,
        r#"{"overrides": [{"key": "a", "burst": "KEY"}]}"#,
        r#"{"overrides": [{"key": "a", "priority": "KEY"}]}"#,
        r#"{"overrides": [{"key": 4417}]}"#,
        r#"{"client": {"key": ["KEY"]}}"#,
        r#"{"client": {"some-4417-KEY": {}}}"#,
        r#"{"rules": [{"match": {"header": "x-key: KEY"}}]}"#,
        r#"{"response": {"quota": {"headers": {"x-key: KEY": ""}}}}"#,
        r#"{"response": {"quota": {"headers": {"x-key: KEY": null}}}}"#,
        r#""KEY""#,
    ];
    for key in ["hunter", "some-hunter-key", "a`, expected `hunter", "key_hunter_0123456789"] {
        for message in mistakes.map(|json| refusal(&json.replace("KEY", key))) {
            assert!(!message.contains("hunter") && !message.contains("4417"), "{message}");
        }
    }
    assert!(refusal(r#"{"overrides": [{"brust": 0}]}"#).starts_with("overrides[0].brust: unknown"));
}

#[test]
fn a_template_has_wildcards_only_as_whole_segments() {
    for path in ["a", "/a*", "/{id}.json", "/**/a", "/{}", "/{id=**}", "/a?b"] {
        let json = format!(r#"{{"rules": [{{"name": "a", "match": {{"path": "{path}"}}}}]}}"#);
        assert!(refusal(&json).starts_with("rules[0].match.path: starts with"), "{path}");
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
        (
            r#"{"rules": [{"name": "a", "match": {"method": "GET,PUT"}}]}"#,
            "rules[0].match.method: must",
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
